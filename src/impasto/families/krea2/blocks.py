"""Krea 2's transformer: text and image in one stream, with grouped keys and a gate on attention's result."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.embeddings import Timesteps
from torch import Tensor, nn

from impasto.models.family import Branch, time_owners, times_of
from impasto.models.layers import GroupedInputs, modulate, swiglu
from impasto.models.loader import Loader
from impasto.models.plain_block import PlainBlock
from impasto.models.tokens import Tokens
from impasto.parallel.attention import QueryKeyValue
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit

# The columns of a modulation table. Each scale is followed by its shift.
_ATTENTION_SCALE = 0
_ATTENTION_GATE = 2
_MLP_SCALE = 3
_MLP_GATE = 5


def _modulated(normed: Tensor, table: Tensor, rows: Tensor, column: int) -> Tensor:
    return modulate(normed, shift=table[rows, column + 1], scale=table[rows, column])


class Layers(nn.Module):
    """A block's weights, on either side of its attention."""

    def __init__(self, split: TensorSplit, stock: Any) -> None:
        super().__init__()
        attn = stock.attn
        head_size = attn.head_dim
        self.attention_norm = stock.norm1
        self.inputs = GroupedInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
        self.gate = split.columns(attn.to_gate, unit=head_size)
        self.out = split.rows(attn.to_out[0], unit=head_size)
        self.mlp_norm = stock.norm2
        self.mlp = nn.Sequential(swiglu(split, stock.ff.gate, stock.ff.up), split.rows(stock.ff.down))

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> QueryKeyValue:
        return self.inputs(_modulated(self.attention_norm(tokens), table, rows, _ATTENTION_SCALE), rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        # The gate reads what attention read. Computing that again costs less than keeping it.
        gate = self.gate(_modulated(self.attention_norm(tokens), table, rows, _ATTENTION_SCALE))
        tokens = tokens + table[rows, _ATTENTION_GATE] * self.out(attended * gate.sigmoid())
        return tokens + table[rows, _MLP_GATE] * self.mlp(_modulated(self.mlp_norm(tokens), table, rows, _MLP_SCALE))


class Block(PlainBlock):
    """One block. It adds offsets of its own to the modulation that all blocks share."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__(Layers(loader.split, stock), loader.attention)
        self.offsets = stock.scale_shift_table

    def forward(self, tokens: Tokens, table: Tensor) -> Tokens:
        return super().forward(tokens, table + self.offsets)


class Transformer(nn.Module):
    """The transformer over a batch of packed rows, without the text's own blocks."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__()
        timing = stock.time_embed
        self.embed_image = stock.img_in
        self.time_features = Timesteps(timing.embed_dim, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.embed_time = loader.split.gathered(nn.Sequential(timing.linear_1, nn.GELU("tanh"), timing.linear_2))
        self.project_time = loader.split.gathered(stock.time_mod_proj)
        self.blocks = nn.ModuleList(Block(loader, block) for block in stock.transformer_blocks)
        self.final_offsets = stock.final_layer.scale_shift_table
        self.final_norm = stock.final_layer.norm
        self.project = stock.final_layer.linear
        self.adapters = loader.attention.regions.adapters

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        image = Tokens.of_images(branches, group)
        with self.adapters.over(image.owners):
            image = image.holding(self.embed_image(image.values))
        with self.adapters.over(time_owners(branches)):
            time = self.embed_time(self.time_features(times_of(branches)).type_as(image.values))
            modulation = self.project_time(F.gelu(time, approximate="tanh")).unflatten(1, (6, -1))

        both = image + Tokens.of_texts(branches, group)
        for block in self.blocks:
            both = block(both, modulation)

        normed = self.final_norm(both.values[: len(image.values)])
        modulated = _modulated(normed, time[:, None] + self.final_offsets, image.rows, column=0)
        with self.adapters.over(image.owners):
            return image.layout.gather(self.project(modulated))
