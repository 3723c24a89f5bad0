"""Rotary positions over several axes. Positions are per-token data, so rows of any sizes share a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def grid(*axes: range, device: torch.device) -> Tensor:
    """(tokens, axes): every combination, the last axis changing fastest."""
    steps = [torch.arange(axis.start, axis.stop, device=device) for axis in axes]
    return torch.stack(torch.meshgrid(steps, indexing="ij"), dim=-1).flatten(0, -2)


def rope_table(positions: Tensor, widths: Sequence[int], theta: float) -> Tensor:
    """(tokens, 2, head size / 2): cosines and sines. Each axis turns its own `widths[axis]` features."""
    angles = [
        positions[:, axis, None] * theta ** -(torch.arange(0, width, 2, device=positions.device).double() / width)
        for axis, width in enumerate(widths)
    ]
    joined = torch.cat(angles, dim=1)
    return torch.stack([joined.cos(), joined.sin()], dim=1).float()


def rotate(features: Tensor, table: Tensor) -> Tensor:
    """Turns neighbouring pairs of (tokens, heads, head size)."""
    cos, sin = table[:, None, 0], table[:, None, 1]
    real, imaginary = features.float().unflatten(-1, (-1, 2)).unbind(-1)
    return (
        torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(2).to(features.dtype)
    )
