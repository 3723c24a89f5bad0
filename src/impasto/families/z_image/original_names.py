"""From diffusers' names for Z-Image's weights to its authors'."""

from impasto.catalog.original_names import OriginalLayout, within

_BLOCK = {
    "attention.to_q": "attention.qkv",
    "attention.to_k": "attention.qkv",
    "attention.to_v": "attention.qkv",
    "attention.to_out.0": "attention.out",
    "attention.norm_q": "attention.q_norm",
    "attention.norm_k": "attention.k_norm",
}
_NAMES = {
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1": "final_layer",
    **within("layers.#", "layers.#", _BLOCK),
    **within("noise_refiner.#", "noise_refiner.#", _BLOCK),
    **within("context_refiner.#", "context_refiner.#", _BLOCK),
}
TRANSFORMER = OriginalLayout(_NAMES)
