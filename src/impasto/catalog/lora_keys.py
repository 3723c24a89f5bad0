"""Reads the key of an adapter's tensor as a prefix, a layer and a suffix. Trainers spell each in several ways."""

import re
from dataclasses import dataclass

# Stands for T5, which is the second text encoder of FLUX.1 and the third of SD3.
LAST_TEXT_ENCODER = "last text encoder"

_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

# The first that matches gives the component. A key with none of them is the transformer's.
_PREFIXES = {
    r"((model\.)?diffusion_model\.|lora_unet_)(?=(video|audio)_embeddings_connector)": "connectors",
    r"connectors\.|text_embedding_projection\.": "connectors",
    r"transformer_2\.": "transformer_2",
    r"transformer_ref\.": "transformer_ref",
    r"transformer\.|unet\.|(model\.)?diffusion_model\.|pipe\.dit\.": "transformer",
    r"lora_unet__?|lora_transformer_|lycoris_": "transformer",
    r"text_encoder_2\.|lora_te2_|text_encoders\.clip_g\.transformer\.": "text_encoder_2",
    r"text_encoder_3\.": "text_encoder_3",
    r"lora_te3_|text_encoders\.t5xxl\.transformer\.": LAST_TEXT_ENCODER,
    r"text_encoder\.|lora_te1?_|text_encoders\.(\w+\.)?transformer\.": "text_encoder",
}

_LORA = r"[._]lora(_linear_layer)?[._]"
_NAME = r"(\.(?!weight$|bias$)[\w-]+)?"  # peft's name for the adapter, such as `default`
_FACTORS = ["lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"]
_FACTORS += ["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"]
_SUFFIXES = {
    "down": rf"{_LORA}(A|down){_NAME}(\.weight)?",
    "up": rf"{_LORA}(B|up){_NAME}(\.weight)?",
    "up_bias": rf"{_LORA}(B|up){_NAME}\.bias",
    "alpha": r"\.alpha",
    "magnitude": rf"\.(dora_scale|magnitude|lora_magnitude_vector{_NAME}(\.weight)?)",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "diff_m": r"\.diff_m",
    **{factor: rf"\.{factor}{_NAME}" for factor in _FACTORS},
}
_SUFFIX = re.compile("|".join(f"(?P<{role}>{suffix})$" for role, suffix in _SUFFIXES.items()))

# XLabs names FLUX.1's layers after its own attention processor.
_XLABS = {
    ".processor.qkv_lora1.": ".img_attn.qkv.lora.",
    ".processor.qkv_lora2.": ".txt_attn.qkv.lora.",
    ".processor.proj_lora1.": ".img_attn.proj.lora.",
    ".processor.proj_lora2.": ".txt_attn.proj.lora.",
    ".processor.qkv_lora.": ".linear1_qkv.lora.",
    ".processor.proj_lora.": ".linear2.lora.",
}


@dataclass(frozen=True)
class LoraKey:
    """What a key says of its tensor."""

    component: str
    layer: str  # in either layout, with dots or underscores
    role: str  # one of _SUFFIXES


def parse_key(key: str) -> LoraKey | None:
    """The key's component, layer and role. None if it ends in no known way."""
    key = _WRAPPERS.sub("", key)
    for theirs, original in _XLABS.items():
        key = key.replace(theirs, original)
    suffix = _SUFFIX.search(key)
    if suffix is None or suffix.lastgroup is None:
        return None
    name = key[: suffix.start()].replace(".processor.", ".")
    for pattern, component in _PREFIXES.items():
        if prefix := re.match(pattern, name):
            return LoraKey(component, name[prefix.end() :], suffix.lastgroup)
    return LoraKey("transformer", name, suffix.lastgroup)
