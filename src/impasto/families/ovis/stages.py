"""Ovis-Image: FLUX.1's layout, with gated MLPs and a Qwen3 encoder."""

from dataclasses import replace
from typing import Any

import diffusers
from torch import Tensor, nn

from impasto.families.ovis.settings import OvisSettings
from impasto.models.encoders import language_model
from impasto.models.family import Condition, Encoded, Encoder, Stages
from impasto.models.joint import Grid, JointDenoiser, PackedImageDecoder, stock_transformer
from impasto.models.joint_blocks import DoubleBlock, JointTransformer, SingleBlock
from impasto.models.layers import swiglu
from impasto.models.loader import Loader
from impasto.models.rope import diagonal, grid, rope_table
from impasto.models.sampling import Schedule
from impasto.parallel.tensor import TensorSplit, unfuse


def _fused_swiglu(split: TensorSplit, fused: nn.Linear) -> nn.Module:
    value, gate = unfuse(fused, [fused.out_features // 2] * 2)  # the reverse of FLUX.2's order
    return swiglu(split, gate, value)


def _mlp(split: TensorSplit, stock: Any) -> nn.Module:
    return nn.Sequential(_fused_swiglu(split, stock.net[0].proj), split.rows(stock.net[2]))


class OvisEncoder(Encoder[OvisSettings]):
    """Qwen3, which reads the prompt after the stock pipeline's system line."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.templates = loader.pipeline_constants(diffusers.OvisImagePipeline)
        self.text_encoder = language_model(loader)

    def encode(self, settings: OvisSettings) -> Encoded:
        limit = settings.max_sequence_length
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """The prompt's features, then zeros for its padding, which the model still attends to."""
        chat = self.user_turn(self.templates.system_prompt + prompt, thinking=False)
        start = self.templates.user_prompt_begin_id
        inputs = self.tokenize(chat, start + max_tokens, padding="max_length", add_special_tokens=False)
        mask = inputs["attention_mask"]
        features = self.text_encoder(inputs["input_ids"], attention_mask=mask, use_cache=False).last_hidden_state
        return (features * mask[..., None])[0, start:]


class OvisDenoiser(JointDenoiser[OvisSettings]):
    """Ovis-Image's transformer."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        stock = stock_transformer(loader, diffusers.OvisImageTransformer2DModel)
        self.rope_widths = stock.config.axes_dims_rope
        self.embed_text = loader.load_text_side(nn.Sequential(stock.context_embedder_norm, stock.context_embedder))
        blocks = [DoubleBlock.like_flux(loader, block, _mlp) for block in stock.transformer_blocks]
        single_blocks = [
            SingleBlock.like_flux(loader, block, _fused_swiglu(loader.split, block.proj_mlp))
            for block in stock.single_transformer_blocks
        ]
        transformer = JointTransformer(loader, stock, stock, stock.x_embedder, blocks, single_blocks)
        self.networks = nn.ModuleList([loader.load_transformer(transformer)])

    def schedule(self, settings: OvisSettings, image_tokens: int) -> Schedule:
        return replace(super().schedule(settings, image_tokens), yields_spacing=True)

    def conditions(self, settings: OvisSettings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        image_rope = rope_table(grid(range(1), *map(range, grids[0]), device=self.device), self.rope_widths)
        text_rope = rope_table(diagonal(settings.max_sequence_length, self.device), self.rope_widths)
        return [Condition(self.embed_text(text), image_rope, text_rope) for text in encoded.texts]


Ovis = Stages(OvisEncoder, OvisDenoiser, PackedImageDecoder)
