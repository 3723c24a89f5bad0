"""Checksums of all that decides a row's files, by which a later run knows whether they still answer it."""

import hashlib
import json
import stat
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from impasto.batch.cells import is_free_text
from impasto.batch.rows import Row
from impasto.errors import RequestError

_NOT_OF_THE_PICTURE = ("priority", "slo_ms")
_SAMPLES = 64
_SAMPLE_BYTES = 2**14


def recipe_of(row: Row, maker: Any) -> str:
    """A checksum of the row, of its input files and of `maker`, which stands for the model and its flags."""
    settings = {name: _plain(name, value) for name, value in row.settings.items() if name not in _NOT_OF_THE_PICTURE}
    inputs = {kind: [_input_checksum(kind, Path(path)) for path in paths] for kind, paths in row.inputs.items()}
    return checksum_of([maker, row.id, row.prompt, row.seed, row.count or 1, settings, inputs])


def checksum_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_checksum(path: Path) -> str:
    """Of a file's size and a megabyte of evenly spread samples. Unlike its time, that is the same for a copy."""
    size = path.stat().st_size
    checksum = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for end in range(size, 0, -max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(max(0, end - _SAMPLE_BYTES))
            checksum.update(file.read(_SAMPLE_BYTES))
    return checksum.hexdigest()


def _plain(name: str, value: Any) -> Any:
    """One spelling for 4, 4.0 and "4.00", and for true and "TRUE", since saving a file again may change them."""
    if is_free_text(name) or not isinstance(value, str | int | float):
        return value
    text = str(value)
    with suppress(ArithmeticError):
        return str(Decimal(text).normalize())
    return text.lower() if text.lower() in ("true", "false") else text


def _input_checksum(kind: str, path: Path) -> str:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RequestError(f"the {kind} {str(path)!r:.200} is not a file")
        return _remembered_checksum(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise RequestError(f"cannot read the {kind} {str(path)!r:.200}: {error.strerror}") from None
    except UnicodeError:
        raise RequestError(f"the {kind} {str(path)!r:.200} is not a name that a file can have") from None


@lru_cache(maxsize=64)  # many rows may share one large input
def _remembered_checksum(path: Path, size: int, modified: int) -> str:
    return file_checksum(path)
