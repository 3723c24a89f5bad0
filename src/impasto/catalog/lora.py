"""Finds LoRA adapters on disk, and refuses those whose fault shows without reading a weight."""

import json
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from impasto.catalog.checkpoint import Checkpoint
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError, describe_invalid

_SUFFIX = ".safetensors"
_NOISE_LEVEL = re.compile(r"(high|low)[-_ ]?noise", re.IGNORECASE)
_OTHER_METHODS = {"dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}

Text = Annotated[str, Field(min_length=1, max_length=1024)]


@dataclass(frozen=True)
class LoraFile:
    path: Path
    modified: int  # so that a replaced file is a new adapter
    fingerprint: tuple[int, int]
    for_second: bool = False  # its `transformer` is the model's `transformer_2`


@dataclass(frozen=True)
class Lora:
    files: tuple[LoraFile, ...]
    scale: float
    name: str = field(compare=False, repr=False)  # as it was asked for, so that no error shows the server's folders


class LoraChoice(BaseModel):
    """An adapter in the server's --lora-dir."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    name: Text | None = Field(default=None, validation_alias=AliasChoices("name", "lora_name", "adapter"))
    path: Text | None = Field(
        default=None,
        validation_alias=AliasChoices("path", "local_path", "lora_path", "lora_local_path"),
        description="A file or folder in --lora-dir; by default the name",
    )
    scale: float | None = Field(default=None, ge=-100, le=100, validation_alias=AliasChoices("scale", "lora_scale"))
    int_id: int | None = Field(default=None, validation_alias=AliasChoices("int_id", "lora_int_id"))


def fingerprint_of(path: Path) -> tuple[int, int]:
    """The size, and a checksum of the last weights. Unlike a time, it is the same for a copy on another node."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 2**16))
        return size, zlib.crc32(file.read())


def startup_loras(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Lora, ...]:
    if config.lora_dir is not None and not Path(config.lora_dir).is_dir():
        raise ConfigError(f"lora_dir {config.lora_dir!r} is not a folder")
    scales = config.lora_scale or (1.0,)
    scales *= len(config.lora_path) // len(scales)
    try:
        loras = [
            Lora(_files(Path(path), path, checkpoint), scale, path)
            for path, scale in zip(config.lora_path, scales, strict=True)
        ]
    except RequestError as error:
        raise ConfigError(f"lora_path: {error}") from None
    if config.lora_backend == "distill" and _has_second(checkpoint) and [len(each.files) for each in loras] == [1, 1]:
        return tuple(
            replace(lora, files=(replace(lora.files[0], for_second=bool(place)),)) for place, lora in enumerate(loras)
        )
    return tuple(loras)


def requested_lora(given: Any, folder: str | None, checkpoint: Checkpoint) -> Lora:
    if folder is None:
        raise RequestError("lora needs an engine that was started with --lora-dir, the folder of its adapters")
    choice = _choice(given)
    if (name := choice.path or choice.name) is None:
        raise RequestError("lora needs a name or a path")
    root = Path(folder)
    for candidate in (name, name + _SUFFIX):
        if (path := _inside(root, root / candidate)) is not None:
            files = _files(path, name, checkpoint, root)
            return Lora(files, 1.0 if choice.scale is None else choice.scale, name)
    raise RequestError(f"there is no LoRA {name!r:.200} in --lora-dir")


def _choice(given: Any) -> LoraChoice:
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not isinstance(given, dict):
        raise RequestError(f'lora must be an object such as {{"name": "ink", "scale": 0.8}} (got {given!r:.60})')
    try:
        return LoraChoice.model_validate(given)
    except ValidationError as error:
        raise RequestError(f"lora: {describe_invalid(error.errors(), LoraChoice.model_fields)}") from None


def _inside(root: Path, path: Path) -> Path | None:
    """The path, if it exists and neither `..` nor a link leads out of the root. What is outside is not looked at."""
    path = Path(os.path.normpath(path))
    with suppress(OSError, ValueError, RuntimeError):  # too long, not a name that a file can have, or a loop of links
        named_inside = path.is_relative_to(root) or path.is_relative_to(root.resolve())
        if named_inside and path.resolve(strict=True).is_relative_to(root.resolve()):
            return path
    return None


def _has_second(checkpoint: Checkpoint) -> bool:
    return "transformer_2" in checkpoint.components()


def _noise_level(path: Path) -> str:
    match = _NOISE_LEVEL.search(path.name)
    return match[1].lower() if match else ""


def _files(path: Path, name: str, checkpoint: Checkpoint, root: Path | None = None) -> tuple[LoraFile, ...]:
    """A folder holds one file; or, for a model with two transformers, one for each."""
    two = _has_second(checkpoint)
    paths = sorted(path.glob(f"*{_SUFFIX}")) if path.is_dir() else [path]
    paths = [each for each in paths if root is None or _inside(root, each)]
    if len(paths) != 1 and not (two and sorted(map(_noise_level, paths)) == ["high", "low"]):
        raise RequestError(f"the LoRA folder {name!r:.200} has {len(paths)} {_SUFFIX} files; name one file")
    return tuple(_inspected(each, name, two and _noise_level(each) == "low") for each in paths)


def _inspected(path: Path, name: str, for_second: bool) -> LoraFile:
    try:
        if path.suffix != _SUFFIX or not path.is_file():
            raise RequestError(f"the LoRA {name!r:.200} is not a local {_SUFFIX} file, nor a folder with one")
        found = LoraFile(path, path.stat().st_mtime_ns, fingerprint_of(path), for_second)
        with safe_open(path, "numpy") as file:
            keys = "\n".join(file.keys())
    except (OSError, SafetensorError):
        raise RequestError(f"the LoRA {name!r:.200} is damaged or cannot be read") from None
    for mark, method in _OTHER_METHODS.items():
        if mark in keys:
            raise RequestError(f"{name!r:.200} is a {method} adapter, and only plain LoRA is supported")
    if "lora" not in keys:
        raise RequestError(f"{name!r:.200} holds no LoRA weights")
    return found
