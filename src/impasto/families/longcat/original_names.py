"""From diffusers' names for LongCat-Image's weights to those of FLUX.1's authors, which ComfyUI uses for it."""

from impasto.catalog.original_names import OriginalLayout, two_layers
from impasto.families.flux1.original_names import FLUX_NAMES

TRANSFORMER = OriginalLayout(
    FLUX_NAMES | two_layers("time_embed.timestep_embedder", "time_in", "in_layer", "out_layer")
)
