"""From diffusers' names for Stable Diffusion 3's weights to its authors'."""

from impasto.catalog.original_names import FINAL_LAYER, OriginalLayout, Shapes, two_layers, within

_BLOCK = {
    "norm1.linear": "x_block.adaLN_modulation.1",
    "attn.to_q": "x_block.attn.qkv",
    "attn.to_k": "x_block.attn.qkv",
    "attn.to_v": "x_block.attn.qkv",
    "attn.norm_q": "x_block.attn.ln_q",
    "attn.norm_k": "x_block.attn.ln_k",
    "attn.to_out.0": "x_block.attn.proj",
    "attn2.to_q": "x_block.attn2.qkv",
    "attn2.to_k": "x_block.attn2.qkv",
    "attn2.to_v": "x_block.attn2.qkv",
    "attn2.norm_q": "x_block.attn2.ln_q",
    "attn2.norm_k": "x_block.attn2.ln_k",
    "attn2.to_out.0": "x_block.attn2.proj",
    "ff.net.0.proj": "x_block.mlp.fc1",
    "ff.net.2": "x_block.mlp.fc2",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "attn.add_q_proj": "context_block.attn.qkv",
    "attn.add_k_proj": "context_block.attn.qkv",
    "attn.add_v_proj": "context_block.attn.qkv",
    "attn.norm_added_q": "context_block.attn.ln_q",
    "attn.norm_added_k": "context_block.attn.ln_k",
    "attn.to_add_out": "context_block.attn.proj",
    "ff_context.net.0.proj": "context_block.mlp.fc1",
    "ff_context.net.2": "context_block.mlp.fc2",
}
_NAMES = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    **two_layers("time_text_embed.timestep_embedder", "t_embedder.mlp", "0", "2"),
    **two_layers("time_text_embed.text_embedder", "y_embedder.mlp", "0", "2"),
    **within("transformer_blocks.#", "joint_blocks.#", _BLOCK),
    **FINAL_LAYER,
}


class _Sd3Layout(OriginalLayout):
    def has_swapped_halves(self, key: str, original: str, shapes: Shapes) -> bool:
        """The text stream has a closing modulation too, since it ends in the last block."""
        if ".context_block.adaLN_modulation." in original:
            block = key.partition(".norm1_context.")[0]
            return f"{block}.attn.to_add_out.weight" not in shapes
        return super().has_swapped_halves(key, original, shapes)


TRANSFORMER = _Sd3Layout(_NAMES)
