"""FLUX.1: T5 gives the text's tokens, and CLIP and the guidance scale join the time."""

import diffusers
import torch
import transformers
from torch import Tensor, nn

from impasto.catalog.image_settings import Flux1Settings
from impasto.models.encoders import t5
from impasto.models.family import Condition, guide
from impasto.models.joint import Grid, JointFamily, refuse_own_spacing, stock_transformer
from impasto.models.joint_blocks import JointDenoiser
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.vae import ImageVae


class Flux1(JointFamily[Flux1Settings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        refuse_own_spacing(loader)
        stock = stock_transformer(loader, diffusers.FluxTransformer2DModel)
        timing, self.rope_widths = stock.time_text_embed, stock.config.axes_dims_rope
        self.clip = loader.text_encoder(transformers.CLIPTextModel)
        self.text_encoder, self.t5_tokenizer = t5(loader, "text_encoder_2"), loader.tokenizer("tokenizer_2")
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_pooled = loader.load_text_side(timing.text_embedder)
        self.embed_guidance = loader.load_text_side(timing.guidance_embedder) if stock.config.guidance_embeds else None
        self.denoisers = nn.ModuleList([loader.load_denoiser(JointDenoiser.like_flux(loader, stock, timing))])
        self.vae = ImageVae(loader)

    def encode_prompt(self, prompt: str, t5_prompt: str, max_tokens: int) -> tuple[Tensor, Tensor]:
        """Neither encoder masks its padding, and the model attends to T5's."""
        clip_ids = self.tokenize(prompt, self.tokenizer.model_max_length, padding="max_length")["input_ids"]
        t5_ids = self.tokenize(t5_prompt, max_tokens, self.t5_tokenizer, padding="max_length")["input_ids"]
        text = self.embed_text(self.text_encoder(t5_ids).last_hidden_state[0].to(self.dtype))
        return text, self.embed_pooled(self.clip(clip_ids).pooler_output)[0]

    def conditions(self, settings: Flux1Settings, grids: list[Grid]) -> list[Condition]:
        image_rope = rope_table(grid(range(1), *map(range, grids[0]), device=self.device), self.rope_widths)
        text_rope = rope_table(torch.zeros(settings.max_sequence_length, 3, device=self.device), self.rope_widths)
        guidance: Tensor | float = 0.0
        if self.embed_guidance is not None:
            guidance = self.guidance_embedding(self.embed_guidance, settings.guidance_scale)
        conditions = []
        for prompt, second in zip(settings.prompts, (settings.prompt_2, settings.negative_prompt_2), strict=False):
            text, pooled = self.cached(self.encode_prompt, prompt, second or prompt, settings.max_sequence_length)
            conditions.append(Condition(text, image_rope, text_rope, guidance + pooled))
        return conditions

    def combine(self, settings: Flux1Settings, *predictions: Tensor) -> Tensor:
        return guide(predictions[0], predictions[1], settings.true_cfg_scale)
