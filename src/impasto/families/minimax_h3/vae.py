"""MiniMax-H3's autoencoders, for video and for sound."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from impasto.config.stages import Stage
from impasto.families.minimax_h3.settings import CHUNK_FRAMES, CHUNK_LATENTS, TAIL_LATENTS, latent_frames_of
from impasto.families.minimax_h3.weights import stock_sound_vae
from impasto.models.loader import Loader
from impasto.models.vae import Autoencoder
from impasto.parallel.tiles import run_shared
from impasto.request import Sound
from impasto.tensors import to_device

_PIXEL_MEAN = (0.485, 0.456, 0.406)  # ImageNet's
_PIXEL_SPREAD = (0.229, 0.224, 0.225)
_SAMPLE_SEED = 42  # of a picture's latents, whatever the request's


def _per_channel(values: Any, device: torch.device) -> Tensor:
    return torch.tensor(values).view(-1, 1, 1, 1).to(device)


class H3Vae(Autoencoder):
    """The video VAE. It always runs in tiles, as in stock, so ranks that share those change no pixel."""

    is_exact_in_bands = True

    def __init__(self, loader: Loader) -> None:
        loader.require("vae", in_channels=3, out_channels=3, temporal_downsample_factors=(1, 2, 2, 1, 1, 1))
        loader.require("vae", clip_length=CHUNK_FRAMES, token_drop=CHUNK_LATENTS - TAIL_LATENTS)
        dtype = torch.float32 if loader.stage is Stage.ENCODE else None  # stock keeps all of the encoder so
        super().__init__(loader, diffusers.AutoencoderKLMiniMaxH3, dtype)
        config = self.stock.config
        self.zoom = self.stock.spatial_compression_ratio
        self.channels = config.latent_channels
        self.tile_side = self.stock.tile_sample_min_height // self.zoom
        self._mean = _per_channel(config.latents_mean, loader.device)
        self._spread = _per_channel(config.latents_std, loader.device)
        self._pixel_mean = _per_channel(_PIXEL_MEAN, loader.device)
        self._pixel_spread = _per_channel(_PIXEL_SPREAD, loader.device)
        # The stock model still cuts a clip into chunks of frames, and blends those.
        self.stock._encode_clip = self._encode_chunk
        self.stock._decode_clip = self._decode_chunk

    def latents_of_frames(self, frames: Tensor) -> Tensor:
        """A sample of the latents of uint8 (frames, height, width, 3)."""
        pixels = (frames.permute(3, 0, 1, 2)[None].float() / 255 - self._pixel_mean) / self._pixel_spread
        return self.latents_of(pixels, torch.Generator().manual_seed(_SAMPLE_SEED))

    def encode(self, pixels: Tensor) -> Tensor:
        return self._encode(pixels)

    def decode(self, latents: Tensor) -> Tensor:
        pixels = self._decode(self.denormalise(latents).to(self.dtype)).float()
        return pixels.mul_(2 * self._pixel_spread).add_(2 * self._pixel_mean - 1)

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents * self._spread + self._mean

    def _normalise(self, latents: Tensor) -> Tensor:
        return (latents.half().float() - self._mean) / self._spread  # stock rounds them so

    def _latent_shape(self, pixels: Tensor) -> tuple[int, ...]:
        frames, height, width = pixels.shape[2:]
        return 1, self.channels, latent_frames_of(frames), height // self.zoom, width // self.zoom

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock._encode(pixels)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock._decode(latents)

    def _encode_chunk(self, pixels: Tensor) -> Tensor:
        lead = (1, 2 * self.channels, (pixels.shape[2] - 1) // self.frames_per_latent + 1)
        network = nn.Sequential(self.stock.encoder, self.stock.quant_conv)
        return self._in_tiles(network, pixels, lead, source_unit=1, result_unit=self.zoom)

    def _decode_chunk(self, latents: Tensor) -> Tensor:
        lead = (1, self.pixel_channels, latents.shape[2] * self.frames_per_latent)
        network = nn.Sequential(self.stock.post_quant_conv, self.stock.decoder)
        return self._in_tiles(network, latents, lead, source_unit=self.zoom, result_unit=1)

    def _in_tiles(
        self,
        network: Callable[[Tensor], Tensor],
        source: Tensor,
        lead: tuple[int, ...],
        source_unit: int,
        result_unit: int,
    ) -> Tensor:
        """The network over stock's tiles, which are all of one size. A unit is the pixels along one value's side."""
        stock = self.stock
        (tops, heights, row_overlaps), (lefts, widths, column_overlaps) = (
            stock._split_tiles(side * source_unit, stock.tile_sample_min_height, stock.tile_sample_min_overlap_height)
            for side in source.shape[-2:]
        )
        height = heights[0] // source_unit
        width = widths[0] // source_unit
        strips = [source.narrow(-2, top // source_unit, height) for top in tops]
        tiles = [strip.narrow(-1, left // source_unit, width) for strip in strips for left in lefts]
        zoom = Fraction(source_unit, result_unit)
        results = run_shared(network, tiles, [(*lead, int(height * zoom), int(width * zoom))] * len(tiles), self._group)
        grid = [results[start : start + len(lefts)] for start in range(0, len(results), len(lefts))]
        overlaps = ([overlap // result_unit for overlap in each] for each in (row_overlaps, column_overlaps))
        return stock._stitch_tiles(grid, *overlaps)


class SoundVae(nn.Module):
    """A stage's half of the sound's VAE. It is mono, so the two channels are a batch, with their tokens in turn."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        stock = stock_sound_vae(loader)
        encoding = ("encoder", "pre_block", "mean_proj", "logs_proj")
        for name in ("dec_in_proj", "decoder") if loader.stage is Stage.ENCODE else encoding:
            setattr(stock, name, None)
        self.stock = loader.load_whole(stock)
        self._mean, self._spread = torch.tensor([stock.config.latents_mean, stock.config.latents_std]).to(loader.device)

    def tokens_of(self, sound: Sound) -> Tensor:
        """A stereo recording as (2 x latents, channels)."""
        samples = to_device(torch.tensor(sound.samples), self._mean.device)
        latents = self.stock.encode(samples[:, None]).latent_dist.mode()
        return ((latents.transpose(1, 2) - self._mean) / self._spread).flatten(0, 1)

    def sound_of(self, tokens: Tensor) -> Sound:
        latents = (tokens * self._spread + self._mean).unflatten(0, (2, -1)).transpose(1, 2)
        return Sound(self.stock.decode(latents).sample[:, 0].cpu().numpy(), self.stock.config.sampling_rate)
