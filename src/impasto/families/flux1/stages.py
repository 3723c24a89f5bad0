"""FLUX.1: T5 gives the text's tokens, and CLIP and the guidance scale join the time."""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from impasto.families.flux1.settings import Flux1Settings
from impasto.models.encoders import t5
from impasto.models.family import Condition, Encoded, Stages, guide
from impasto.models.joint import Grid, JointDenoiser, JointEncoder, PackedImageDecoder, stock_transformer
from impasto.models.joint_blocks import JointTransformer
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule


class Flux1Encoder(JointEncoder[Flux1Settings]):
    """CLIP and T5, each of which may get its own prompt."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.t5_tokenizer = loader.tokenizer("tokenizer_2")
        self.clip = loader.text_encoder(transformers.CLIPTextModel)
        self.text_encoder = t5(loader, "text_encoder_2")

    def encode_prompts(self, settings: Flux1Settings) -> Encoded:
        t5_prompts = (settings.prompt_2, settings.negative_prompt_2)
        pairs = [
            self.cached(self.encode_prompt, prompt, t5_prompt or prompt, settings.max_sequence_length)
            for prompt, t5_prompt in zip(settings.prompts, t5_prompts, strict=False)
        ]
        texts, pooled = zip(*pairs, strict=True)
        return Encoded(texts, pooled)

    def encode_prompt(self, prompt: str, t5_prompt: str, max_tokens: int) -> tuple[Tensor, Tensor]:
        """T5's features and CLIP's pooled ones. Neither encoder masks its padding, and the model attends to T5's."""
        clip_ids = self.tokenize(prompt, self.tokenizer.model_max_length, padding="max_length")["input_ids"]
        t5_ids = self.tokenize(t5_prompt, max_tokens, self.t5_tokenizer, padding="max_length")["input_ids"]
        return self.text_encoder(t5_ids).last_hidden_state[0].to(self.dtype), self.clip(clip_ids).pooler_output


class Flux1Denoiser(JointDenoiser[Flux1Settings]):
    """FLUX.1's transformer, with optional true CFG beside its distilled guidance."""

    samples_canvas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        stock = self.stock_transformer(loader)
        timing = stock.time_text_embed
        self.rope_widths = stock.config.axes_dims_rope
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_pooled = loader.load_text_side(timing.text_embedder)
        self.embed_guidance = loader.load_text_side(timing.guidance_embedder) if stock.config.guidance_embeds else None
        self.networks = nn.ModuleList([loader.load_transformer(JointTransformer.like_flux(loader, stock, timing))])

    def stock_transformer(self, loader: Loader) -> Any:
        return stock_transformer(loader, diffusers.FluxTransformer2DModel)

    def schedule(self, settings: Flux1Settings, image_tokens: int) -> Schedule:
        is_plain = settings.inputs.canvas is None and settings.inputs.control is None  # the other pipelines never yield
        return replace(super().schedule(settings, image_tokens), yields_spacing=is_plain)

    def conditions(self, settings: Flux1Settings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        # The first axis tells a reference from the output.
        positions = [grid(range(n, n + 1), *map(range, sides), device=self.device) for n, sides in enumerate(grids)]
        image_rope = rope_table(torch.cat(positions), self.rope_widths)
        text_rope = rope_table(torch.zeros(settings.max_sequence_length, 3, device=self.device), self.rope_widths)
        guidance: Tensor | float = 0.0
        if self.embed_guidance is not None:
            guidance = self.guidance_embedding(self.embed_guidance, settings.guidance_scale)
        return [
            Condition(self.embed_text(text), image_rope, text_rope, guidance + self.embed_pooled(pooled)[0])
            for text, pooled in zip(encoded.texts, encoded.pooled, strict=True)
        ]

    def combine(self, settings: Flux1Settings, *predictions: Tensor) -> Tensor:
        return guide(predictions[0], predictions[1], settings.true_cfg_scale)


Flux1 = Stages(Flux1Encoder, Flux1Denoiser, PackedImageDecoder)
