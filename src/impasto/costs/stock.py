"""What is known of the work of a pipeline that has no family: its denoiser's size, and its VAE's compression."""

from math import ceil
from typing import NamedTuple

from impasto.catalog.model import Model
from impasto.catalog.settings import Extent
from impasto.costs.census import Census

_DENOISERS = ("transformer", "unet", "decoder")
_TOKEN_SIDE = 16  # pixels, in a usual model
_FRAMES_PER_TOKEN = 4


class StockLoad(NamedTuple):
    rows: int
    tokens: int


class StockWork:
    """A stock pipeline as a usual transformer of its denoiser's size, with one row, since it may not guide."""

    def __init__(self, model: Model) -> None:
        checkpoint = model.checkpoint
        components = checkpoint.weighted_components()
        sizes = [checkpoint.count_parameters(name) for name in components if name in _DENOISERS]
        self._parameters = max(sizes, default=model.parameters)
        vae = checkpoint.config("vae") if "vae" in components else {}
        folds_pixels = vae.get("patch_size") not in (None, 1) or "encoder_block_types" in vae
        self._token_side = 2 * _TOKEN_SIDE if folds_pixels else _TOKEN_SIDE

    def census(self, item_bytes: int) -> Census:
        return Census.guess(self._parameters, item_bytes)

    def load(self, extent: Extent) -> StockLoad:
        pixels = extent.pixels * ceil(extent.frames / _FRAMES_PER_TOKEN) + extent.input_pixels
        return StockLoad(1, ceil(pixels / self._token_side**2))
