"""The picture or clip that a sample is drawn on: its pixels for the VAE, and the mask that keeps part of it."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from impasto.tensors import to_device


@dataclass(frozen=True)
class Mask:
    """Keeps part of a picture as it is. All three tensors have the latents' shape."""

    canvas: Tensor  # the picture's own latents
    noise: Tensor
    may_change: Tensor  # 1 where it may, 0 where it is kept, and for some models a share between them at the edge

    def apply(self, latents: Tensor, sigma: float) -> Tensor:
        kept = noised(self.canvas, self.noise, sigma)
        return torch.lerp(kept.type_as(latents), latents, self.may_change.type_as(latents))


def noised(canvas: Tensor, noise: Tensor, sigma: float) -> Tensor:
    """The canvas as a flow has it at this share of noise."""
    return torch.lerp(canvas, noise, sigma)


def white_pixels(mask: Image.Image, device: torch.device) -> Tensor:
    """(1, 1, height, width): 1 where the mask is nearer to white than to black, and 0 elsewhere."""
    levels = to_device(torch.from_numpy(np.array(mask.convert("L"))), device)
    return (levels >= 128).float()[None, None]


def clip_pixels(frames: np.ndarray, device: torch.device) -> Tensor:
    """Frames as (1, channels, frames, height, width), from -1 to 1."""
    levels = to_device(torch.tensor(frames), device)
    return levels.permute(3, 0, 1, 2)[None].float().div_(255).mul_(2).sub_(1)  # in place: a clip takes a gigabyte
