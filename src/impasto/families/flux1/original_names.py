"""From diffusers' names for FLUX.1's weights to its authors'. FLUX.2 and LongCat-Image share most of them."""

from impasto.catalog.original_names import FINAL_LAYER, OriginalLayout, two_layers, within

# The blocks of FLUX.1 and FLUX.2 differ in a few names, and no name has two meanings.
_DOUBLE_BLOCK = {
    "norm1.linear": "img_mod.lin",
    "attn.to_q": "img_attn.qkv",
    "attn.to_k": "img_attn.qkv",
    "attn.to_v": "img_attn.qkv",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "ff.net.0.proj": "img_mlp.0",
    "ff.net.2": "img_mlp.2",
    "ff.linear_in": "img_mlp.0",
    "ff.linear_out": "img_mlp.2",
    "norm1_context.linear": "txt_mod.lin",
    "attn.add_q_proj": "txt_attn.qkv",
    "attn.add_k_proj": "txt_attn.qkv",
    "attn.add_v_proj": "txt_attn.qkv",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_add_out": "txt_attn.proj",
    "ff_context.net.0.proj": "txt_mlp.0",
    "ff_context.net.2": "txt_mlp.2",
    "ff_context.linear_in": "txt_mlp.0",
    "ff_context.linear_out": "txt_mlp.2",
}
_SINGLE_BLOCK = {
    "norm.linear": "modulation.lin",
    "attn.to_q": "linear1",
    "attn.to_k": "linear1",
    "attn.to_v": "linear1",
    "proj_mlp": "linear1",
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "proj_out": "linear2",
    "attn.to_out": "linear2",
}
FLUX_NAMES = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **within("transformer_blocks.#", "double_blocks.#", _DOUBLE_BLOCK),
    **within("single_transformer_blocks.#", "single_blocks.#", _SINGLE_BLOCK),
    **FINAL_LAYER,
}
_NAMES = {
    **FLUX_NAMES,
    **two_layers("time_text_embed.timestep_embedder", "time_in", "in_layer", "out_layer"),
    **two_layers("time_text_embed.guidance_embedder", "guidance_in", "in_layer", "out_layer"),
    **two_layers("time_text_embed.text_embedder", "vector_in", "in_layer", "out_layer"),
}
TRANSFORMER = OriginalLayout(_NAMES)
