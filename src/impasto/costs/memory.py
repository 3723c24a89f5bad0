"""The memory that one output takes in each stage, beside the weights. The planner and the engine share it."""

from dataclasses import dataclass

from impasto.catalog.settings import Extent
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.model import Load, token_ranks
from impasto.costs.vae import VaeMemory

_STEP_TENSORS = 18  # of (tokens, width), held at once. The released transformers hold 15 to 23, eagerly
_JOB_BYTES = 2048  # for each token of one row, on every rank: latents, the sampler's history and positions
_CHANNELS = 3
_ROUNDING_BYTES = 8  # for each value of the output, as it is rounded to 8 bits: two copies in float32
_STITCHING_COPIES = 4  # of the output: its overlapping tiles, their rows and the whole
_CPU_CLIP_EXCESS = 1.7  # of a CPU worker's resident memory over the live tensors, in a video VAE. Measured
_COPIES_IN_TRANSIT = 3  # of a finished output on the host: the worker's, its pickle, and that pickle as received


@dataclass(frozen=True)
class MemoryModel:
    """The peaks of one model under one set of settings, in bytes on the fullest rank."""

    census: Census
    vae: VaeMemory
    config: EngineConfig
    on_cpu: bool = False

    def peak(self, stage: Stage, load: Load, extent: Extent) -> float:
        if stage is Stage.DENOISE:
            return self.step(load) + self.prefix(extent)
        return self.encode(extent) if stage is Stage.ENCODE else self.decode(extent)

    def encode(self, extent: Extent) -> float:
        """The VAE's pass over the largest input picture. A prompt is cut to a length at which it takes little."""
        frames = extent.frames if self.vae.encodes_clips else extent.input_frames
        at_once = self._pixels_at_once(extent.input_pixels, Stage.ENCODE)
        values = at_once * self.vae.encoder.values(frames) + _CHANNELS * extent.input_pixels * frames
        return values * self._value_bytes * self._excess(frames)

    def step(self, load: Load) -> float:
        layout = self.config.parallel_config
        tensor = layout.tensor_parallel_size
        own_tokens = load.tokens / token_ranks(layout)
        tensors = _STEP_TENSORS * (1 + self.census.expert_choices / 4)
        tensors *= (1 + 1 / tensor) / 2  # every tensor rank has half of them whole
        tensors += self.census.control_residuals
        return tensors * own_tokens * self.census.width * self.census.item_bytes + _JOB_BYTES * load.tokens / load.rows

    def prefix(self, extent: Extent) -> float:
        """Every block's keys and values, which only tensor parallelism divides, and the pass that makes them."""
        layout = self.config.parallel_config
        tensors = 2 * self.census.blocks / layout.tensor_parallel_size + _STEP_TENSORS / layout.world_size
        return tensors * extent.prefix_tokens * self.census.width * self.census.item_bytes

    def decode(self, extent: Extent) -> float:
        """The VAE's pass, or else the finishing of all frames, which every rank of a shared pass holds whole."""
        values = _CHANNELS * extent.pixels * extent.frames
        output = values * self._value_bytes
        at_once = self._pixels_at_once(extent.pixels, Stage.DECODE)
        passing = at_once * self.vae.decoder.values(extent.frames) * self._value_bytes
        passing += output / self._vae_ranks(Stage.DECODE)
        passing = max(passing, self.vae.diffusion_values(extent.pixels, extent.frames) * self._value_bytes)
        stitching = _STITCHING_COPIES * output if self._uses_tiles else 0
        return max(passing, stitching, output + _ROUNDING_BYTES * values) * self._excess(extent.frames)

    @staticmethod
    def on_host(extent: Extent, outputs: int) -> float:
        """A request's finished frames. The engine keeps each output until the last one is done."""
        return _CHANNELS * extent.pixels * extent.frames * (_COPIES_IN_TRANSIT + outputs)

    @property
    def _value_bytes(self) -> int:
        return self.vae.value_bytes(self.census.item_bytes)

    @property
    def _uses_tiles(self) -> bool:
        if self.vae.is_always_tiled:
            return True
        layout = self.config.parallel_config
        return layout.vae_parallel_mode == "tile" if layout.vae_patch_parallel_size > 1 else self.config.vae_use_tiling

    def _excess(self, frames: int) -> float:
        return _CPU_CLIP_EXCESS if self.on_cpu and frames > 1 else 1

    def _vae_ranks(self, stage: Stage) -> int:
        if stage is Stage.ENCODE and not self.vae.shares_encoding:
            return 1
        has_pool = self.config.encoder_devices if stage is Stage.ENCODE else self.config.decoder_devices
        return 1 if has_pool else self.config.parallel_config.vae_patch_parallel_size

    def _pixels_at_once(self, pixels: int, stage: Stage) -> float:
        """The part of a frame that one rank's pass covers: a tile, or a band."""
        return min(pixels, self.vae.tile_side**2) if self._uses_tiles else pixels / self._vae_ranks(stage)
