"""From diffusers' names for LTX-2's weights to its authors'."""

from impasto.catalog.original_names import OriginalLayout, within

_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_BLOCK = {
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
    **{f"{attention}.norm_q": f"{attention}.q_norm" for attention in _ATTENTIONS},
    **{f"{attention}.norm_k": f"{attention}.k_norm" for attention in _ATTENTIONS},
}
_NAMES = {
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
    **within("transformer_blocks.#", "transformer_blocks.#", _BLOCK),
}
TRANSFORMER = OriginalLayout(_NAMES)

# diffusers' converter stops at LTX-2's three levels. The authors number blocks and changes of size in one list.
VAE = {
    **{rf"down_blocks\.{level}\.resnets": f"down_blocks.{2 * level}.res_blocks" for level in range(4)},
    **{rf"down_blocks\.{level}\.downsamplers\.0": f"down_blocks.{2 * level + 1}" for level in range(4)},
    **{rf"up_blocks\.{level}\.resnets": f"up_blocks.{2 * level + 2}.res_blocks" for level in range(4)},
    **{rf"up_blocks\.{level}\.upsamplers\.0": f"up_blocks.{2 * level + 1}" for level in range(4)},
    r"encoder\.mid_block\.resnets": "encoder.down_blocks.8.res_blocks",
    r"decoder\.mid_block\.resnets": "decoder.up_blocks.0.res_blocks",
    "latents_(mean|std)": r"per_channel_statistics.\1-of-means",
}
VOCODER = {
    "upsamplers": "ups",
    "resnets": "resblocks",
    "conv_in": "conv_pre",
    "conv_out": "conv_post",
    "act_out": "act_post",
    r"downsample\.filter": "downsample.lowpass.filter",
}
CONNECTORS = {
    "_connector": "_embeddings_connector",
    "transformer_blocks": "transformer_1d_blocks",
    r"^(\w*)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
    "norm_([qk])": r"\1_norm",
}
