"""JSON that holds files in base64."""

import base64
import io
import json
import uuid
from dataclasses import dataclass
from typing import Any

_PIECE = 3 * 2**16  # a multiple of 3, so that only the last is padded


@dataclass(frozen=True)
class Base64:
    """A file that stands in JSON as a string, between a prefix and a suffix that need no escaping."""

    file: bytes
    prefix: bytes = b""
    suffix: bytes = b""


@dataclass(frozen=True)
class Joined:
    """Files that stand in JSON as one string."""

    files: list[Base64]
    separator: str


def to_json(value: Any, before: bytes = b"", after: bytes = b"") -> bytes:
    """The value as JSON, between these bytes.

    The files go in afterwards. The encoder would search each for characters to escape, and copy it three times.
    """
    files: list[Base64] = []
    stand_in = uuid.uuid4().hex  # which no text in the value can foresee

    def set_aside(item: Base64 | Joined) -> str:
        if isinstance(item, Joined):
            return item.separator.join(map(set_aside, item.files))
        files.append(item)
        return stand_in

    text = json.dumps(value, default=set_aside, allow_nan=False, separators=(",", ":"))
    first, *rest = text.encode().split(stand_in.encode())
    joined = io.BytesIO()  # which, unlike a join, needs no second copy
    joined.write(before + first)
    for file, following in zip(files, rest, strict=True):
        joined.write(file.prefix)
        for start in range(0, len(file.file), _PIECE):
            joined.write(base64.b64encode(file.file[start : start + _PIECE]))
        joined.write(file.suffix + following)
    joined.write(after)
    return joined.getvalue()
