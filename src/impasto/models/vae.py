"""The autoencoders, each run whole, in tiles or in bands. Latents here are as the denoiser sees them.

A stage loads only its own half of one: the encoder can call `latents_of` and `distribution_of`,
and the decoder `decode`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor, nn

from impasto.accel.channel_norm import use_channel_norms
from impasto.accel.single_frame import use_frame_convolutions
from impasto.config.stages import Stage
from impasto.errors import CheckpointError
from impasto.models.config_keys import OneOf, config_path, require, with_defaults
from impasto.models.loader import Loader
from impasto.models.picture_decoder import PictureDecoder, frame_decoder, kl_decoder
from impasto.parallel.bands import Band, BandNetwork, intercepted, run_in_bands
from impasto.parallel.group import Group
from impasto.parallel.tiles import Tiling, run_tiled

_HALVES = {Stage.ENCODE: ("encoder", "quant_conv"), Stage.DECODE: ("decoder", "post_quant_conv")}


def own_half(stock: Any, stage: Stage) -> Any:
    """A library's autoencoder, without the layers that the other stage runs."""
    for name in _HALVES[Stage.DECODE if stage is Stage.ENCODE else Stage.ENCODE]:
        setattr(stock, name, None)
    return stock


def latent_channels(loader: Loader, kind: Any = None) -> int:
    """The channels of the checkpoint's latents, from its VAE's config."""
    config = with_defaults(loader.checkpoint.config("vae"), kind or diffusers.AutoencoderKL)
    return config.get("z_dim") or config["latent_channels"]


class Vae(nn.Module, ABC):
    """A VAE that decodes. Under VAE patch parallelism the ranks of the VAE group call it, and each gets it all."""

    zoom: int  # pixels along one side of a latent
    channels: int  # of a latent
    tile_side: int  # in latents
    tile_stride = Fraction(3, 4)  # of the side
    smallest_tile = 1
    frames_per_latent = 4  # after the first
    pixel_channels = 3
    is_exact_in_bands = False  # whether it is known to be. If not, a replica cuts it into bands only when asked to

    def __init__(self, loader: Loader, kind: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.stock: Any = loader.load_whole(own_half(loader.diffusers_model("vae", kind, dtype), loader.stage))
        self.dtype = dtype or loader.dtype
        self.own_decoder: PictureDecoder | None = None
        mesh = loader.mesh
        self._group = mesh.vae or Group()
        self._in_group = mesh.vae is not None
        has_outsiders = mesh.vae is None or 1 < mesh.vae.size < mesh.world.size
        self._to_others = mesh.world if has_outsiders else Group()
        # Tiles change the pixels, so they follow the replica's layout even where this stage has a device to itself.
        layout = loader.config.parallel_config
        shared_by_tiles = layout.vae_patch_parallel_size > 1 and layout.vae_parallel_mode == "tile"
        self._use_tiles = shared_by_tiles or (loader.config.vae_use_tiling and self._group.size == 1)
        self._bands_are_default = layout.vae_is_default and layout.vae_patch_parallel_size > 1
        self._band_dim = -1 if layout.vae_parallel_mode == "spatial_shard_width" else -2

    def decode(self, latents: Tensor) -> Tensor:
        """(1, channels, [frames,] height, width) to pixels from about -1 to 1."""
        lead = (1, self.pixel_channels, *(self.frames_per_latent * (count - 1) + 1 for count in latents.shape[2:-2]))
        network = self.own_decoder or intercepted(self._decode)
        return self._run(network, self.denormalise(latents.to(self.dtype)), 1, Fraction(self.zoom), lead)

    @contextmanager
    def shared_by(self, group: Group) -> Iterator[None]:
        """Shares the work among these ranks for a while: for a replica of one rank, whose team decodes with it."""
        own = self._group
        self._group = group
        try:
            yield
        finally:
            self._group = own

    def _replace_decoder(self, own: PictureDecoder | None) -> None:
        """Decodes with a network of our own, if there is one, and frees the library's."""
        if own is not None:
            self.own_decoder = own
            self.stock.decoder = None
            self.stock.post_quant_conv = None

    def _run(self, network: BandNetwork, source: Tensor, unit: int, zoom: Fraction, lead: tuple[int, ...]) -> Tensor:
        side = self.tile_side * unit
        if self._use_tiles and max(source.shape[-2:]) > side:
            tiling = Tiling(side, int(side * self.tile_stride), zoom, self.smallest_tile * unit)
            return run_tiled(lambda tile: network(tile, Band()), source, tiling, lead, self._group)
        if self._bands_are_default and not self.is_exact_in_bands:
            return network(source, Band())
        return run_in_bands(network, source, self._band_dim, unit, self._group)

    @abstractmethod
    def denormalise(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, latents: Tensor) -> Tensor: ...


class Autoencoder(Vae):
    """A VAE that can also encode."""

    def encode(self, pixels: Tensor) -> Tensor:
        """The means of the latents, then their log variances, as the stock encoder gives them."""
        lead = (1, 2 * self.channels, *self._latent_shape(pixels)[2:-2])
        return self._run(intercepted(self._encode), pixels.to(self.dtype), self.zoom, Fraction(1, self.zoom), lead)

    def latents_of(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """What `decode` would turn into these pixels. Every rank of the replica calls this, and gets the same.

        With a generator, on the CPU, that is a sample and not the mean.
        """
        if not self._in_group:
            return self._to_others.from_first(pixels.new_empty(self._latent_shape(pixels), dtype=self.dtype))
        latents, log_variance = self.encode(pixels).chunk(2, dim=1)
        if generator is not None:
            noise = torch.randn(latents.shape, generator=generator, dtype=self.dtype).to(latents.device)
            latents = latents + (log_variance.clamp(-30, 20) / 2).exp() * noise
        return self._to_others.from_first(self._normalise(latents).contiguous())

    def distribution_of(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of these pixels' latents, which `latents_of` gives, and their standard deviation."""
        if self._in_group:
            mean, log_variance = self.encode(pixels).chunk(2, dim=1)
            deviation = (log_variance.float().clamp(-30, 20) / 2).exp()
            deviation = self._normalise(deviation) - self._normalise(torch.zeros_like(deviation))  # scaled, not shifted
            both = torch.stack([self._normalise(mean), deviation.to(mean.dtype)]).contiguous()
        else:
            both = pixels.new_empty(2, *self._latent_shape(pixels), dtype=self.dtype)
        mean, deviation = self._to_others.from_first(both)
        return mean, deviation

    def _latent_shape(self, pixels: Tensor) -> tuple[int, ...]:
        frames = ((count - 1) // self.frames_per_latent + 1 for count in pixels.shape[2:-2])
        return 1, self.channels, *frames, *(side // self.zoom for side in pixels.shape[-2:])

    @abstractmethod
    def _normalise(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Tensor: ...


class ImageVae(Autoencoder):
    """The KL autoencoder of Stable Diffusion 3 and FLUX.1."""

    is_exact_in_bands = True

    def __init__(self, loader: Loader, kind: Any = None) -> None:
        loader.require("vae", in_channels=3, out_channels=3)
        super().__init__(loader, kind or diffusers.AutoencoderKL)
        self.zoom = 2 ** (len(self.stock.config.block_out_channels) - 1)
        self.channels = self.stock.config.latent_channels
        self.tile_side = self.stock.tile_latent_min_size
        if loader.stage is Stage.DECODE:
            self._replace_decoder(kl_decoder(self.stock, loader.compiler))

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents / self.stock.config.scaling_factor + (self.stock.config.shift_factor or 0.0)

    def _normalise(self, latents: Tensor) -> Tensor:
        return (latents - (self.stock.config.shift_factor or 0.0)) * self.stock.config.scaling_factor

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock.decode(latents).sample

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.encode(pixels).latent_dist.parameters


class Flux2Vae(ImageVae):
    """FLUX.2's VAE, whose statistics are a batch norm's, over 2 x 2 patches."""

    def __init__(self, loader: Loader) -> None:
        loader.require("vae", patch_size=(2, 2))
        super().__init__(loader, diffusers.AutoencoderKLFlux2)
        norm = self.stock.bn
        statistics = torch.stack([norm.running_mean, (norm.running_var + norm.eps).sqrt()])
        self._mean, self._spread = statistics.view(2, -1, 1, 1).to(self.dtype).unbind()

    def denormalise(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(F.pixel_unshuffle(latents, 2) * self._spread + self._mean, 2)

    def _normalise(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle((F.pixel_unshuffle(latents, 2) - self._mean) / self._spread, 2)


class _CausalVae(Autoencoder):
    """A video VAE with a mean and a spread for each channel of its latents."""

    is_exact_in_bands = True

    def __init__(self, loader: Loader, kind: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__(loader, kind, dtype)
        use_channel_norms(self.stock)
        self.zoom = self.stock.spatial_compression_ratio
        self.channels = self.stock.config.z_dim
        self.tile_side = self.stock.tile_sample_min_height // self.zoom
        statistics = torch.tensor([self.stock.config.latents_mean, self.stock.config.latents_std])
        self._mean, self._spread = statistics.view(2, 1, -1, 1, 1, 1).to(loader.device, self.dtype).unbind()

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents / (1.0 / self._spread) + self._mean  # rounds as the stock pipelines do

    def _normalise(self, latents: Tensor) -> Tensor:
        return (latents - self._mean) / self._spread


class FrameVae(_CausalVae):
    """Qwen-Image's video VAE, which only ever sees one frame."""

    def __init__(self, loader: Loader, kind: Any = None) -> None:
        super().__init__(loader, kind or diffusers.AutoencoderKLQwenImage)
        use_frame_convolutions(self.stock)
        if loader.stage is Stage.DECODE:
            self.pixel_channels = self.stock.decoder.conv_out.out_channels
            self._replace_decoder(frame_decoder(self.stock, loader.compiler))

    def distribution_of(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The same for a picture, and so with no axis of frames."""
        mean, deviation = super().distribution_of(pixels.unsqueeze(2))
        return mean.squeeze(2), deviation.squeeze(2)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock.decoder(self.stock.post_quant_conv(latents))

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.quant_conv(self.stock.encoder(pixels))


class RgbaVae(FrameVae):
    """Qwen-Image 2.1's VAE, which has an alpha channel, and a shortcut around each level."""

    def __init__(self, loader: Loader) -> None:
        kind = diffusers.AutoencoderKLQwenImage21
        loader.require("vae", kind, in_channels=4, out_channels=4, patch_size=None)
        super().__init__(loader, kind)
        zoom_of_layers = 2 ** (len(self.stock.config.dim_mult) - 1)
        if self.zoom != loader.token_side or zoom_of_layers != loader.token_side:
            raise CheckpointError(
                f"the scale_factor_spatial and the dim_mult of {config_path(loader.checkpoint, 'vae')} must both make"
                f" a latent of {loader.token_side} pixels across"
            )

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents * self._spread + self._mean


class VideoVae(_CausalVae):
    """Wan's VAE. It runs a few frames at a time, and each convolution remembers its last ones in a cache."""

    def __init__(self, loader: Loader) -> None:
        loader.require("vae", scale_factor_temporal=self.frames_per_latent, temperal_downsample=(False, True, True))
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
        cache = self._new_cache()
        pixels = patchify(pixels, self._patch)
        clips = [pixels[:, :, :1], *(pixels[:, :, start : start + 4] for start in range(1, pixels.shape[2] - 3, 4))]
        return self.stock.quant_conv(
            torch.cat([self.stock.encoder(clip, feat_cache=cache, feat_idx=[0]) for clip in clips], dim=2)
        )

    def _new_cache(self) -> list[Tensor | None]:
        """An empty cache of frames. The stock model keeps one on itself; ours lasts for one pass."""
        return [None for module in self.stock.modules() if isinstance(module, nn.Conv3d)]


class LtxVae(Vae):
    """LTX-2's video VAE."""

    tile_stride = Fraction(7, 8)
    smallest_tile = 2  # it pads by reflection
    frames_per_latent = 8

    def __init__(self, loader: Loader) -> None:
        kind = diffusers.AutoencoderKLLTX2Video
        config = loader.checkpoint.config("vae")
        without_noise = OneOf(False, [False] * len(config.get("decoder_layers_per_block", range(4))))
        loader.require("vae", timestep_conditioning=False, decoder_inject_noise=without_noise)  # drawn from no seed
        loader.require("vae", out_channels=3)
        super().__init__(loader, kind)
        ratios = dict(spatial_compression_ratio=loader.token_side, temporal_compression_ratio=self.frames_per_latent)
        # The class infers those that its config leaves out.
        require(config_path(loader.checkpoint, "vae"), {key: getattr(self.stock, key) for key in ratios}, **ratios)
        self.zoom = self.stock.spatial_compression_ratio
        self.channels = self.stock.config.latent_channels
        self.tile_side = self.stock.tile_sample_min_height // self.zoom
        self.is_exact_in_bands = self.stock.config.decoder_spatial_padding_mode in ("zeros", "reflect")
        self._mean = self.stock.latents_mean.view(-1, 1, 1, 1)
        self._spread = self.stock.latents_std.view(-1, 1, 1, 1)

    def denormalise(self, latents: Tensor) -> Tensor:
        return (latents * self._spread / self.stock.config.scaling_factor + self._mean).to(latents.dtype)

    def _decode(self, latents: Tensor) -> Tensor:
        return self.stock.decoder(latents)
