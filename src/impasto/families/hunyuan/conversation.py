"""What the model reads and writes before it draws: the prompt's template, input pictures, and its own text."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.errors import CheckpointError, RequestError
from impasto.families.hunyuan.blocks import Transformer
from impasto.families.hunyuan.prefix import Prefix, Span
from impasto.families.hunyuan.settings import Buckets, HunyuanSettings
from impasto.models.loader import Loader
from impasto.tensors import to_device

_TOKENS_PER_PAUSE = 16
_TAGS = ("<boi>", "<eoi>", "<cfg>", "<joint_img_sep>", "<answer>", "<think>", "</think>", "<recaption>", "</recaption>")


@dataclass(frozen=True)
class Section:
    """One part of what the model wrote."""

    tag: str  # "think" or "recaption"
    text: str
    is_closed: bool  # False if `max_new_tokens` cut it off


@dataclass(frozen=True)
class InputPicture:
    """An input picture as the transformer reads it."""

    bucket: int
    time: Tensor  # its time token, (1, width)
    span: Span  # its latents' tokens, a separator, and the vision tower's


def stored_vision(config: dict[str, Any]) -> nn.Module:
    sizes = {
        key: value for key, value in config["vit"].items() if not key.startswith(("_", "use_", "torch_", "output_"))
    }
    return transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**sizes | dict(vision_use_head=False)))


class VisionTower(nn.Module):
    """SigLIP 2, through which the model sees an input picture."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        config = loader.checkpoint.config("transformer")
        self.processor = transformers.Siglip2ImageProcessor.from_dict(config["vit_processor"])
        self.tower = loader.load_text_side(loader.model("vision_model", lambda: stored_vision(config)))
        self._device = loader.device
        self._dtype = loader.dtype

    def forward(self, picture: Picture) -> tuple[Tensor, tuple[int, int]]:
        """The picture's features, with the tower's padding, which the model reads too; and their rows and columns."""
        inputs = self.processor(images=picture.image, return_tensors="pt")
        pixels = to_device(inputs["pixel_values"], self._device).to(self._dtype)
        mask = to_device(inputs["pixel_attention_mask"], self._device)
        rows, columns = inputs["spatial_shapes"][0].tolist()
        return self.tower(pixels, mask, inputs["spatial_shapes"]).last_hidden_state[0], (rows, columns)


class Conversation(nn.Module):
    """The chat template as embedded tokens, and the model's writing of text."""

    def __init__(self, loader: Loader, stored: Any, tokenizer: Any, is_instruct: bool) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.is_instruct = is_instruct
        self.buckets = Buckets.of(loader.checkpoint, loader.token_side)
        self.limit: int = loader.checkpoint.config("transformer")["max_position_embeddings"]
        self.words = loader.load_text_side(stored.model.wte)
        self.head = loader.load_text_side(nn.Sequential(stored.model.ln_f, stored.lm_head))
        self._device = loader.device
        self._world = loader.mesh.world
        self._token_side = loader.token_side
        ratios = [f"<img_ratio_{index}>" for index in range(len(self.buckets.sizes))]
        self.tags: dict[str, int] = tokenizer.get_added_vocab()
        size = f"<img_size_{self.buckets.base}>"
        if missing := [tag for tag in (*_TAGS, size, *ratios) if tag not in self.tags]:
            raise CheckpointError(f"the tokenizer of {loader.checkpoint.folder} has no {missing[0]}")
        self.ratios = [self.tags[tag] for tag in ratios]
        self.picture_start = [self.tags["<boi>"], self.tags[size]]
        self.answer_start = [self.tags["<answer>"], *self.picture_start] if is_instruct else self.picture_start

    def embed(self, ids: list[int]) -> Tensor:
        return self.words(to_device(torch.tensor(ids, dtype=torch.long), self._device))

    def question(self, system: str, pictures: list[InputPicture], prompt: str, blank: bool = False) -> list[Span]:
        """The conversation up to the answer. With `blank`, the prompt's tokens are all the guidance token."""
        gap = "\n\n" if self.is_instruct else ""
        user = "User: " if self.is_instruct else ""
        assistant = "Assistant: " if self.is_instruct else ""
        spans = []
        ids = [self.tokenizer.bos_token_id, *self._ids(system), *self._ids(gap if system else ""), *self._ids(user)]
        for picture in pictures:
            lead = self.embed([*ids, *self.picture_start, self.ratios[picture.bucket]])
            spans += [Span(torch.cat([lead, picture.time])), picture.span]
            ids = [self.tags["<eoi>"]]
        return [*spans, Span(self.embed([*ids, *self._ids(prompt, blank), *self._ids(gap), *self._ids(assistant)]))]

    def answer(self, sections: Sequence[Section], bucket: int, blank: bool) -> Span:
        """The answer, up to the drawn picture's time token."""
        ids = []
        for section in sections:
            start, end = f"<{section.tag}>", f"</{section.tag}>"
            if section.is_closed:
                ids += [self.tags[start], *self._ids(section.text, blank), self.tags[end]]
            elif self.is_instruct and len(sections) == 1:  # upstream finds no section, and takes it for a plain answer
                ids += self._ids(f"<answer>{start}{section.text}</answer>", blank)
            else:
                ids += self._ids(start + section.text, blank)
        return Span(self.embed([*ids, *self.answer_start, self.ratios[bucket]]))

    def check_length(self, spans: list[Span], more: int) -> int:
        """The spans' length. Refuses a request if the model cannot read that many tokens and `more`."""
        length = sum(len(span.tokens) for span in spans)
        if length + more > self.limit:
            raise RequestError(
                f"the prompts and input images take {length} tokens, and the answer up to {more};"
                f" the model reads at most {self.limit}",
                param="prompt",
            )
        return length

    def write(
        self, transformer: Transformer, question: list[Span], settings: HunyuanSettings, generator: torch.Generator
    ) -> Generator[None, None, tuple[list[Section], int]]:
        """The text that the task calls for, and the shape: the request's, or else the model's choice."""
        tags = [] if settings.bot_task == "image" else settings.bot_task.split("_")
        budget = settings.max_new_tokens if tags else 0
        capacity = self.check_length(question, budget + settings.width * settings.height // self._token_side**2)
        capacity += budget + 2 * len(tags) + len(self.answer_start)
        prefix = Prefix(transformer, capacity, question[0].tokens)
        unread = list(question)
        sections: list[Section] = []
        pending: list[int] = []

        def logits() -> Tensor:
            hidden = prefix.read([*unread, Span(self.embed(pending))])
            unread.clear()
            pending.clear()
            return self.head(hidden).float()

        for tag in tags:
            if sections:
                if budget == 0:
                    break
                budget -= 1  # upstream counts the tag that opens the second part
            pending.append(self.tags[f"<{tag}>"])
            written = []
            end = self.tags[f"</{tag}>"]
            is_closed = False
            while budget > 0:
                budget -= 1
                token = self._first_ranks(_sample(logits(), settings, generator))
                if token in (end, self.tokenizer.eos_token_id):
                    is_closed = True
                    break
                written.append(token)
                pending.append(token)
                if budget % _TOKENS_PER_PAUSE == 0:
                    yield
            pending.append(end)
            sections.append(Section(tag, self.tokenizer.decode(written, clean_up_tokenization_spaces=False), is_closed))
        if settings.bucket is not None:
            return sections, settings.bucket
        pending += self.answer_start
        return sections, self._first_ranks(logits().cpu()[self.ratios].argmax())

    def _first_ranks(self, choice: Tensor) -> int:
        """The first rank's choice, so that no rounding can part the ranks."""
        return int(self._world.from_first(choice.view(1).to(self._device)))

    def _ids(self, text: str, blank: bool = False) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return [self.tags["<cfg>"]] * len(ids) if blank else ids


def _sample(logits: Tensor, settings: HunyuanSettings, generator: torch.Generator) -> Tensor:
    """A token, drawn with the request's temperature, top-k and top-p."""
    scores, ids = logits.nan_to_num().topk(settings.top_k if 0 < settings.top_k < len(logits) else len(logits))
    if settings.temperature == 0:
        return ids[0]
    chances = ((scores - scores[0]).double() / settings.temperature).softmax(0).to(generator.device)
    chances = chances * (chances.cumsum(0) - chances < settings.top_p)
    return ids[int(torch.multinomial(chances, 1, generator=generator))]
