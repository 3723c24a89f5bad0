"""The memory of a VAE's passes, from its config.

The counts are peaks of live tensors, taken from the released VAEs on the meta device. A pass peaks in the level that
has the picture's own size, so they are given in channels of that level, and hold for any width.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from impasto.catalog.model import Model

_FLOAT32_BYTES = 4
_DIFFUSION_TILE_PIXELS = 768**2
_DIFFUSION_TILE_FRAMES = 80
_DIFFUSION_TENSORS = 12


class _Pass(NamedTuple):
    """The values that one pass holds at its peak, for each pixel of a frame."""

    still: float  # of a single frame
    clip: float  # of a clip, however long
    each_frame: float = 0  # on top of that, where all frames go through at once

    def values(self, frames: int) -> float:
        return (self.still if frames == 1 else self.clip) + self.each_frame * frames

    def times(self, channels: float) -> "_Pass":
        return _Pass(*(count * channels for count in self))


_NO_PASS = _Pass(0, 0)


@dataclass(frozen=True)
class VaeMemory:
    """What a VAE holds while it runs. The default is that of a model with no VAE."""

    decoder: _Pass = _NO_PASS
    encoder: _Pass = _NO_PASS
    tile_side: int = 256  # in pixels
    is_float32: bool = False  # whatever the model computes in
    encodes_clips: bool = False  # an input picture is padded to the clip's length first
    is_always_tiled: bool = False
    shares_encoding: bool = True  # among a replica's ranks. Where only a canvas is encoded, each rank does all of it
    diffusion_width: float = 0  # channels for each pixel, in the last level of a diffusion decoder beside it

    @classmethod
    def of(cls, model: Model) -> Self:
        reads_pictures = max(model.family.settings.picture_counts(model.checkpoint)) > 0
        vae = replace(cls._of_config(model), shares_encoding=reads_pictures)
        if not model.has_family or "diffusion_decoder" not in model.checkpoint.components():
            return vae
        config = model.checkpoint.config("diffusion_decoder")
        return replace(vae, diffusion_width=config["decoder_stage_channels"][-1] / config["patch_size"] ** 2)

    def diffusion_values(self, pixels: int, frames: int) -> float:
        """What a diffusion decoder holds: a tile in its last level, and the whole clip as that level finds it."""
        tile = min(pixels, _DIFFUSION_TILE_PIXELS) * min(frames, _DIFFUSION_TILE_FRAMES)
        return self.diffusion_width * (_DIFFUSION_TENSORS * tile + pixels * frames)

    @classmethod
    def _of_config(cls, model: Model) -> Self:
        checkpoint = model.checkpoint
        if "vae" not in checkpoint.components():
            return cls()
        config = checkpoint.config("vae")
        if "decoder_block_out_channels" in config and "patch_size_t" in config:
            return cls._of_whole_clips(config)
        if "clip_length" in config:  # it takes one tile of so many frames at a time, and decodes with a transformer
            encoder = _Pass(14, 10 * config["clip_length"]).times(config["block_out_channels"][0])
            width = config["decoder_num_attention_heads"] * config["decoder_attention_head_dim"]
            return cls(_Pass(0.5, 0.5).times(width), encoder, is_always_tiled=True)
        if "ffactor_temporal" in config:  # it makes several frames of a picture, and keeps the last
            passes = _Pass(16, 16).times(config["block_out_channels"][0])
            return cls(passes, passes, config["sample_size"], is_float32=True)
        if "upsample_match_channel" in config and "temporal_compression_ratio" in config and model.has_family:
            channels = config["block_out_channels"][0]  # its family runs it four frames at a time
            return cls(_Pass(35, 60).times(channels), _Pass(20, 52).times(channels))
        if "base_dim" not in config:
            return cls._of_plain_levels(config)
        if not model.makes_video:
            decoder_channels = config.get("decoder_base_dim") or config["base_dim"]
            return cls(_Pass(9, 9).times(decoder_channels), _Pass(8, 8).times(config["base_dim"]))
        causal = cls._of_cached_frames(config)
        if not model.has_family:
            return causal
        sizes = checkpoint.config("transformer")
        return replace(
            causal, is_float32=True, encodes_clips=sizes.get("in_channels", 0) > sizes.get("out_channels", 0)
        )

    @classmethod
    def _of_plain_levels(cls, config: dict[str, Any]) -> Self:
        """A KL autoencoder. A video VAE of an unknown kind counts as one that takes four frames at a time."""
        channels = min(config.get("block_out_channels") or [128])
        side = config.get("sample_size")
        tile_side = side if isinstance(side, int) else cls.tile_side
        return cls(_Pass(8, 32).times(channels), _Pass(5, 20).times(channels), tile_side)

    @classmethod
    def _of_cached_frames(cls, config: dict[str, Any]) -> Self:
        """A causal VAE, which takes four frames at a time, and whose every convolution remembers two more."""
        folded = (config.get("patch_size") or 1) ** 2
        decoder_channels = (config.get("decoder_base_dim") or config["base_dim"]) / folded
        encoder_channels = config["base_dim"] / folded
        if config.get("is_residual"):
            return cls(_Pass(23, 84).times(decoder_channels), _Pass(12, 46).times(encoder_channels))
        return cls(_Pass(18, 50).times(decoder_channels), _Pass(10, 36).times(encoder_channels))

    @classmethod
    def _of_whole_clips(cls, config: dict[str, Any]) -> Self:
        """A VAE that takes all frames at once."""
        widths = config["decoder_block_out_channels"] or config["block_out_channels"]
        passes = _Pass(3.2, 3.2, 2.64).times(min(widths) / config["patch_size"] ** 2)
        return cls(passes, passes, tile_side=512)

    def value_bytes(self, item_bytes: int) -> int:
        """The size of one of its values, in a model whose own have `item_bytes`."""
        return _FLOAT32_BYTES if self.is_float32 else item_bytes
