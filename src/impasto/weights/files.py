"""One view of a safetensors file and of a PyTorch pickle. A pickle is opened weights-only, so none of it runs."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from impasto.errors import CheckpointError


@contextmanager
def open_weights(path: Path) -> Iterator[Mapping[str, Any]]:
    """By key, something that reads only the slices that it is asked for."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            yield {key: file.get_slice(key) for key in file.offset_keys()}
        return
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler fails in many ways, and its message suggests running the file
        raise CheckpointError(f"{path} is damaged, or holds more than weights ({type(error).__name__})") from None
    yield dict(_flattened(content, ""))


def shape_of(stored: Any) -> list[int]:
    return list(stored.shape) if isinstance(stored, Tensor) else stored.get_shape()


def _flattened(content: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        yield from [(f"{prefix}{key}", value)] if isinstance(value, Tensor) else _flattened(value, f"{prefix}{key}.")
