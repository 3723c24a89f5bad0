"""Parses JSON, within limits that keep one body from stalling the server or filling its memory.

The body's size alone is no such limit: 128 MiB of `[],` become 44 million lists, which take gigabytes, and a parser
keeps the interpreter's lock until it returns.
"""

import json
import sys
from collections.abc import Iterable
from typing import Any

from impasto.errors import RequestError

MAX_ITEMS = 2**19
MAX_TOKEN_LENGTH = 1024  # of a key or a number
_ITEM_BYTES = 512  # of a parsed list or object, with the copies that validation makes


def parsing_bytes(size: int) -> int:
    """The most memory that it takes to parse a body of this size.

    One emoji makes Python store a whole text in four bytes a character: first the body's, and then a string's in it.
    """
    return 12 * size + 256 * min(size // 2, MAX_ITEMS)


def parsed_bytes(value: Any) -> int:
    """The memory that a parsed value holds."""
    if isinstance(value, dict):
        return _ITEM_BYTES + sum(sys.getsizeof(key) + 128 + parsed_bytes(item) for key, item in value.items())
    if isinstance(value, list):
        return _ITEM_BYTES + sum(32 + parsed_bytes(item) for item in value)
    return sys.getsizeof(value)


def parse_json(text: str, max_depth: int) -> Any:
    """The text's value. Raises RequestError for JSON beyond the limits, and another ValueError for what is not JSON."""
    check_item_count([text])
    try:
        value = json.loads(text, parse_int=_parse_int, parse_float=_parse_float)
    except RecursionError:
        raise _too_deep(max_depth) from None
    _check_nesting(value, 1, max_depth)
    return value


def check_item_count(texts: Iterable[str]) -> None:
    """Refuses texts that could together hold too many items, without parsing them.

    Every item of a list or an object follows a comma or an opening bracket. Base64 has neither, so pictures are free.
    """
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_ITEMS:
        raise RequestError(f"the body has more than {MAX_ITEMS} commas and opening brackets")


def _parse_int(digits: str) -> int:
    """`int` with a limit on length. Called from the parser, it also lets other threads run between numbers."""
    _check_length("number", digits)
    return int(digits)


def _parse_float(digits: str) -> float:
    _check_length("number", digits)
    return float(digits)


def _check_nesting(value: Any, depth: int, max_depth: int) -> None:
    """Refuses lists and objects that lie too deep, and keys that are too long to quote in an error."""
    if not isinstance(value, dict | list):
        return
    if depth > max_depth:
        raise _too_deep(max_depth)
    if isinstance(value, dict):
        for key in value:
            _check_length("key", key)
    for item in value.values() if isinstance(value, dict) else value:
        _check_nesting(item, depth + 1, max_depth)


def _check_length(kind: str, token: str) -> None:
    if len(token) > MAX_TOKEN_LENGTH:
        raise RequestError(f"the JSON has a {kind} of more than {MAX_TOKEN_LENGTH} characters: {token[:30]!r}...")


def _too_deep(max_depth: int) -> RequestError:
    return RequestError(f"the JSON is nested more than {max_depth} deep (--max-json-depth)")
