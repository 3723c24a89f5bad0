"""Small tensor helpers that spare a copy or a wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenation that does not copy a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def constant(values: Sequence[int], device: torch.device) -> Tensor:
    """A few numbers or flags, written by the device itself: a CUDA graph cannot replay a copy from the host."""
    return torch.stack([torch.full((), value, device=device) for value in values])


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A small host tensor, copied without waiting for the device's queue."""
    return values.to(device, non_blocking=True)
