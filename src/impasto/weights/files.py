"""The tensors of a safetensors file, a GGUF file or a PyTorch pickle, as they lie on disk.

Files are mapped, so only the slices that are used are read. A pickle is opened weights-only, so none of it runs.
"""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from impasto.catalog.headers import Entry, read_header, unreadable_format
from impasto.catalog.sources import PICKLE_SUFFIXES
from impasto.errors import CheckpointError

# By the names that safetensors and GGUF share. GGUF's other types are blocks of bytes.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
TORCHAO = "torchao"  # in place of a dtype, for a pickled tensor subclass


@dataclass(frozen=True)
class RawTensor:
    """One tensor of a file, whatever it means."""

    file: Path
    key: str
    entry: Entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def dtype(self) -> torch.dtype | None:
        """Its type in torch; None if it is not an array of one of those."""
        return _DTYPES.get(self.entry.dtype)

    def mapped(self) -> Tensor:
        """The whole tensor, not read yet; or its bytes, if it has no dtype."""
        if _is_pickle(self.file):
            return _unpickle(self.file)[self.key]
        if not self.entry.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        data = torch.from_numpy(np.memmap(self.file, np.uint8, "c", self.entry.offset, self.entry.nbytes))
        return data if self.dtype is None else data.view(self.dtype).view(self.shape)

    def as_bytes(self) -> Tensor:
        return self.mapped().reshape(-1).view(torch.uint8)


def tensors_in(path: Path) -> dict[str, RawTensor]:
    if _is_pickle(path):
        entries = {key: _entry_of(tensor) for key, tensor in _unpickle(path).items()}
    else:
        entries = read_header(path).tensors
    return {key: RawTensor(path, key, entry) for key, entry in entries.items()}


def metadata_of(path: Path) -> dict[str, str]:
    return {} if _is_pickle(path) else read_header(path).metadata


def endings_of(key: str) -> list[str]:
    """The key, and what is left of it as each part is taken off its front."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def close_pickles() -> None:
    _unpickle.cache_clear()


def _is_pickle(path: Path) -> bool:
    return path.suffix in PICKLE_SUFFIXES


def _entry_of(tensor: Tensor) -> Entry:
    is_subclass = type(tensor).__module__.startswith(TORCHAO)
    dtype = TORCHAO if is_subclass else _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    return Entry(dtype, tuple(tensor.shape), tensor.numel() * tensor.dtype.itemsize)


@lru_cache(maxsize=1)
def _unpickle(path: Path) -> dict[str, Tensor]:
    with suppress(ImportError):
        import_module(TORCHAO)  # which lets the unpickler build its tensors
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler fails in many ways, and its message suggests running the file
        if TORCHAO in str(error):
            raise unreadable_format(path, "torchao (of another version than is installed, if any)") from None
        raise CheckpointError(f"{path} is damaged, or holds more than weights ({type(error).__name__})") from None
    return dict(_flattened(content, ""))


def _flattened(content: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        yield from [(f"{prefix}{key}", value)] if isinstance(value, Tensor) else _flattened(value, f"{prefix}{key}.")
