"""Where each tensor of a diffusers transformer lies in the layout of the model's authors, which ComfyUI keeps.

A table gives the original name for the beginning of a diffusers name, and the longest beginning wins. `#` is a block's
number. Names that share an original are stacked in it, in the table's order.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

Shapes = Mapping[str, tuple[int, ...]]
_Names = dict[str, str]

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Origin:
    """The part of an original tensor that a diffusers tensor is."""

    key: str  # with no prefix such as model.diffusion_model.
    rows: tuple[range, ...]  # in order: a part of a fused layer, or swapped halves; none for a scalar


def _within(ours: str, theirs: str, names: _Names) -> _Names:
    """The names inside a module. What is not listed keeps its name there."""
    return {ours: theirs} | {f"{ours}.{name}": f"{theirs}.{original}" for name, original in names.items()}


def _two_layers(ours: str, theirs: str, first: str, second: str) -> _Names:
    return _within(ours, theirs, {"linear_1": first, "linear_2": second})


_Z_IMAGE_BLOCK = {
    "attention.to_q": "attention.qkv",
    "attention.to_k": "attention.qkv",
    "attention.to_v": "attention.qkv",
    "attention.to_out.0": "attention.out",
    "attention.norm_q": "attention.q_norm",
    "attention.norm_k": "attention.k_norm",
}
_Z_IMAGE = {
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1": "final_layer",
    **_within("layers.#", "layers.#", _Z_IMAGE_BLOCK),
    **_within("noise_refiner.#", "noise_refiner.#", _Z_IMAGE_BLOCK),
    **_within("context_refiner.#", "context_refiner.#", _Z_IMAGE_BLOCK),
}

_FINAL_LAYER = {"norm_out.linear": "final_layer.adaLN_modulation.1", "proj_out": "final_layer.linear"}

# The blocks of FLUX.1 and FLUX.2 differ in a few names, and no name has two meanings.
_FLUX_DOUBLE_BLOCK = {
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
_FLUX_SINGLE_BLOCK = {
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
_FLUX = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **_within("transformer_blocks.#", "double_blocks.#", _FLUX_DOUBLE_BLOCK),
    **_within("single_transformer_blocks.#", "single_blocks.#", _FLUX_SINGLE_BLOCK),
    **_FINAL_LAYER,
}
_FLUX_1 = {
    **_FLUX,
    **_two_layers("time_text_embed.timestep_embedder", "time_in", "in_layer", "out_layer"),
    **_two_layers("time_text_embed.guidance_embedder", "guidance_in", "in_layer", "out_layer"),
    **_two_layers("time_text_embed.text_embedder", "vector_in", "in_layer", "out_layer"),
}
_FLUX_2 = {
    **_FLUX,
    **_two_layers("time_guidance_embed.timestep_embedder", "time_in", "in_layer", "out_layer"),
    **_two_layers("time_guidance_embed.guidance_embedder", "guidance_in", "in_layer", "out_layer"),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}
_LONGCAT = _FLUX | _two_layers("time_embed.timestep_embedder", "time_in", "in_layer", "out_layer")

_SD3_BLOCK = {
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
_SD3 = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    **_two_layers("time_text_embed.timestep_embedder", "t_embedder.mlp", "0", "2"),
    **_two_layers("time_text_embed.text_embedder", "y_embedder.mlp", "0", "2"),
    **_within("transformer_blocks.#", "joint_blocks.#", _SD3_BLOCK),
    **_FINAL_LAYER,
}

_WAN_ATTENTION = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_WAN_BLOCK = {
    "scale_shift_table": "modulation",
    **_within("attn1", "self_attn", _WAN_ATTENTION),
    **_within("attn2", "cross_attn", _WAN_ATTENTION),
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_WAN_IMAGE_EMBEDDER = {
    "pos_embed": "emb_pos",
    "norm1": "proj.0",
    "ff.net.0.proj": "proj.1",
    "ff.net.2": "proj.3",
    "norm2": "proj.4",
}
_WAN = {
    **_two_layers("condition_embedder.time_embedder", "time_embedding", "0", "2"),
    **_two_layers("condition_embedder.text_embedder", "text_embedding", "0", "2"),
    "condition_embedder.time_proj": "time_projection.1",
    **_within("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE_EMBEDDER),
    **_within("blocks.#", "blocks.#", _WAN_BLOCK),
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}

_LTX_2_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_LTX_2_BLOCK = {
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
    **{f"{attention}.norm_q": f"{attention}.q_norm" for attention in _LTX_2_ATTENTIONS},
    **{f"{attention}.norm_k": f"{attention}.k_norm" for attention in _LTX_2_ATTENTIONS},
}
_LTX_2 = {
    "proj_in": "patchify_proj",
    "audio_proj_in": "audio_patchify_proj",
    "time_embed": "adaln_single",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    **_within("transformer_blocks.#", "transformer_blocks.#", _LTX_2_BLOCK),
}

_LAYOUTS = {
    "ZImageTransformer2DModel": _Z_IMAGE,
    "FluxTransformer2DModel": _FLUX_1,
    "Flux2Transformer2DModel": _FLUX_2,
    "LongCatImageTransformer2DModel": _LONGCAT,
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
    "LTX2VideoTransformer3DModel": _LTX_2,
}


def origins(architecture: str, shapes: Shapes) -> dict[str, Origin]:
    """The origin of each tensor in the state dict of this diffusers class. A class without a table keeps its names."""
    names = _LAYOUTS.get(architecture, {})
    place_in_table = {name: place for place, name in enumerate(names)}
    renamed = {key: _renamed(key, names) for key in shapes}
    rows_taken: Counter[str] = Counter()
    found = {}
    for key in sorted(shapes, key=lambda key: place_in_table.get(renamed[key][0], 0)):
        _, original = renamed[key]
        if not shapes[key]:
            found[key] = Origin(original, ())
            continue
        rows = range(rows_taken[original], rows_taken[original] + shapes[key][0])
        rows_taken[original] = rows.stop
        if names and _has_swapped_halves(key, original, shapes):
            half = len(rows) // 2
            found[key] = Origin(original, (rows[half:], rows[:half]))
        else:
            found[key] = Origin(original, (rows,))
    return {key: found[key] for key in shapes}


def _renamed(key: str, names: _Names) -> tuple[str, str]:
    """The table's entry for the key, if it has one, and the key's original name."""
    block = _BLOCK_NUMBER.search(key)
    number = block[0] if block else ""
    for spelling in (_BLOCK_NUMBER.sub("#", key, count=1), key):
        beginning = spelling
        while beginning and beginning not in names:
            beginning = beginning.rpartition(".")[0]
        if "#" in beginning or (beginning and spelling == key):
            return beginning, (names[beginning] + spelling.removeprefix(beginning)).replace("#", number)
    return "", key


def _has_swapped_halves(key: str, original: str, shapes: Shapes) -> bool:
    """Whether the tensor is of a closing modulation: diffusers has its scale first, and the originals its shift."""
    if ".context_block.adaLN_modulation." in original:  # SD3's text stream ends in the last block
        block = key.partition(".norm1_context.")[0]
        return f"{block}.attn.to_add_out.weight" not in shapes
    return key.startswith("norm_out.linear.")
