"""The released models' configs in tests/released, and parts that are built from them."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any

import transformers as tf

Config = dict[str, Any]

FOLDER = Path(__file__).parent.parent / "released"
WAN_I2V, SD3 = "Wan2.1-I2V-14B-720P-Diffusers", "stable-diffusion-3-medium-diffusers"
_FILES = {
    "scheduler": "scheduler_config.json",
    "audio_scheduler": "scheduler_config.json",
    "image_processor": "preprocessor_config.json",
}


def config_file(component: str) -> str:
    return f"{component}/{_FILES.get(component, 'config.json')}"


def changed(config: Config, changes: Config) -> Config:
    """A copy with the changes, which reach into nested configs. A shallower model keeps its last `layer_types`."""
    result = dict(config)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = changed(config[key], value) if is_nested else value
    if result.get("layer_types"):
        result["layer_types"] = result["layer_types"][-result["num_hidden_layers"] :]
    return result


def published(part: str, **changes: Any) -> Config:
    """The config of `part`, which is "MODEL/COMPONENT", with the changes."""
    model, component = part.split("/")
    return changed(json.loads((FOLDER / model / config_file(component)).read_text()), changes)


def published_index(model: str) -> Config:
    return json.loads((FOLDER / model / "model_index.json").read_text())


def made(kind: Any, config: Config) -> Any:
    """A model or scheduler that remembers its config as given, for `restore_configs`."""
    if issubclass(kind, tf.PreTrainedModel):
        part = kind(kind.config_class.from_dict(copy.deepcopy(config)))
    else:
        part = kind(**{key: config[key] for key in config.keys() & inspect.signature(kind).parameters})
    part.published_config = config
    return part


def restore_configs(parts: dict[str, Any], folder: Path) -> None:
    """Saving adds, drops and renames keys. This puts the configs back as users hold them."""
    for component, part in parts.items():
        if config := getattr(part, "published_config", None):
            (folder / config_file(component)).write_text(json.dumps(config, indent=2))
