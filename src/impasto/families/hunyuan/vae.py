"""The model's VAE. It is made for video, so a still picture passes through it as a few equal frames."""

from math import log2
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.clip_resampling import averaged, repeated, to_channels, to_pixels
from impasto.models.loader import Loader
from impasto.models.vae import Autoencoder


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _convolution(channels: int, width: int) -> nn.Conv3d:
    return nn.Conv3d(channels, width, 3, padding=1)


def _to_width(clip: Tensor, width: int) -> Tensor:
    """A shortcut with no weights: each channel repeated, or neighbours averaged."""
    return repeated(clip, width) if width >= clip.shape[1] else averaged(clip, width)


class Residual(nn.Module):
    """A residual block of two 3D convolutions."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.norm1 = _norm(channels)
        self.conv1 = _convolution(channels, width)
        self.norm2 = _norm(width)
        self.conv2 = _convolution(width, width)
        self.nin_shortcut = nn.Identity() if channels == width else nn.Conv3d(channels, width, 1)

    def forward(self, clip: Tensor) -> Tensor:
        return self.nin_shortcut(clip) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(clip))))))


class Attention(nn.Module):
    """One head of self-attention over a whole clip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q = nn.Conv3d(width, width, 1)
        self.k = nn.Conv3d(width, width, 1)
        self.v = nn.Conv3d(width, width, 1)
        self.proj_out = nn.Conv3d(width, width, 1)

    def forward(self, clip: Tensor) -> Tensor:
        normed = self.norm(clip)
        inputs = (project(normed).flatten(2).mT[:, None].contiguous() for project in (self.q, self.k, self.v))
        return clip + self.proj_out(F.scaled_dot_product_attention(*inputs)[:, 0].mT.reshape(clip.shape))


class Down(nn.Module):
    """Folds 2 x 2 pixels of `frames` frames into the channels."""

    def __init__(self, channels: int, width: int, frames: int) -> None:
        super().__init__()
        self.conv = _convolution(channels, width // (4 * frames))
        self.frames = frames

    def forward(self, clip: Tensor) -> Tensor:
        folded = to_channels(self.conv(clip), self.frames)
        return folded + _to_width(to_channels(clip, self.frames), folded.shape[1])


class Up(nn.Module):
    """Unfolds the channels into 2 x 2 pixels of `frames` frames."""

    def __init__(self, channels: int, width: int, frames: int) -> None:
        super().__init__()
        self.conv = _convolution(channels, width * 4 * frames)
        self.frames = frames

    def forward(self, clip: Tensor) -> Tensor:
        return to_pixels(self.conv(clip) + _to_width(clip, self.conv.out_channels), self.frames)


def _named_sequence(**layers: nn.Module) -> nn.Module:
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(name, layer)
    return sequence


def _middle(width: int) -> nn.Module:
    return _named_sequence(block_1=Residual(width, width), attn_1=Attention(width), block_2=Residual(width, width))


def _levels(widths: list[int], depth: int, kind: type[Down | Up], frames: list[int], matched: bool) -> nn.Module:
    """The encoder's or the decoder's levels. `frames` has an entry for each one that changes the size."""
    levels = nn.Sequential()
    channels = widths[0]
    for index, width in enumerate(widths):
        level: dict[str, nn.Module] = {
            "block": nn.Sequential(Residual(channels, width), *(Residual(width, width) for _ in range(depth - 1)))
        }
        channels = widths[index + 1] if matched and index < len(frames) else width
        if index < len(frames):
            level[f"{kind.__name__.lower()}sample"] = kind(width, channels, frames[index])
        levels.append(_named_sequence(**level))
    return levels


class StoredVae(nn.Module):
    """The VAE's weights under their released names."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        widths = config["block_out_channels"]
        depth = config["layers_per_block"]
        channels = config["latent_channels"]
        halvings = int(log2(config["ffactor_spatial"]))
        frames = [2 if 2**level < config["ffactor_temporal"] else 1 for level in range(halvings)]
        self.encoder: Any = nn.ModuleDict(
            dict(
                conv_in=_convolution(3, widths[0]),
                down=_levels(widths, depth, Down, frames[::-1], config.get("downsample_match_channel", True)),
                mid=_middle(widths[-1]),
                norm_out=_norm(widths[-1]),
                conv_out=_convolution(widths[-1], 2 * channels),
            )
        )
        self.decoder: Any = nn.ModuleDict(
            dict(
                conv_in=_convolution(channels, widths[-1]),
                mid=_middle(widths[-1]),
                up=_levels(widths[::-1], depth + 1, Up, frames, config.get("upsample_match_channel", True)),
                norm_out=_norm(widths[0]),
                conv_out=_convolution(widths[0], 3),
            )
        )


class HunyuanVae(Autoencoder):
    """The VAE, for still pictures."""

    is_exact_in_bands = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, StoredVae, torch.float32)  # as upstream keeps it
        config = loader.checkpoint.config("vae")
        self.zoom = config["ffactor_spatial"]
        self.channels = config["latent_channels"]
        self.tile_side = config["sample_size"] // self.zoom
        self.frames = config["ffactor_temporal"]
        self.scale = config.get("scaling_factor") or 1.0
        self.shift = config.get("shift_factor") or 0.0

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents / self.scale + self.shift

    def _normalise(self, latents: Tensor) -> Tensor:
        return (latents - self.shift) * self.scale

    def _decode(self, latents: Tensor) -> Tensor:
        layers = self.stock.decoder
        clip = latents[:, :, None]
        clip = layers.up(layers.mid(layers.conv_in(clip) + _to_width(clip, layers.conv_in.out_channels)))
        return layers.conv_out(F.silu(layers.norm_out(clip))[:, :, -2:])[:, :, -1]  # the last frame is the picture

    def _encode(self, pixels: Tensor) -> Tensor:
        layers = self.stock.encoder
        clip = layers.mid(layers.down(layers.conv_in(pixels[:, :, None].expand(-1, -1, self.frames, -1, -1))))
        return (layers.conv_out(F.silu(layers.norm_out(clip))) + _to_width(clip, 2 * self.channels))[:, :, 0]
