"""Layers that the families' blocks have in common, built from a library's layers before those are loaded."""

from typing import Any

import torch
from torch import Tensor, nn

from impasto.models.rope import rotate
from impasto.parallel.tensor import TensorSplit


class AttentionInputs(nn.Module):
    """Query, key and value from one fused projection, with a norm for each head and rotary positions."""

    def __init__(self, split: TensorSplit, head_size: int, projections: list[nn.Linear], norms: list[Any]) -> None:
        super().__init__()
        self.head_size = head_size
        self.project = split.columns(*projections, unit=head_size)
        self.query_norm, self.key_norm = (norm or nn.Identity() for norm in norms)

    def forward(self, tokens: Tensor, rope: Tensor) -> Tensor:
        """(tokens, 3, this rank's heads, head size)"""
        query, key, value = self.project(tokens).unflatten(-1, (3, -1, self.head_size)).unbind(1)
        return torch.stack([rotate(self.query_norm(query), rope), rotate(self.key_norm(key), rope), value], dim=1)


class TanhGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # The same function, since (1 + tanh u) / 2 = sigmoid 2u; a CPU's exp is several times faster than its tanh.
            return x * torch.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        return nn.functional.gelu(x, approximate="tanh")


def gelu_mlp(split: TensorSplit, stock: Any) -> nn.Module:
    """From diffusers' FeedForward."""
    return nn.Sequential(split.columns(stock.net[0].proj), TanhGelu(), split.rows(stock.net[2]))


def layer_norm(tokens: Tensor, eps: float = 1e-6) -> Tensor:
    return nn.functional.layer_norm(tokens, tokens.shape[-1:], eps=eps)


def modulate(normed: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return normed * (1 + scale) + shift
