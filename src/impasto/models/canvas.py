"""The picture that a sample is drawn on."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """Keeps part of a picture as it is. All three tensors have the latents' shape."""

    canvas: Tensor  # the picture's own latents
    noise: Tensor
    may_change: Tensor

    def apply(self, latents: Tensor, sigma: float) -> Tensor:
        return torch.where(self.may_change, latents, torch.lerp(self.canvas, self.noise, sigma))
