"""Judges the folder of a single component by its configs, so that a wrong one is refused before a worker starts."""

import re
from pathlib import Path
from typing import Any

from impasto.catalog.checkpoint import DENOISERS, INDEX, Checkpoint, config_name, has_weights
from impasto.catalog.families import FamilySpec
from impasto.catalog.registry import installed
from impasto.catalog.sources import read_json
from impasto.errors import CheckpointError

# By how the index's class begins, the model types that can stand in. The later ones hold the same language model.
_ENCODER_TYPES = {
    "CLIPText": ("clip_text_model",),
    "CLIPVision": ("clip_vision_model",),
    "T5": ("t5",),
    "UMT5": ("umt5",),
    "Qwen2_5_VL": ("qwen2_5_vl",),
    "Qwen3": ("qwen3", "qwen3_vl", "qwen3_vl_text"),
    "Mistral": ("mistral3", "mistral"),
    "Gemma3": ("gemma3", "gemma3_text"),
}
_SAME_VAE = {"AutoencoderKLQwenImage", "AutoencoderKLWan"}
_WIDTHS = ("hidden_size", "d_model", "latent_channels", "z_dim")  # of what an encoder or a VAE hands the transformer

_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model", "tekken.json")
_TOKENIZER_KINDS = re.compile("CLIP|T5|ByT5|Qwen|Gemma")  # other classes, as the generic ones, may hold any vocabulary


def refuse_wrong_folders(checkpoint: Checkpoint, family: FamilySpec) -> None:
    """Raises for a replacement's folder that cannot do the work of the base model's."""
    for component, replacement in checkpoint.replaced.items():
        if replacement.folder is None:
            continue
        if component.endswith("scheduler"):
            fault = _scheduler_fault(checkpoint, family, component)
        elif has_weights(component):
            fault = _class_fault(checkpoint, family, component) or _width_fault(checkpoint, component)
        elif component in ("image_processor", "feature_extractor", "guider"):
            fault = None
        else:
            fault = _tokenizer_fault(checkpoint, component, needs_template=component == family.chat_tokenizer)
        if fault:
            raise CheckpointError(
                f"{replacement.folder} cannot be the {component} of this {family.name} model: {fault}."
                f" Give another folder with --component-paths.{component}, or leave that out"
            )


def component_in(folder: Path) -> str | None:
    """The component that a folder holds, by its name or else by its config. None if it seems to be none."""
    if any(folder.name in family.components for family in installed().families.values()):
        return folder.name
    named = str(_json_if_present(folder / "config.json").get("_class_name"))
    if "Transformer" in named:
        return "transformer"
    return "vae" if "Autoencoder" in named else None


def _class_fault(checkpoint: Checkpoint, family: FamilySpec, component: str) -> str | None:
    """Why the component's class cannot stand in for the base model's, if it cannot."""
    config = checkpoint.config(component)
    expected = _base_class(checkpoint, component)
    found = str(config.get("model_type") or config.get("_class_name") or "").removeprefix("FSDP")
    if component in family.encoder_types:
        allowed = family.encoder_types[component]
    elif "encoder" in component:
        allowed = next((types for start, types in _ENCODER_TYPES.items() if expected.startswith(start)), ())
    else:
        found = str(config.get("_class_name") or found).removeprefix("FSDP")
        allowed = (expected, *_SAME_VAE) if expected in _SAME_VAE else (expected,)
    if found and any(allowed) and found not in allowed:
        return f"it holds a {found!r:.80} model, where {allowed[0]!r:.80} is needed"
    return None


def _base_class(checkpoint: Checkpoint, component: str) -> str:
    """The class that the index names for the component. Wan 2.2's may name only one of its transformers."""
    index = checkpoint.read(INDEX)
    entries = (index.get(name) for name in (DENOISERS if component in DENOISERS else [component]))
    names = (entry[-1] for entry in entries if isinstance(entry, list) and entry)
    return next((name.removeprefix("FSDP") for name in names if isinstance(name, str)), "")


def _width_fault(checkpoint: Checkpoint, component: str) -> str | None:
    """Why the component's output does not fit the transformer, if it does not."""
    # A transformer that brings its own config may well take other widths than the base model's.
    has_own_config = all(checkpoint.path(checkpoint.denoiser) != checkpoint.home(name).path for name in DENOISERS)
    if has_own_config or component in DENOISERS:
        return None
    own = _text_part(checkpoint.config(component))
    base = _text_part(_base_file(checkpoint, component, "config.json"))
    for key in _WIDTHS:
        if key in own and key in base and own[key] != base[key]:
            return f"its {key} is {own[key]!r:.20}, and the transformer takes {base[key]!r:.20}"
    return None


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _scheduler_fault(checkpoint: Checkpoint, family: FamilySpec, component: str) -> str | None:
    if not (checkpoint.path(component) / config_name(component)).is_file():
        return f"it has no {config_name(component)}"
    config = checkpoint.config(component)
    if (found := str(config.get("_class_name"))) in (_FLOW_EULER, _base_class(checkpoint, component)):
        return None
    if not family.takes_any_flow_scheduler:
        return f"it holds a {found!r:.80}, where a {_FLOW_EULER} is needed"
    if not found.startswith("FlowMatch") and config.get("prediction_type") != "flow_prediction":
        return f"its {found!r:.80} is not set up for flow matching"
    return None


def _tokenizer_fault(checkpoint: Checkpoint, component: str, needs_template: bool) -> str | None:
    folder = checkpoint.path(component)
    own = _json_if_present(folder / "tokenizer_config.json")
    reads_bytes = own.get("tokenizer_class") == "ByT5Tokenizer"  # and so has no vocabulary
    if not reads_bytes and not any((folder / name).is_file() for name in _VOCABULARIES):
        return "it holds no tokenizer, such as a tokenizer.json"
    base = _base_file(checkpoint, component, "tokenizer_config.json")
    found = _TOKENIZER_KINDS.match(str(own.get("tokenizer_class")))
    expected = _TOKENIZER_KINDS.match(str(base.get("tokenizer_class") or _base_class(checkpoint, component)))
    if found and expected and found[0] != expected[0]:
        return f"it holds a {found[0]} tokenizer, where a {expected[0]} one is needed"
    if needs_template and not own.get("chat_template") and not any(folder.glob("chat_template.*")):
        return "it has no chat template, which the prompt is set in"
    return None


def _base_file(checkpoint: Checkpoint, component: str, name: str) -> dict[str, Any]:
    return _json_if_present(checkpoint.home(component).path / name)


def _json_if_present(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}
