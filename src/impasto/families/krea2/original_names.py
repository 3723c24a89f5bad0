"""From diffusers' names for Krea 2's weights to its authors'."""

from impasto.catalog.original_names import OriginalLayout, two_layers, within

_BLOCK = {
    "scale_shift_table": "mod.lin",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "attn.to_q": "attn.wq",
    "attn.to_k": "attn.wk",
    "attn.to_v": "attn.wv",
    "attn.to_gate": "attn.gate",
    "attn.to_out.0": "attn.wo",
    "attn.norm_q.weight": "attn.qknorm.qnorm.scale",
    "attn.norm_k.weight": "attn.qknorm.knorm.scale",
    "ff": "mlp",
}
_NAMES = {
    "img_in": "first",
    **two_layers("time_embed", "tmlp", "0", "2"),
    "time_mod_proj": "tproj.1",
    "text_fusion": "txtfusion",
    **within("text_fusion.layerwise_blocks.#", "txtfusion.layerwise_blocks.#", _BLOCK),
    **within("text_fusion.refiner_blocks.#", "txtfusion.refiner_blocks.#", _BLOCK),
    **within("txt_in", "txtmlp", {"norm.weight": "0.scale", "linear_1": "1", "linear_2": "3"}),
    **within("transformer_blocks.#", "blocks.#", _BLOCK),
    **within("final_layer", "last", {"norm.weight": "norm.scale", "scale_shift_table": "modulation.lin"}),
}
TRANSFORMER = OriginalLayout(_NAMES)
