"""Tells what a file of weights holds from its keys and shapes: in either layout, under any prefix, quantized or not."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]
Facts = dict[str, Any]  # what tells the models of one architecture apart, under the names of a transformer's config


@dataclass(frozen=True)
class Architecture:
    """A kind of transformer. Several families may share one."""

    name: str
    pipelines: tuple[str, ...]
    signs: tuple[str, ...]  # a key matches each of these
    blocks: str = "transformer_blocks"  # the list whose length tells its sizes apart
    blocks_key: str = "num_layers"  # that length, in its config


# The first that matches counts. A sign has the original layout's name, and then diffusers'.
ARCHITECTURES = (
    Architecture("Z-Image", ("ZImagePipeline",), ("cap_pad_token",), "layers", "n_layers"),
    Architecture(
        "Qwen-Image",
        ("QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline", "QwenImageLayeredPipeline"),
        (r"transformer_blocks\.0\.img_mod\.1",),
    ),
    Architecture(
        "FLUX.2",
        ("Flux2Pipeline", "Flux2KleinPipeline"),
        ("single_stream_modulation",),
        "single_blocks|single_transformer_blocks",
        "num_single_layers",
    ),
    Architecture(
        "FLUX.1",
        ("FluxPipeline",),
        (r"single_blocks\.0\.modulation|single_transformer_blocks", r"vector_in|time_text_embed\.text_embedder"),
        "double_blocks|transformer_blocks",
    ),
    Architecture("Ovis-Image", ("OvisImagePipeline",), ("single_transformer_blocks", "context_embedder_norm")),
    Architecture(
        "LongCat-Image",
        ("LongCatImagePipeline", "LongCatImageEditPipeline"),
        ("single_transformer_blocks", r"time_embed\.timestep_embedder"),
    ),
    Architecture(
        "Stable Diffusion 3",
        ("StableDiffusion3Pipeline",),
        (r"joint_blocks\.0\.context_block|transformer_blocks\.0\.norm1_context", r"x_embedder\.proj|pos_embed\.proj"),
        "joint_blocks|transformer_blocks",
    ),
    Architecture("LTX-2", ("LTX2Pipeline",), ("av_ca_a2v_gate_adaln_single|av_cross_attn_video_a2v_gate",)),
    Architecture(
        "Wan",
        ("WanPipeline", "WanImageToVideoPipeline"),
        (r"head\.modulation|condition_embedder\.time_proj", "patch_embedding"),
        "blocks",
    ),
    Architecture("OmniGen2", ("OmniGen2Pipeline",), ("ref_image_patch_embedder",), "layers"),
)
LORA, VAE, TEXT_ENCODER = "a LoRA", "a VAE", "a text encoder"
_ADAPTER = r"lora[_.](?:[AB]|down|up)|lokr_w1(?:_a)?|hada_w1_a|diff(?:_b|_m)?"
_OTHER_KINDS = {
    "a Stable Diffusion UNet": r"input_blocks\.0|down_blocks\.0\.resnets\.0\.time_emb_proj",
    "FLUX.1 Redux's image adapter": "redux_down",
    TEXT_ENCODER: r"embed_tokens|token_embd|token_embedding|encoder\.block\.0",
    VAE: r"decoder\.(?:conv_in|conv1)",
}
_SEVERAL_ENCODERS = {  # CLIP's places, and then T5's
    "FluxPipeline": ("text_encoder", "text_encoder_2"),
    "StableDiffusion3Pipeline": ("text_encoder", "text_encoder_2", "text_encoder_3"),
}


def _keys_like(pattern: str, shapes: Shapes) -> list[str]:
    """The keys that have the pattern as whole parts between their dots."""
    return list(filter(re.compile(rf"(?:^|\.)(?:{pattern})(?:\.|$)").search, shapes))


def architecture_of(pipeline: str) -> Architecture | None:
    return next((each for each in ARCHITECTURES if pipeline in each.pipelines), None)


def recognise(shapes: Shapes) -> Architecture | str | None:
    """The transformer that a file holds; or else what it holds, in words; or None for something unknown."""
    if 2 * len(_keys_like(_ADAPTER, shapes)) > len(shapes):
        return LORA
    for architecture in ARCHITECTURES:
        if all(_keys_like(sign, shapes) for sign in architecture.signs):
            return architecture
    return next((kind for kind, sign in _OTHER_KINDS.items() if _keys_like(sign, shapes)), None)


def encoder_places(shapes: Shapes, pipeline: str) -> list[str]:
    """The components of a pipeline that a text encoder's file may be. None of them, if it is of no kind they take."""
    if pipeline not in _SEVERAL_ENCODERS:
        return ["mllm" if pipeline == "OmniGen2Pipeline" else "text_encoder"]
    *clips, t5 = _SEVERAL_ENCODERS[pipeline]
    places = clips if _keys_like(r"embeddings\.token_embedding", shapes) else []
    return [*places, t5] if _keys_like(r"encoder\.block\.0|enc\.blk\.0", shapes) else places


def facts_of_weights(architecture: Architecture, shapes: Shapes) -> Facts:
    """From the keys of a transformer alone. Shapes count only in layers that no format packs."""
    numbered = re.compile(rf"(?:^|\.)(?:{architecture.blocks})\.(\d+)\.")
    facts: Facts = {"blocks": len({match[1] for key in shapes if (match := numbered.search(key))})}
    if architecture.name in ("FLUX.1", "FLUX.2"):
        facts["guidance_embeds"] = bool(_keys_like("guidance_in|guidance_embedder", shapes))
    elif architecture.name == "Qwen-Image":
        facts["use_additional_t_cond"] = bool(_keys_like("addition_t_embedding", shapes))
        if _keys_like("__index_timestep_zero__", shapes):  # ComfyUI's mark, which other files of that model lack
            facts["zero_cond_t"] = True
    elif architecture.name == "Stable Diffusion 3":
        facts["qk_norm"] = bool(_keys_like("ln_q|norm_q", shapes))
    elif architecture.name == "LTX-2":
        facts["cross_attn_mod"] = bool(_keys_like("prompt_scale_shift_table", shapes))  # since LTX-2.3
    elif architecture.name == "Wan":
        facts["image_dim"] = bool(_keys_like("img_emb|image_embedder", shapes))
        for key in _keys_like(r"patch_embedding\.weight$", shapes):
            if len(shapes[key]) == 5:
                facts["in_channels"] = shapes[key][1]
    return facts


def facts_of_config(architecture: Architecture, config: Mapping[str, Any]) -> Facts:
    """The same facts, from a transformer's config."""
    switches = ("use_additional_t_cond", "zero_cond_t", "qk_norm", "image_dim", "cross_attn_mod")
    facts: Facts = {name: bool(config.get(name)) for name in switches}
    facts["guidance_embeds"] = bool(config.get("guidance_embeds", architecture.name == "FLUX.2"))
    sizes = {"blocks": config.get(architecture.blocks_key), "in_channels": config.get("in_channels")}
    return facts | {name: size for name, size in sizes.items() if size is not None}
