"""Says which component each key of an all-in-one file belongs to, such as a ComfyUI checkpoint or LTX-2's."""

import re
from collections.abc import Iterable

_BY_PREFIX = {
    r"(vae|first_stage_model)\.": "vae",
    r"audio_vae\.": "audio_vae",
    r"vocoder\.": "vocoder",
    r"text_embedding_projection\.|(.*\.)?(video|audio)_embeddings_connector\.": "connectors",
}
# ComfyUI's names for the text encoders of the families that have several.
_TEXT_ENCODERS = {
    "FluxPipeline": dict(clip_l="text_encoder", t5xxl="text_encoder_2"),
    "StableDiffusion3Pipeline": dict(clip_l="text_encoder", clip_g="text_encoder_2", t5xxl="text_encoder_3"),
}
UNPREFIXED = "transformer"


def keys_by_component(keys: Iterable[str], pipeline: str) -> dict[str, frozenset[str]]:
    """Keys with no other component's prefix count as the transformer's."""
    groups: dict[str, set[str]] = {}
    for key in keys:
        groups.setdefault(_component_of(key, pipeline), set()).add(key)
    return {component: frozenset(group) for component, group in groups.items()}


def is_whole(component: str, keys: Iterable[str]) -> bool:
    """False for the part of LTX-2's connectors that files of its transformer alone often carry along."""
    return component != "connectors" or any(key.startswith("text_embedding_projection.") for key in keys)


def _component_of(key: str, pipeline: str) -> str:
    if encoder := re.match(r"text_encoders\.([^.]+)", key):
        if pipeline in _TEXT_ENCODERS:
            return _TEXT_ENCODERS[pipeline].get(encoder[1], encoder[0])
        return "mllm" if pipeline == "OmniGen2Pipeline" else "text_encoder"
    return next((component for prefix, component in _BY_PREFIX.items() if re.match(prefix, key)), UNPREFIXED)
