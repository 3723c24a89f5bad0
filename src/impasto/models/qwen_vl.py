"""Qwen2.5-VL, which reads prompts, and for some families also sees pictures or writes text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from impasto.catalog.inputs import Picture
from impasto.models.loader import Loader
from impasto.tensors import to_device

PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"  # stands for one in a template
_MAX_WRITTEN_TOKENS = 512


class _SamplingFrom(TorchFunctionMode):
    """Hands a generator to transformers' sampling, which takes none.

    The global generator belongs to all threads, and to use it would break another's capture of a CUDA graph.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.multinomial, Tensor.multinomial):
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class QwenVl(nn.Module):
    """The language model, with its vision tower only if it `sees`, and its output layer only if it `writes`."""

    def __init__(self, loader: Loader, processor: str, sees: bool, writes: bool) -> None:
        super().__init__()

        def build(config: Any) -> nn.Module:
            model: Any = transformers.Qwen2_5_VLForConditionalGeneration(config)
            if not sees:
                model.model.visual = None
            if not writes:
                model.lm_head = None
            return model

        movable = ["model.language_model.", "model.visual."] if sees else ["model.language_model."]
        self.stock = loader.text_encoder(build, movable=movable)
        if writes and (loader.checkpoint.path("text_encoder") / "generation_config.json").is_file():
            self.stock.generation_config = loader.from_folder(transformers.GenerationConfig, "text_encoder")
        self.processor: Any = loader.tokenizer(processor) if sees or writes else None
        self._device = loader.device
        self._world = loader.mesh.world

    @staticmethod
    def plain(text: str) -> str:
        """A user's text, without the tokens that would claim it holds a picture."""
        for token in ("<|image_pad|>", "<|video_pad|>"):
            text = text.replace(token, token.replace("|", " "))
        return text

    def inputs(self, text: str, pictures: Sequence[Picture] = ()) -> dict[str, Tensor]:
        return dict(self.processor(text=[text], images=[each.image for each in pictures] or None, return_tensors="pt"))

    def forward(self, inputs: Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        """The features, (tokens, width). As in the stock pipelines, a picture's tokens get plain positions."""
        ids = inputs["input_ids"]
        model = self.stock.model
        embedded = model.language_model.embed_tokens(to_device(ids, self._device))
        if "pixel_values" in inputs:
            pixels = to_device(inputs["pixel_values"], self._device).to(embedded.dtype)
            seen = model.visual(pixels, grid_thw=to_device(inputs["image_grid_thw"], self._device)).pooler_output
            embedded[0, to_device((ids[0] == model.config.image_token_id).nonzero()[:, 0], self._device)] = seen
        mask = None if mask is None else to_device(mask, self._device)
        return model.language_model(inputs_embeds=embedded, attention_mask=mask, use_cache=False).last_hidden_state[0]

    def write(self, text: str, pictures: Sequence[Picture] = ()) -> str:
        """The continuation. Sampling is seeded, so it depends on the arguments alone, and all ranks get the first's."""
        inputs = {name: to_device(values, self._device) for name, values in self.inputs(text, pictures).items()}
        with _SamplingFrom(torch.Generator(self._device).manual_seed(0)):
            ids = self.stock.generate(
                **inputs, max_new_tokens=_MAX_WRITTEN_TOKENS, synced_gpus=False, disable_compile=True
            )
        written = ids[0, inputs["input_ids"].shape[1] :]
        options = dict(skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return self._world.from_first(self.processor.decode(written, **options))
