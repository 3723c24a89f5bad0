"""From diffusers' names for FLUX.2's weights to its authors'."""

from impasto.catalog.original_names import OriginalLayout, two_layers
from impasto.families.flux1.original_names import FLUX_NAMES

_NAMES = {
    **FLUX_NAMES,
    **two_layers("time_guidance_embed.timestep_embedder", "time_in", "in_layer", "out_layer"),
    **two_layers("time_guidance_embed.guidance_embedder", "guidance_in", "in_layer", "out_layer"),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}
TRANSFORMER = OriginalLayout(_NAMES)
