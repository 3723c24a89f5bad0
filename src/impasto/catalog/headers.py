"""What a safetensors or GGUF file says of its tensors, read without torch and without touching a weight."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from impasto.errors import CheckpointError

_OWN_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fit GGUF's blocks


@dataclass(frozen=True)
class Entry:
    """One stored tensor."""

    dtype: str  # the file's own word, such as BF16, F8_E4M3 or Q4_K
    shape: tuple[int, ...]
    nbytes: int
    offset: int = 0  # of its bytes in the file


@dataclass(frozen=True)
class Header:
    """A weight file's table of contents."""

    tensors: dict[str, Entry]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """A file's header. Reading it also shows a file that is missing or cut short."""
    try:
        status = path.stat()
        return _read(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing; download the checkpoint again") from None
    except (SafetensorError, OSError, ValueError, LookupError) as error:
        if _begins_with(path, b"version https://git-lfs"):
            raise CheckpointError(f"{path} is truncated or damaged (a Git LFS pointer); run `git lfs pull`") from None
        raise CheckpointError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None


@lru_cache(maxsize=64)
def _read(path: Path, version: tuple[int, ...]) -> Header:
    """The header of one version of a file. It is cached, since a GGUF one with a vocabulary takes seconds."""
    return _gguf_header(path) if is_gguf(path) else _safetensors_header(path)


def is_gguf(path: Path) -> bool:
    """Whether it is a GGUF file: by its suffix, or by how it begins if it has none, as in the hub's cache."""
    return path.suffix.lower() == ".gguf" if path.suffix else _begins_with(path, b"GGUF")


def _begins_with(path: Path, start: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def _safetensors_header(path: Path) -> Header:
    """A safetensors header. The offsets follow from the sizes: the library checks that tensors lie end to end."""
    with safe_open(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        sizes = {key: prod(each.get_shape()) * _bits(each.get_dtype()) // 8 for key, each in slices.items()}
        offset = path.stat().st_size - sum(sizes.values())
        tensors = {}
        for key, each in slices.items():
            tensors[key] = Entry(each.get_dtype(), tuple(each.get_shape()), sizes[key], offset)
            offset += sizes[key]
        return Header(tensors, file.metadata() or {})


def _bits(dtype: str) -> int:
    digits = dtype.partition("_")[0].lstrip("BFIUC")  # BF16, F8_E4M3, U8; but BOOL has none
    return int(digits) if digits.isdecimal() else 8


def _gguf_header(path: Path) -> Header:
    from gguf import GGUFReader, GGUFValueType  # most models do without it

    reader = GGUFReader(path)
    tensors = {}
    for tensor in reader.tensors:
        own_shape = reader.get_field(_OWN_SHAPE + tensor.name)
        shape: Any = own_shape.contents() if own_shape else reversed(tensor.shape)
        size = int(tensor.n_bytes)
        offset = int(tensor.data_offset)
        tensors[tensor.name] = Entry(tensor.tensor_type.name, tuple(map(int, shape)), size, offset)
    scalars = (field for field in reader.fields.values() if field.types[0] != GGUFValueType.ARRAY)
    return Header(tensors, {field.name: str(field.contents()) for field in scalars})


_READABLE = "fp8, int8, NVFP4, GGUF, bitsandbytes or torchao"
_READABLE_METHODS = ("bitsandbytes", "torchao", "modelopt", "fp8", "fbgemm_fp8", "compressed-tensors", "bfl", "gguf")
# Options of those methods that store a weight in another order or basis, under the same name.
_REARRANGING = ("swap_weight_nibbles", "transform_config")
# By how a key ends. The first that a file has names its format.
_UNREADABLE = {
    ".wscales": "Nunchaku (SVDQuant)",
    ".qzeros": "GPTQ or AWQ",
    ".qweight": "packed integer",
    ".weight_packed": "compressed-tensors packed",
    ".weight._data": "quanto",
    ".W_q": "HQQ",
}


def unreadable_format(where: object, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where} holds {name} weights, which Impasto cannot read;"
        f" use the model's 16-bit weights, or a copy in {_READABLE}"
    )


def refuse_unreadable_format(where: object, quantization_config: Any, keys: Collection[str] = ()) -> None:
    """Raises for a quantization that a component's config or keys give away, and that we cannot undo."""
    for ending, name in _UNREADABLE.items():
        if any(key.endswith(ending) for key in keys):
            raise unreadable_format(where, name)
    if not quantization_config:
        return
    options = quantization_config if isinstance(quantization_config, dict) else {"quant_method": quantization_config}
    for option in _REARRANGING:
        if options.get(option):
            raise unreadable_format(where, f"rearranged ({option})")
    if (method := options.get("quant_method")) is None:  # older bitsandbytes configs name none; the tensors tell
        return
    if str(method).lower().startswith(("nunchaku", "svdq")):
        raise unreadable_format(where, _UNREADABLE[".wscales"])
    if str(method).lower() not in _READABLE_METHODS:
        raise unreadable_format(where, f"{method!r:.60}")
