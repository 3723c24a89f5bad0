"""Keeps the embeddings of recent prompts. A negative prompt, above all, seldom changes."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor

DEFAULT_BYTES = 256 * 2**20
_MAX_ENTRIES = 1024  # bounds the keys too, whose text may be far longer than what was encoded


class PromptCache:
    """Eviction depends only on the order of requests, so ranks that share a text encoder always miss together."""

    def __init__(self, encode: Callable[[str, int], Tensor], capacity_bytes: int) -> None:
        self._encode = encode
        self._capacity = capacity_bytes
        self._entries: OrderedDict[tuple[str, int], Tensor] = OrderedDict()
        self._bytes = 0

    def __call__(self, prompt: str, max_tokens: int) -> Tensor:
        key = (prompt, max_tokens)
        if key not in self._entries:
            self._entries[key] = self._encode(prompt, max_tokens)
            self._bytes += self._entries[key].nbytes
        self._entries.move_to_end(key)
        embedding = self._entries[key]
        while self._bytes > self._capacity or len(self._entries) > _MAX_ENTRIES:
            self._bytes -= self._entries.popitem(last=False)[1].nbytes
        return embedding
