"""JSON that holds files in base64."""

import base64
import json
import uuid
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Base64:
    """A file that stands in JSON as a string, after a prefix that needs no escaping."""

    file: bytes
    prefix: bytes = b""


def to_json(value: Any, before: bytes = b"", after: bytes = b"") -> bytes:
    """The value as JSON, between these bytes.

    The files go in afterwards. The encoder would search each for characters to escape, and copy it three times.
    """
    files: list[Base64] = []
    stand_in = uuid.uuid4().hex  # which no text in the value can foresee

    def set_aside(file: Base64) -> str:
        files.append(file)
        return stand_in

    text = json.dumps(value, default=set_aside, allow_nan=False, separators=(",", ":"))
    first, *rest = text.encode().split(stand_in.encode())
    parts = [before, first]
    for file, following in zip(files, rest, strict=True):
        parts += [file.prefix, base64.b64encode(file.file), following]
    return b"".join([*parts, after])
