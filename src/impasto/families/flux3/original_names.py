"""From diffusers' names for FLUX 3's weights to its authors'."""

from impasto.catalog.original_names import Names, OriginalLayout, two_layers, within

_BLOCK = {
    "attn.to_q": "q_proj",
    "attn.to_k": "k_proj",
    "attn.to_v": "v_proj",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "attn.to_out.0": "attn_out",
    "ff.linear_in": "mlp_in",
    "ff.linear_out": "mlp_out",
}
_COMFY_BLOCK = dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "qkv")  # where its files differ
_MODULATIONS = [
    f"{blocks}_stream_modulations.{mode}" for blocks in ("early", "single") for mode in ("image", "image_cond", "txt")
]


def _in_every_block(names: Names) -> Names:
    return {
        **within("mode_blocks.image.#", "content_mode_blocks.image.#", names),
        **within("mode_blocks.image_cond.#", "content_mode_blocks.image_cond.#", names),
        **within("txt_mode_blocks.#", "txt_mode_blocks.#", names),
        **within("single_transformer_blocks.#", "single_blocks.#", names),
    }


_NAMES = {
    "x_embedders": "emb_in",
    "context_embedder": "txt_in",
    **two_layers("timestep_embedder", "time_in", "in_layer", "out_layer"),
    **two_layers("target_timestep_embedder", "ref_time_in", "in_layer", "out_layer"),
    **{f"{name}.linear": f"{name}.lin" for name in _MODULATIONS},
    **_in_every_block(_BLOCK),
    "norm_out.linear": "final_layer.image.adaLN_modulation.1",
    "proj_out": "final_layer.image.linear",
}
TRANSFORMER = OriginalLayout(_NAMES, other_names=(_NAMES | _in_every_block(_COMFY_BLOCK),))
