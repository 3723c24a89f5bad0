"""The autoencoders, each run whole, in tiles or in bands. Latents here are as the denoiser sees them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor, nn

from impasto.accel.channel_norm import use_channel_norms
from impasto.accel.single_frame import use_frame_convolutions
from impasto.models.loader import Loader
from impasto.parallel.bands import run_banded
from impasto.parallel.group import Group
from impasto.parallel.tiles import Tiling, run_tiled


class Autoencoder(nn.Module, ABC):
    """With VAE patch parallelism, every rank of the VAE group calls `decode` or `encode` and gets the whole result."""

    zoom: int  # pixels along one side of a latent
    channels: int  # of a latent
    tile_side: int  # in latents; neighbouring tiles overlap by a quarter

    def __init__(self, loader: Loader, kind: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.stock: Any = loader.load_whole(loader.diffusers_model("vae", kind, dtype))
        self.dtype = dtype or loader.dtype
        layout = loader.config.parallel_config
        self._group = loader.mesh.vae or Group()
        shared_by_tiles = self._group.size > 1 and layout.vae_parallel_mode == "tile"
        self._use_tiles = shared_by_tiles or (loader.config.vae_use_tiling and self._group.size == 1)
        self._band_dim = -1 if layout.vae_parallel_mode == "spatial_shard_width" else -2

    def decode(self, latents: Tensor) -> Tensor:
        """(1, channels, [frames,] height, width) to pixels from about -1 to 1."""
        lead = (1, 3, *(4 * frames - 3 for frames in latents.shape[2:-2]))
        return self._run(self._decode, self._denormalise(latents.to(self.dtype)), 1, Fraction(self.zoom), lead)

    def encode(self, pixels: Tensor) -> Tensor:
        """The means of the latents, then their log variances, as the stock encoder gives them."""
        lead = (1, 2 * self.channels, *((frames + 3) // 4 for frames in pixels.shape[2:-2]))
        return self._run(self._encode, pixels.to(self.dtype), self.zoom, Fraction(1, self.zoom), lead)

    def _run(
        self, network: Callable[[Tensor], Tensor], source: Tensor, unit: int, zoom: Fraction, lead: tuple[int, ...]
    ) -> Tensor:
        side = self.tile_side * unit
        if self._use_tiles and max(source.shape[-2:]) > side:
            return run_tiled(network, source, Tiling(side, side * 3 // 4, zoom), lead, self._group)
        return run_banded(network, source, self._band_dim, unit, self._group)

    @abstractmethod
    def _denormalise(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Tensor: ...


class ImageVae(Autoencoder):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKL)
        self.zoom = 2 ** (len(self.stock.config.block_out_channels) - 1)
        self.channels = self.stock.config.latent_channels
        self.tile_side = self.stock.tile_latent_min_size

    def _denormalise(self, latents: Tensor) -> Tensor:
        return latents / self.stock.config.scaling_factor + (self.stock.config.shift_factor or 0.0)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock.decode(latents).sample

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.encode(pixels).latent_dist.parameters


class _CausalVae(Autoencoder):
    def __init__(self, loader: Loader, kind: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__(loader, kind, dtype)
        use_channel_norms(self.stock)
        self.zoom = self.stock.spatial_compression_ratio
        self.channels = self.stock.config.z_dim
        self.tile_side = self.stock.tile_sample_min_height // self.zoom
        statistics = torch.tensor([self.stock.config.latents_mean, self.stock.config.latents_std])
        self._mean, self._spread = statistics.view(2, 1, -1, 1, 1, 1).to(loader.device, self.dtype).unbind()

    def _denormalise(self, latents: Tensor) -> Tensor:
        return latents / (1.0 / self._spread) + self._mean  # rounds as the stock pipelines do


class FrameVae(_CausalVae):
    """Qwen-Image's video VAE, which only ever sees one frame."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLQwenImage)
        use_frame_convolutions(self.stock)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock.decoder(self.stock.post_quant_conv(latents))

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.quant_conv(self.stock.encoder(pixels))


class VideoVae(_CausalVae):
    """Wan's. It runs a few frames at a time, and each convolution remembers its last ones in a cache."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLWan, torch.float32)  # as its model cards load it
        self._patch = self.stock.config.patch_size or 1

    def _decode(self, latents: Tensor) -> Tensor:
        cache = self._new_cache()
        clips = [
            self.stock.decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
            for index, frame in enumerate(self.stock.post_quant_conv(latents).split(1, dim=2))
        ]
        return unpatchify(torch.cat(clips, dim=2), self._patch)

    def _encode(self, pixels: Tensor) -> Tensor:
        cache, pixels = self._new_cache(), patchify(pixels, self._patch)
        clips = [pixels[:, :, :1], *(pixels[:, :, start : start + 4] for start in range(1, pixels.shape[2] - 3, 4))]
        return self.stock.quant_conv(
            torch.cat([self.stock.encoder(clip, feat_cache=cache, feat_idx=[0]) for clip in clips], dim=2)
        )

    def _new_cache(self) -> list[Tensor | None]:
        """The stock model keeps this on itself; ours lasts for one pass."""
        return [None for module in self.stock.modules() if isinstance(module, nn.Conv3d)]
