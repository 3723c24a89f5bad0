"""Rotary positions over several axes. Positions are per-token data, so rows of any sizes share a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def grid(*axes: range, device: torch.device) -> Tensor:
    """Every combination of positions, as (tokens, axes). The last axis changes fastest."""
    steps = [torch.arange(axis.start, axis.stop, device=device) for axis in axes]
    return torch.stack(torch.meshgrid(steps, indexing="ij"), dim=-1).flatten(0, -2)


def diagonal(length: int, device: torch.device) -> Tensor:
    """Positions along both picture axes at once, as (tokens, 3)."""
    steps = torch.arange(length, device=device)
    return torch.stack([torch.zeros_like(steps), steps, steps], dim=1)


def rope_table(positions: Tensor, widths: Sequence[int], theta: float = 10_000) -> Tensor:
    """Cosines and sines, as (tokens, 2, head size / 2). Each axis turns its own `widths[axis]` features."""
    angles = [
        positions[:, axis, None] * theta ** -(torch.arange(0, width, 2, device=positions.device).double() / width)
        for axis, width in enumerate(widths)
    ]
    joined = torch.cat(angles, dim=1)
    return torch.stack([joined.cos(), joined.sin()], dim=1).float()


def rotate(features: Tensor, table: Tensor | None, halves: bool = False) -> Tensor:
    """Turns pairs of (tokens, heads, head size): neighbours, or one from each half.

    The table may have its own angles for each head, as (tokens, 2, heads, head size / 2).
    """
    if table is None:
        return features
    cos, sin = (table if table.ndim == 4 else table[:, :, None]).unbind(1)
    dim = -2 if halves else -1
    real, imaginary = features.float().unflatten(-1, (2, -1) if halves else (-1, 2)).unbind(dim)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=dim)
    return turned.flatten(2).to(features.dtype)
