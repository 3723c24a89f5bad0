"""The prompt and its pictures, as each block's keys and values. They see neither the noise nor the time.

Text sees what precedes it, and a picture also sees all of itself. The ranks share out each span's tokens, and every
rank keeps all the keys and values, so that a step may place its rows on any of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from impasto.attention.kernel import Heads, Lengths
from impasto.attention.pytorch import masked_attention
from impasto.models.rope import grid, rope_table
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Attention, Source
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tokens import TokenLayout


@dataclass(frozen=True)
class Span:
    """A run of embedded text, or one picture's latents."""

    tokens: Tensor
    rope: Tensor
    is_picture: bool


class Positions:
    """Hands out the rotary tables of a sequence's spans, in their order."""

    def __init__(self, widths: Sequence[int], device: torch.device) -> None:
        self._widths = widths
        self._device = device
        self._next = 0

    def text(self, length: int) -> Tensor:
        """Text advances along all three axes."""
        steps = torch.arange(self._next, self._next + length, device=self._device)
        self._next += length
        return rope_table(steps[:, None].expand(-1, 3), self._widths)

    def picture(self, rows: int, columns: int) -> Tensor:
        """A picture has one place on the first axis, and is centred on zero on the others."""
        sides = (range(length // 2 - length, length // 2) for length in (rows, columns))
        positions = grid(range(self._next, self._next + 1), *sides, device=self._device)
        self._next += max(rows, columns)
        return rope_table(positions, self._widths)


class PrefixReader:
    """The attention of one pass over the spans, which keeps each block's keys and values."""

    def __init__(self, attention: Attention, spans: list[Span], tokens: Tokens, blocks: int, heads: Heads) -> None:
        self._attention = attention
        self._heads = heads
        self._alone = TokenLayout.of([tokens.values], SequenceGroup())
        self._ends = list(accumulate(len(span.tokens) for span in spans))
        self.keys_and_values = tokens.values.new_empty(blocks, self._ends[-1], 2, heads.keys, heads.size)
        places = torch.arange(self._ends[-1], device=tokens.values.device)
        own_places = tokens.layout.take(places.split([len(span.tokens) for span in spans]))
        self._masks = [
            None if span.is_picture else places[:end] <= own[:, None]
            for span, end, own in zip(spans, self._ends, own_places.split(tokens.layout.local_counts), strict=True)
        ]

    def attend(self, block: int, source: Source) -> Tensor | None:
        """The result for this rank's tokens; None in the last block, whose output nothing reads."""
        # Projected as a row that is this rank's alone, the slots lie in order, and the steps' graphs serve.
        slots = self._attention.project(self._heads, replace(source, layout=self._alone)).buffer
        parts = slots.unflatten(0, (len(slots) // self._heads.keys, self._heads.keys)).transpose(1, 2)
        kept = self.keys_and_values[block]
        torch.cat(source.layout.gather(parts[:, 1:]), out=kept)
        if block == len(self.keys_and_values) - 1:
            return None
        spans = zip(parts[:, 0].split(source.layout.local_counts), self._ends, self._masks, strict=True)
        return torch.cat([self._attend_to(own, kept[:end], mask) for own, end, mask in spans]).flatten(1)

    def _attend_to(self, query: Tensor, seen: Tensor, mask: Tensor | None) -> Tensor:
        key, value = seen.unbind(1)
        if mask is not None and len(query):
            return masked_attention(query, key, value, mask)
        return self._attention.kernel(query, key, value, Lengths((len(query),), (len(key),), query.device)).output
