"""From diffusers' and transformers' names to those of the models' authors, for parts that have no converter."""

import re
from collections.abc import Mapping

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
LTX_VOCODER = {
    "upsamplers": "ups",
    "resnets": "resblocks",
    "conv_in": "conv_pre",
    "conv_out": "conv_post",
    "act_out": "act_post",
    r"downsample\.filter": "downsample.lowpass.filter",
}
LTX_CONNECTORS = {
    "_connector": "_embeddings_connector",
    "transformer_blocks": "transformer_1d_blocks",
    r"^(\w*)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
    "norm_([qk])": r"\1_norm",
}


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """The name after every rule, in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
