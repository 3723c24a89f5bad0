"""From diffusers' names for HunyuanVideo 1.5's weights to those in Tencent's files and in ComfyUI's."""

from impasto.catalog.original_names import FINAL_LAYER, Names, OriginalLayout, renamed, two_layers, within

_MLP = {"net.0.proj": "fc1", "net.2": "fc2"}
_REFINER_BLOCK = {
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "self_attn_qkv"),
    "attn.to_out.0": "self_attn_proj",
    **within("ff", "mlp", _MLP),
    "norm_out.linear": "adaLN_modulation.1",
}
_REFINER = {
    **two_layers("time_text_embed.timestep_embedder", "t_embedder", "mlp.0", "mlp.2"),
    **two_layers("time_text_embed.text_embedder", "c_embedder", "linear_1", "linear_2"),
    "proj_in": "input_embedder",
    **within("token_refiner.refiner_blocks.#", "individual_token_refiner.blocks.#", _REFINER_BLOCK),
}
_BLOCK = {
    "norm1.linear": "img_mod.linear",
    **{f"attn.to_{part}": f"img_attn_{part}" for part in "qkv"},
    **{f"attn.norm_{part}": f"img_attn_{part}_norm" for part in "qk"},
    "attn.to_out.0": "img_attn_proj",
    **within("ff", "img_mlp", _MLP),
    "norm1_context.linear": "txt_mod.linear",
    **{f"attn.add_{part}_proj": f"txt_attn_{part}" for part in "qkv"},
    **{f"attn.norm_added_{part}": f"txt_attn_{part}_norm" for part in "qk"},
    "attn.to_add_out": "txt_attn_proj",
    **within("ff_context", "txt_mlp", _MLP),
}
_TENCENT = {
    "x_embedder": "img_in",
    "cond_type_embed": "cond_type_embedding",
    **two_layers("time_embed.timestep_embedder", "time_in", "mlp.0", "mlp.2"),
    **two_layers("time_embed.timestep_embedder_r", "time_r_in", "mlp.0", "mlp.2"),
    **within("context_embedder", "txt_in", _REFINER),
    **within("context_embedder_2", "byt5_in", dict(norm="layernorm", linear_1="fc1", linear_2="fc2", linear_3="fc3")),
    **within("image_embedder", "vision_in.proj", dict(norm_in="0", linear_1="1", linear_2="3", norm_out="4")),
    **within("transformer_blocks.#", "double_blocks.#", _BLOCK),
    **FINAL_LAYER,
}


def _respelled(names: Names, rules: dict[str, str]) -> Names:
    return {ours: renamed(theirs, rules) for ours, theirs in names.items()}


_REPACKAGED = _respelled(_TENCENT, {"_attn_[qkv]$": "_attn_qkv"})  # the files that ComfyUI's makers publish
_SAVED_BY_COMFY = _respelled(  # and the names that it gives them once loaded, which LoRAs use too
    _REPACKAGED,
    {
        r"(mlp\.0|linear_1)$": "in_layer",
        r"(mlp\.2|linear_2)$": "out_layer",
        r"_mod\.linear": "_mod.lin",
        "_attn_(qkv|proj)": r"_attn.\1",
        "_attn_q_norm": "_attn.norm.query_norm",
        "_attn_k_norm": "_attn.norm.key_norm",
        r"mlp\.fc1": "mlp.0",
        r"mlp\.fc2": "mlp.2",
    },
)
TRANSFORMER = OriginalLayout(_REPACKAGED, other_names=(_TENCENT, _SAVED_BY_COMFY))

VAE = {
    r"(down|up)_blocks\.(\d+)\.resnets": r"\1.\2.block",
    r"(down|up)_blocks\.(\d+)\.(down|up)samplers\.0": r"\1.\2.\1sample",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0\.(to_)?": "mid.attn_1.",
}
