"""Keeps the embeddings of recent prompts and pictures. A negative prompt, above all, seldom changes."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

DEFAULT_BYTES = 256 * 2**20
_MAX_ENTRIES = 1024


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


class PromptCache:
    """A least-recently-used cache of an encoder's results, bounded in bytes.

    Eviction depends only on the order of requests, so ranks that share an encoder always miss together.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[bytes, Any] = OrderedDict()
        self._bytes = 0
        self._variant: object = None

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    @contextmanager
    def under(self, variant: object) -> Iterator[None]:
        """Uses separate entries while the encoders are changed, as by an adapter."""
        self._variant = variant
        try:
            yield
        finally:
            self._variant = None

    def __call__(self, encode: Callable[..., T], *arguments: object) -> T:
        """`encode(*arguments)`, which gives a tensor, a tuple of them or a text. Arguments are known by their repr."""
        if not self._capacity:
            return encode(*arguments)
        key = hashlib.sha256(ascii((encode.__qualname__, self._variant, arguments)).encode()).digest()
        if key not in self._entries:
            self._entries[key] = encode(*arguments)
            self._bytes += _size(self._entries[key])
        self._entries.move_to_end(key)
        value = self._entries[key]
        while self._bytes > self._capacity or len(self._entries) > _MAX_ENTRIES:
            self._bytes -= _size(self._entries.popitem(last=False)[1])
        return value
