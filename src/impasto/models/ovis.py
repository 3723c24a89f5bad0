"""Ovis-Image: FLUX.1's layout, with gated MLPs and a Qwen3 encoder."""

from typing import Any

import diffusers
from torch import Tensor, nn

from impasto.catalog.image_settings import OvisSettings
from impasto.models.encoders import language_model
from impasto.models.family import Condition
from impasto.models.joint import Grid, JointFamily, refuse_own_spacing, stock_transformer
from impasto.models.joint_blocks import DoubleBlock, JointDenoiser, SingleBlock
from impasto.models.layers import swiglu
from impasto.models.loader import Loader
from impasto.models.rope import diagonal, grid, rope_table
from impasto.models.vae import ImageVae
from impasto.parallel.tensor import TensorSplit, unfuse


def _hidden(split: TensorSplit, fused: nn.Linear) -> nn.Module:
    value, gate = unfuse(fused, [fused.out_features // 2] * 2)  # the reverse of FLUX.2's order
    return swiglu(split, gate, value)


def _mlp(split: TensorSplit, stock: Any) -> nn.Module:
    return nn.Sequential(_hidden(split, stock.net[0].proj), split.rows(stock.net[2]))


class Ovis(JointFamily[OvisSettings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        refuse_own_spacing(loader)
        stock = stock_transformer(loader, diffusers.OvisImageTransformer2DModel)
        self.rope_widths = stock.config.axes_dims_rope
        self.templates = loader.pipeline_constants(diffusers.OvisImagePipeline)
        self.text_encoder = language_model(loader)
        self.embed_text = loader.load_text_side(nn.Sequential(stock.context_embedder_norm, stock.context_embedder))
        blocks = [DoubleBlock.like_flux(loader, block, _mlp) for block in stock.transformer_blocks]
        single_blocks = [
            SingleBlock.like_flux(loader, block, _hidden(loader.split, block.proj_mlp))
            for block in stock.single_transformer_blocks
        ]
        denoiser = JointDenoiser(loader, stock, stock, stock.x_embedder, blocks, single_blocks)
        self.denoisers = nn.ModuleList([loader.load_denoiser(denoiser)])
        self.vae = ImageVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """The padding is zeroed, and still attended to."""
        chat = self.user_turn(self.templates.system_prompt + prompt, thinking=False)
        start = self.templates.user_prompt_begin_id
        inputs = self.tokenize(chat, start + max_tokens, padding="max_length", add_special_tokens=False)
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        features = self.text_encoder(ids, attention_mask=mask, use_cache=False).last_hidden_state * mask[..., None]
        return self.embed_text(features[0, start:])

    def conditions(self, settings: OvisSettings, grids: list[Grid]) -> list[Condition]:
        limit = settings.max_sequence_length
        image_rope = rope_table(grid(range(1), *map(range, grids[0]), device=self.device), self.rope_widths)
        text_rope = rope_table(diagonal(limit, self.device), self.rope_widths)
        return [
            Condition(self.cached(self.encode_prompt, each, limit), image_rope, text_rope) for each in settings.prompts
        ]
