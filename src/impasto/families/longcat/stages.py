"""LongCat-Image and its editor: FLUX.1's layout, with Qwen2.5-VL, which may first rewrite the prompt."""

from dataclasses import replace
from typing import Any, TypeVar

import diffusers
import torch
from diffusers.pipelines.longcat_image import pipeline_longcat_image as stock_text
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.families.longcat.settings import PROMPT_TOKENS, LongCatBaseSettings, LongCatEditSettings, LongCatSettings
from impasto.models.family import Condition, Encoded, Stages
from impasto.models.joint import Grid, JointDenoiser, JointEncoder, PackedImageDecoder, pack, stock_transformer
from impasto.models.joint_blocks import JointTransformer
from impasto.models.loader import Loader
from impasto.models.qwen_vl import QwenVl
from impasto.models.rope import diagonal, grid, rope_table
from impasto.models.sampling import initial_latents
from impasto.models.vae import ImageVae
from impasto.request import Noise

S = TypeVar("S", bound=LongCatBaseSettings)

_MAX_REWRITTEN_CHARACTERS = 4000  # of a prompt, which bounds the encoder's memory


class _Encoder(JointEncoder[S]):
    """Qwen2.5-VL, which reads the prompt and any picture inside the stock pipeline's template."""

    def __init__(self, loader: Loader, pipeline: Any, edits: bool) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = QwenVl(loader, "text_processor", sees=edits, writes=not edits)
        self.templates = loader.pipeline_constants(pipeline, text_processor=self.text_encoder.processor)

    def encode_prompts(self, settings: S) -> Encoded:
        pictures = settings.inputs.vision_inputs
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, pictures) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, pictures: tuple[Picture, ...]) -> Tensor:
        """The features of any picture, the prompt and its padding, all of which the model attends to."""
        parts = stock_text.split_quotation(self.text_encoder.plain(prompt))
        # Quoted text is spelt out.
        pieces = [piece for text, quoted in parts for piece in (text if quoted else [text])]
        ids = [each for piece in pieces for each in self.tokenizer(piece, add_special_tokens=False).input_ids]
        padded = self.tokenizer.pad({"input_ids": [ids[:PROMPT_TOKENS]]}, "max_length", PROMPT_TOKENS)
        inputs = self.text_encoder.inputs(self.templates.prompt_template_encode_prefix, pictures)
        prefix = inputs["input_ids"][0].tolist()
        start = prefix.index(self.tokenizer.convert_tokens_to_ids("<|vision_start|>")) if pictures else len(prefix)
        # The template's end follows the padding, so a causal encoder can do without it.
        inputs["input_ids"] = torch.tensor([prefix + padded.input_ids[0]])
        mask = torch.tensor([[1] * len(prefix) + padded.attention_mask[0]])
        return self.text_encoder(inputs, mask)[start:]


class LongCatEncoder(_Encoder[LongCatSettings]):
    """An encoder that may first rewrite the prompt."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.LongCatImagePipeline, edits=False)

    def encode(self, settings: LongCatSettings) -> Encoded:
        if not settings.enable_prompt_rewrite:
            return super().encode(settings)
        rewritten = self.cached(self.rewrite, settings.prompt[:_MAX_REWRITTEN_CHARACTERS])
        encoded = super().encode(settings.derive(prompt=rewritten))
        return replace(encoded, revised_prompt=rewritten)

    def rewrite(self, prompt: str) -> str:
        question = f"{stock_text.SYSTEM_PROMPT_EN}\nUser Input: {prompt}\nRewritten prompt:"
        if stock_text.get_prompt_language(prompt) == "zh":
            question = f"{stock_text.SYSTEM_PROMPT_ZH}\n用户输入为：{prompt}\n改写后的prompt为："  # noqa: RUF001
        turn = {"role": "user", "content": [{"type": "text", "text": self.text_encoder.plain(question)}]}
        chat = self.text_encoder.processor.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        return self.text_encoder.write(chat)


class LongCatEditEncoder(_Encoder[LongCatEditSettings]):
    """An encoder that sees the input picture, and has the VAE's encoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.LongCatImageEditPipeline, edits=True)
        self.vae = ImageVae(loader)


class LongCatBaseDenoiser(JointDenoiser[S]):
    """The transformer that both models have."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        stock = stock_transformer(loader, diffusers.LongCatImageTransformer2DModel)
        self.rope_widths = stock.config.axes_dims_rope
        self.embed_text = loader.load_text_side(stock.context_embedder)
        transformer = JointTransformer.like_flux(loader, stock, stock.time_embed)
        self.networks = nn.ModuleList([loader.load_transformer(transformer)])

    def conditions(self, settings: S, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        start = len(encoded.texts[0])  # pictures follow the text, each on its own plane
        positions = [
            grid(range(plane, plane + 1), *(range(start, start + length) for length in sides), device=self.device)
            for plane, sides in enumerate(grids, start=1)
        ]
        image_rope = rope_table(torch.cat(positions), self.rope_widths)
        text_rope = rope_table(diagonal(start, self.device), self.rope_widths)
        return [Condition(self.embed_text(text), image_rope, text_rope) for text in encoded.texts]


class LongCatDenoiser(LongCatBaseDenoiser[LongCatSettings]):
    """The text-to-image denoiser, which keeps a guided prediction's norm within the positive one's."""

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return initial_latents(noise, shape, torch.float32, self.device, pack).to(self.dtype)

    def combine(self, settings: LongCatSettings, *predictions: Tensor) -> Tensor:
        guided = super().combine(settings, *predictions)
        if not settings.enable_cfg_renorm:
            return guided
        ratio = predictions[0].norm(dim=-1, keepdim=True) / (guided.norm(dim=-1, keepdim=True) + 1e-8)
        return guided * ratio.clamp(settings.cfg_renorm_min, 1.0)


LongCat = Stages(LongCatEncoder, LongCatDenoiser, PackedImageDecoder)
LongCatEdit = Stages(LongCatEditEncoder, LongCatBaseDenoiser, PackedImageDecoder)
