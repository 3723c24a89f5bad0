"""From diffusers' names for MiniMax-H3's weights to its authors', which ComfyUI's files keep."""

from collections.abc import Mapping
from typing import Any

from impasto.catalog.original_names import OriginalLayout, Shapes, two_layers, within

_BLOCK = {
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "attn.qkv_proj"),
    "attn.norm_q": "attn.q_norm",
    "attn.norm_k": "attn.k_norm",
    "attn.to_out.0": "attn.out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}
_NAMES = {
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    "norm_out.norm": "final_layer.norm",
    "norm_out.linear": "final_layer.adaln_proj.linear",
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
    **two_layers("time_embedder", "time_embedder", "proj_in", "proj_out"),
    **within("transformer_blocks.#", "blocks.#", _BLOCK),
    **within("token_refiner.refiner_blocks.#", "token_refiner.blocks.#", _BLOCK),
}
_VAE_LEVEL = {
    "resnets": "block",
    "resnets.0.conv_shortcut": "block.0.nin_shortcut",
    "downsamplers.0": "downsample",
}
_VAE_BLOCK = {
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "attn.to_qkv"),
    "attn.to_out.0": "attn.to_out",
    "ff.net.0.proj": "ff.w1",
    "ff.net.2": "ff.w2",
}
_VAE_NAMES = {
    "decoder.proj_in": "decoder.x_embedder",
    **within("encoder.down_blocks.#", "encoder.down.#", _VAE_LEVEL),
    **within("decoder.transformer_blocks.#", "decoder.transformer_blocks.#", _VAE_BLOCK),
}


class _Layout(OriginalLayout):
    def has_swapped_halves(self, key: str, original: str, shapes: Shapes) -> bool:
        """An MLP has its value first in diffusers, and its gate in the originals. The closing modulations agree."""
        return ".ff.net.0.proj." in key

    def rows_per_turn(self, original: str, config: Mapping[str, Any]) -> int | None:
        return config["decoder_attention_head_dim"] if ".to_qkv." in original else None


TRANSFORMER = _Layout(_NAMES)
VAE = _Layout(_VAE_NAMES)
