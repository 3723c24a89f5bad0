"""Finds LoRA adapters on disk, and refuses those whose fault shows without reading a weight."""

import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from impasto.catalog.checkpoint import BY_NOISE, DENOISERS, Checkpoint
from impasto.catalog.lora_keys import LoraKey, parse_key
from impasto.catalog.noise_levels import TRANSFORMERS, NoiseLevel, noise_level
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_OTHER_METHODS = {".oft_": "OFT", ".boft_": "BOFT", ".a1.weight": "GLoRA", ".on_input": "IA3", ".ia3_l": "IA3"}
_LIBRARY_NAMES = ("adapter_model", "pytorch_lora_weights")  # as peft and diffusers save every adapter
_OTHER_DOWNS = ("hada_w1_b", "hada_w2_b", "lokr_w1_b", "lokr_w2_b")  # matrices with a row for each rank


@dataclass(frozen=True)
class LoraFile:
    """One file of an adapter, and which version of it."""

    path: Path
    modified: int  # so that a replaced file is a new adapter
    fingerprint: tuple[int, int]
    for_second: bool = False  # its `transformer` is the model's `transformer_2`


LoraFiles = tuple[LoraFile, ...]  # which tell one adapter's weights from another's


@dataclass(frozen=True)
class Lora:
    """An adapter and its strength. Requests with equal ones may share a forward."""

    files: LoraFiles
    scale: float
    name: str = field(compare=False, repr=False)  # as it was asked for, so that no error shows the server's folders
    caller_id: int | None = field(default=None, compare=False, repr=False)  # by which a script may pin or remove it


Loras = tuple[Lora, ...]  # of one request, in the order in which they apply


def fingerprint_of(path: Path) -> tuple[int, int]:
    """The size, and a checksum of the last weights. Unlike a time, it is the same for a copy on another node."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 2**16))
        return size, zlib.crc32(file.read())


def startup_loras(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Lora, ...]:
    """The adapters of `lora_path`, which are merged into the weights."""
    if config.lora_dir is not None and not Path(config.lora_dir).is_dir():
        raise ConfigError(f"lora_dir {config.lora_dir!r} is not a folder")
    scales = config.lora_scale or (1.0,)
    scales *= len(config.lora_path) // len(scales)  # a lone scale applies to each
    paths = [Path(path) for path in config.lora_path]
    by_position = config.lora_backend == "distill" and _has_both(checkpoint) and len(paths) == 2
    try:
        if by_position and all(len(_weight_files(path)) == 1 for path in paths):
            files = list(map(_file_by_position, paths, config.lora_path, TRANSFORMERS))
        else:
            files = [_files(path, name, checkpoint) for path, name in zip(paths, config.lora_path, strict=True)]
        loras = tuple(map(Lora, files, scales, config.lora_path))
        if checkpoint.has_two_stages:
            for lora in loras:
                _log_transformers(lora)
    except RequestError as error:
        raise ConfigError(f"lora_path: {error}") from None
    return loras


def _file_by_position(path: Path, name: str, assigned: NoiseLevel) -> tuple[LoraFile, ...]:
    """The file for the transformer that its place in `lora_path` assigns it to, whatever its name says."""
    (file,) = _weight_files(path)
    found = _inspected(file, name, for_second=assigned == "low")
    if (level := _level(file, path)) in TRANSFORMERS and level != assigned:
        logger.warning(
            "The LoRA %r is for %s noise by its name, but lora_backend=distill gives it to the %s-noise transformer;"
            " give the high-noise adapter first, or leave out lora_backend",
            name,
            level,
            assigned,
        )
    return (found,)


def _log_transformers(lora: Lora) -> None:
    for file in lora.files:
        keyed = {key.component for key in _parsed_keys(file.path, lora.name)}.intersection(DENOISERS)
        changed = {"transformer_2"} if keyed and file.for_second else keyed
        targets = [
            f"the {level}-noise {component}" for level, component in TRANSFORMERS.items() if component in changed
        ]
        logger.info("The LoRA %r goes to %s", str(file.path), " and ".join(targets) or "neither transformer")


def lora_in(root: Path, name: str, checkpoint: Checkpoint) -> Lora | None:
    """The adapter of this name in a folder; None if there is none, or if the name leads out of the folder."""
    for candidate in (name, name + _SUFFIX):
        if (path := _inside(root, root / candidate)) is not None:
            return Lora(_files(path, name, checkpoint, root), 1.0, name)
    return None


def lora_at(path: Path, name: str, checkpoint: Checkpoint) -> Lora:
    """The adapter at a path that the operator has given, which may be anywhere."""
    return Lora(_files(path, name, checkpoint), 1.0, name)


def names_in(root: Path, checkpoint: Checkpoint) -> list[str]:
    """A name for each thing in the folder that may be an adapter. Hidden files and linked folders are left out."""
    names = []
    for folder, inner, files in os.walk(root):
        inner[:] = [name for name in inner if not name.startswith(".")]
        paths = [Path(folder, name) for name in files if name.endswith(_SUFFIX) and not name.startswith(".")]
        if Path(folder) != root and _is_one_adapter(paths, root, checkpoint):
            names.append(str(Path(folder).relative_to(root)))
            continue
        for path in paths:
            short = path.with_suffix("")
            names.append(str((path if os.path.lexists(short) else short).relative_to(root)))
    return sorted(names)


def _is_one_adapter(paths: list[Path], root: Path, checkpoint: Checkpoint) -> bool:
    """Whether a folder's files are known by its name: one that a library has named, or one for each transformer."""
    if len(paths) == 2 and checkpoint.has_two_stages:
        return sorted(_level(path, path.parent, root) for path in paths) == ["high", "low"]
    return len(paths) == 1 and paths[0].stem in _LIBRARY_NAMES


def highest_rank(lora: Lora) -> int:
    """The highest rank of any of its layers; 0 if none has one."""
    ranks = [0]
    try:
        for each in lora.files:
            with safe_open(each.path, "numpy") as file:
                for key in list(file.keys()):
                    if (parsed := parse_key(key)) and (parsed.role == "down" or parsed.role in _OTHER_DOWNS):
                        ranks += file.get_slice(key).get_shape()[:1]
    except (OSError, SafetensorError):
        raise _unreadable(lora.name) from None
    return max(ranks)


def _inside(root: Path, path: Path) -> Path | None:
    """The path, if it exists and neither `..` nor a link leads out of the root. What is outside is not looked at."""
    path = Path(os.path.normpath(path))
    with suppress(OSError, ValueError, RuntimeError):  # too long, not a name that a file can have, or a loop of links
        named_inside = path.is_relative_to(root) or path.is_relative_to(root.resolve())
        if named_inside and path.resolve(strict=True).is_relative_to(root.resolve()):
            return path
    return None


def _has_both(checkpoint: Checkpoint) -> bool:
    return set(BY_NOISE) <= set(checkpoint.components())


def _level(file: Path, named: Path, root: Path | None = None) -> NoiseLevel:
    """The noise level that a file is named for. Links are not followed: the names that the user sees tell."""
    file = Path(os.path.normpath(file.absolute()))
    named = Path(os.path.normpath(named.absolute()))
    return noise_level(file, named, root)


def _weight_files(path: Path) -> list[Path]:
    return sorted(path.glob(f"*{_SUFFIX}")) if path.is_dir() else [path]


def _files(path: Path, name: str, checkpoint: Checkpoint, root: Path | None = None) -> tuple[LoraFile, ...]:
    """An adapter's files. A folder holds one; or, for a model with two transformers, one for each."""
    paths = [each for each in _weight_files(path) if root is None or _inside(root, each)]
    levels = [_level(each, path, root) if checkpoint.has_two_stages else "unsaid" for each in paths]
    if len(paths) != 1 and sorted(levels) != ["high", "low"]:
        raise RequestError(
            f"the LoRA folder {name!r:.200} has {len(paths)} {_SUFFIX} files; name one file", param="lora"
        )
    if checkpoint.has_two_stages and not _has_both(checkpoint):
        return (_for_lone_transformer(dict(zip(levels, paths, strict=True)), name, checkpoint.denoiser),)
    files = tuple(_inspected(each, name, level == "low") for each, level in zip(paths, levels, strict=True))
    if levels == ["unclear"] and all(key.component != "transformer_2" for key in _parsed_keys(paths[0], name)):
        raise RequestError(
            f"which of this model's two transformers is the LoRA {name!r:.200} for?"
            " Its name leaves that open: give the file a name with either high_noise or low_noise",
            param="lora",
        )
    return files


def _for_lone_transformer(paths: dict[NoiseLevel, Path], name: str, present: str) -> LoraFile:
    """The file for a two-transformer model that has only one: any single file, or its own of a pair."""
    own: NoiseLevel = "high" if present == "transformer" else "low"
    path = paths.get(own) or next(iter(paths.values()))
    found = _inspected(path, name, for_second=False)
    keys_name_second = any(key.component == "transformer_2" for key in _parsed_keys(path, name))
    for other in (TRANSFORMERS.keys() - {own}) & paths.keys():
        outcome = f"its {other}-noise file is not read" if own in paths else "it is applied there all the same"
        logger.warning(
            "The LoRA %.200r names %s noise, but this model has only its %s-noise %s; %s",
            name,
            other,
            own,
            present,
            outcome,
        )
    return replace(found, for_second=own == "low" and not keys_name_second)


def _inspected(path: Path, name: str, for_second: bool) -> LoraFile:
    """The file, once its header shows that it holds an adapter."""
    try:
        if path.suffix != _SUFFIX or not path.is_file():
            raise RequestError(
                f"the LoRA {name!r:.200} is not a local {_SUFFIX} file, nor a folder with one", param="lora"
            )
        found = LoraFile(path, path.stat().st_mtime_ns, fingerprint_of(path), for_second)
    except OSError:
        raise _unreadable(name) from None
    _require_weights(found, name)
    return found


@lru_cache(maxsize=4096)  # so that a version's header is parsed once, however often it is asked for or listed
def _require_weights(file: LoraFile, name: str) -> None:
    if not any(key.role != "alpha" for key in _parsed_keys(file.path, name)):
        raise RequestError(f"{name!r:.200} holds no LoRA weights", param="lora")


def _parsed_keys(path: Path, name: str) -> Iterator[LoraKey]:
    """The keys that an adapter may have. They are parsed only as far as they are asked for."""
    try:
        with safe_open(path, "numpy") as file:
            keys = list(file.keys())
    except (OSError, SafetensorError):
        raise _unreadable(name) from None
    text = "\n".join(keys)
    for mark, method in _OTHER_METHODS.items():
        if mark in text:
            raise RequestError(
                f"{name!r:.200} is made with {method}; only LoRA, DoRA, LoKr and LoHa are supported", param="lora"
            )
    return filter(None, map(parse_key, keys))


def _unreadable(name: str) -> RequestError:
    return RequestError(f"the LoRA {name!r:.200} is damaged or cannot be read", param="lora")
