"""The engine's settings with which a file is made again. A file chooses among the user's models, and brings none."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from impasto.catalog.controlnet import NONE
from impasto.catalog.families import DEMO
from impasto.catalog.registry import installed
from impasto.delivery.origin import is_local
from impasto.delivery.record import Record
from impasto.errors import ConfigError

_REPO = re.compile(r"(?:https://(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*/\w[\w.-]*)(?:[/:].*)?", re.ASCII)


def recorded_engine_settings(record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the record adds to the settings that are `given` by flags or a stage file, which beat it."""
    settings = {name: value for name, value in record.engine.items() if name not in given}
    if given.get("cache_backend") == "none":
        settings.pop("cache_config", None)
    if "model" not in given:
        settings["model"] = _usable(record.model, "the model", "MODEL", record, given)
    elif _is_another_repository(str(given["model"]), record):
        settings.pop("revision", None)
    return settings | _weights(record, given) | _merged_adapters(record, given)


def is_here(path: str | None) -> bool:
    """Whether a recorded path is a plain file or a folder. A relative one would be found beside a stranger's file."""
    if not path or not path.isprintable() or not Path(path).is_absolute():
        return False
    return os.path.isfile(path) or os.path.isdir(path)  # noqa: PTH112, PTH113 (unlike Path's, these take any text)


def _is_another_repository(model: str, record: Record) -> bool:
    """A served name may stand for any repository."""
    return model != record.model and (record.has_paths or model == DEMO or is_local(model))


def _usable(name: str, what: str, flag: str, record: Record, given: Mapping[str, Any]) -> str:
    """A recorded name of weights, if they are on this machine or among the released models."""
    if not record.has_paths:
        reason = "a server gives only its name"
    elif name == DEMO or is_here(name) or _is_known_repository(name, given.get("download_dir")):
        return name
    elif _REPO.fullmatch(name):
        reason = "a file may not choose what is downloaded"
    else:
        reason = "it is not on this machine"
    raise ConfigError(f"the file was made with {what} {name!r:.200}, and {reason}; give it as {flag}")


def _is_known_repository(name: str, cache: str | None) -> bool:
    if not (match := _REPO.fullmatch(name)) or not name.isprintable() or ".." in name or is_local(name):
        return False
    if any(match[1] in family.cards for family in installed().families.values()):
        return True
    folder = Path(cache or constants.HF_HUB_CACHE).expanduser() / f"models--{match[1].replace('/', '--')}"
    return is_here(str(folder.absolute()))


def _weights(record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    """The replaced weights. A flag beats the record for the component that it names, in whichever spelling."""
    named = {*given.get("component_paths", ()), *given.get("component_weights_paths", ())}
    if "transformer_weights_path" in given:
        named.add("transformer")
    if "controlnet" in given:
        named.add("controlnet")

    def usable(name: str, flag: str) -> str:
        return name if name == NONE else _usable(name, "the weights", f"--{flag.replace('_', '-')}", record, given)

    settings: dict[str, Any] = {}
    for setting, recorded in record.weights.items():
        if isinstance(recorded, dict):
            parts = {part: usable(name, f"{setting}.{part}") for part, name in recorded.items() if part not in named}
            settings[setting] = parts | given.get(setting, {})
        elif setting.removesuffix("_weights_path") not in named:
            settings[setting] = usable(recorded, setting)
    return settings


def _merged_adapters(record: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    adapters = record.merged_adapters
    if not adapters:
        return {}
    scales = {} if "lora_scale" in given else {"lora_scale": [adapter.scale for adapter in adapters]}
    if paths := given.get("lora_path"):
        names = [Path(path).name for path in (paths if isinstance(paths, list | tuple) else [paths])]
        return scales if names == [Path(adapter.name).name for adapter in adapters] else {}
    if not all(is_here(adapter.path) for adapter in adapters):
        listed = " and ".join(f"{adapter.name!r:.200} at scale {adapter.scale:g}" for adapter in adapters[:8])
        raise ConfigError(f"the file was made with {listed} merged into the weights; give each with --lora-path")
    return scales | {"lora_path": [adapter.path for adapter in adapters]}
