"""From diffusers' and transformers' names for Wan's weights to its authors'."""

from impasto.catalog.original_names import OriginalLayout, two_layers, within

_ATTENTION = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_BLOCK = {
    "scale_shift_table": "modulation",
    **within("attn1", "self_attn", _ATTENTION),
    **within("attn2", "cross_attn", _ATTENTION),
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_IMAGE_EMBEDDER = {
    "pos_embed": "emb_pos",
    "norm1": "proj.0",
    "ff.net.0.proj": "proj.1",
    "ff.net.2": "proj.3",
    "norm2": "proj.4",
}
_NAMES = {
    **two_layers("condition_embedder.time_embedder", "time_embedding", "0", "2"),
    **two_layers("condition_embedder.text_embedder", "text_embedding", "0", "2"),
    "condition_embedder.time_proj": "time_projection.1",
    **within("condition_embedder.image_embedder", "img_emb", _IMAGE_EMBEDDER),
    **within("blocks.#", "blocks.#", _BLOCK),
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}
TRANSFORMER = OriginalLayout(_NAMES)
_VACE_BLOCK = _BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}
VACE_TRANSFORMER = OriginalLayout(_NAMES | within("vace_blocks.#", "vace_blocks.#", _VACE_BLOCK))

WAN_TEXT_ENCODER = {
    "embed_tokens": "token_embedding",
    "final_layer_norm": "norm",
    r"^block\.": "blocks.",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.0\.layer_norm": "norm1",
    r"layer\.1\.layer_norm": "norm2",
    r"layer\.1\.DenseReluDense": "ffn",
    "wi_0": "gate.0",
    "wi_1": "fc1",
    r"\.wo\.": ".fc2.",
}
WAN_22_VAE = {
    r"(resnets\.\d+)\.norm1": r"\1.residual.0",
    r"(resnets\.\d+)\.conv1": r"\1.residual.2",
    r"(resnets\.\d+)\.norm2": r"\1.residual.3",
    r"(resnets\.\d+)\.conv2": r"\1.residual.6",
    "conv_shortcut": "shortcut",
    "^quant_conv|conv_in": "conv1",
    "post_quant_conv": "conv2",
    "norm_out": "head.0",
    "conv_out": "head.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
    "downsampler": "resnets.2",
    "upsampler": "resnets.3",
    r"(down|up)_blocks\.(\d+)\.resnets": r"\1samples.\2.\1samples",
}
