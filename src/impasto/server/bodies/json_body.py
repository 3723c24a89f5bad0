"""Parses JSON of any size without stalling the event loop.

`json.loads` keeps the interpreter's lock until it returns, so a thread alone would not help. Long strings, which
are pictures in base64, are therefore read in pieces, and what is left is small or else refused.
"""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from impasto.errors import RequestError

MAX_STRUCTURE = 2**20  # characters outside long strings, where a run of white space is one
_LONG = 1024
_SPACE = re.compile(r"[ \t\r\n]+")
_BETWEEN_STRINGS = re.compile(r'[^"]{1,65536}')
# Up to a megabyte of a string. It never ends inside an escape, or between the halves of a surrogate pair.
_RUN = re.compile(r'(?:[^"\\]{1,4096}|(?:\\u[dD][89abAB]\w\w)?\\u\w{4}|\\.){1,256}')


def parse_json(text: str, max_depth: int) -> Any:
    """Raises RequestError for JSON beyond the limits, and another ValueError for what is not JSON."""
    long_strings: dict[str, str] = {}
    parts, size = [], 0
    for part in _parts(text, long_strings):
        if (size := size + len(part)) > MAX_STRUCTURE:
            raise RequestError(f"the JSON has more than {MAX_STRUCTURE} characters beside its long strings")
        parts.append(part)
    too_deep = RequestError(f"the JSON is nested more than {max_depth} deep (--max-json-depth)")

    def restored(value: Any, depth: int) -> Any:
        if not isinstance(value, dict | list):
            return long_strings.get(value, value)
        if depth > max_depth:
            raise too_deep
        if isinstance(value, list):
            return [restored(item, depth + 1) for item in value]
        return {str(long_strings.get(key, key))[:_LONG]: restored(item, depth + 1) for key, item in value.items()}

    try:
        return restored(json.loads("".join(parts)), 1)
    except RecursionError:
        raise too_deep from None


def _parts(text: str, long_strings: dict[str, str]) -> Iterator[str]:
    """The text, with a stand-in for each long string."""
    end = 0
    while (start := end) < len(text):
        if between := _BETWEEN_STRINGS.match(text, start):
            end = between.end()
            yield _SPACE.sub(" ", between[0])
            continue
        runs, end = [], start + 1
        while run := _RUN.match(text, end):
            runs.append(json.loads(f'"{run[0]}"'))
            end = run.end()
        if not text.startswith('"', end):
            raise ValueError("a string does not end")
        end += 1
        if end - start > _LONG:
            long_strings[stand_in := secrets.token_hex(16)] = "".join(runs)
            yield f'"{stand_in}"'
        else:
            yield text[start:end]
