"""Lumina 2's block, as Z-Image and OmniGen2 have it: a norm before and after both attention and MLP."""

from typing import Any

import torch
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.accel.regions import Regions
from impasto.models.layers import AttentionInputs, GroupedInputs, swiglu
from impasto.models.plain_block import PlainBlock
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Attention, QueryKeyValue
from impasto.parallel.tensor import TensorSplit


class Layers(nn.Module):
    """A block's weights. `table[row]` scales its attention's input and output, then its MLP's."""

    def __init__(self, split: TensorSplit, attn: Any, mlp: list[nn.Linear], norms: list[nn.Module]) -> None:
        super().__init__()
        gate, value, output = mlp
        head_size = attn.inner_dim // attn.heads
        projections = [attn.to_q, attn.to_k, attn.to_v]
        kind = AttentionInputs if attn.inner_kv_dim == attn.inner_dim else GroupedInputs
        self.inputs = kind(split, head_size, projections, [attn.norm_q, attn.norm_k])
        self.out = split.rows(attn.to_out[0], unit=head_size)
        self.mlp = nn.Sequential(swiglu(split, gate, value), split.rows(output))
        self.norms = nn.ModuleList(norms)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> QueryKeyValue:
        return self.inputs(self.norms[0](tokens) * table[rows, 0], rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, 1] * self.norms[1](self.out(attended))
        return tokens + table[rows, 3] * self.norms[3](self.mlp(self.norms[2](tokens) * table[rows, 2]))


class ScalesAndGates(nn.Module):
    """Turns the output of a block's modulation layer into its table."""

    def forward(self, features: Tensor) -> Tensor:
        scales, gates = features.unflatten(1, (2, 2, -1)).unbind(2)
        return torch.stack([1 + scales, gates.tanh()], dim=2).flatten(1)


class Block(PlainBlock):
    """One block. With no `attention` of the model's it is the text's own, and runs eagerly."""

    def __init__(self, layers: Layers, attention: Attention | None) -> None:
        super().__init__(layers, attention or Attention(Regions(Compiler(enabled=False))))

    def forward(self, tokens: Tokens, table: Tensor | None = None) -> Tokens:
        """With no table, the block does not depend on the time."""
        table = tokens.values.new_ones(1, 4, 1) if table is None else table.unflatten(1, (4, -1))
        return super().forward(tokens, table)


def to_patches(latents: Tensor) -> Tensor:
    """(1, channels, height, width) as (tokens, 2 x 2 x channels)."""
    return latents[0].unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(1, 3, 2, 4, 0).flatten(2).flatten(0, 1)


def from_patches(tokens: Tensor, shape: torch.Size) -> Tensor:
    """The reverse of `to_patches`."""
    _, channels, height, width = shape
    return tokens.reshape(height // 2, width // 2, 2, 2, channels).permute(4, 0, 2, 1, 3).reshape(shape)
