"""Where the tokens of a batch are.

A batch is packed: the tokens of its rows lie end to end, with no padding, so no row can see another. A row may own
several segments, such as its image and its text. Each segment is shared evenly among the ranks of the group.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from impasto.accel.row_adapters import Owners
from impasto.parallel.group import SequenceGroup, even_split
from impasto.tensors import join

T = TypeVar("T")


@dataclass(frozen=True)
class TokenLayout:
    """How many tokens of each segment each rank holds, and which row each segment belongs to."""

    group: SequenceGroup
    rows: tuple[int, ...]  # the row that owns each segment
    counts: tuple[tuple[int, ...], ...]  # [rank][segment]
    batch_rows: tuple[int, ...] | None = None  # each segment's row of the batch, where it attends apart from that row
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, rows: Sequence[Tensor], group: SequenceGroup) -> Self:
        """One segment for each row's tensor of shape (tokens, ...)."""
        splits = []
        placed = 0
        for row in rows:
            splits.append(even_split(len(row), group.whole.size, first=placed))  # remainders take turns
            placed += len(row)
        return cls(group, tuple(range(len(rows))), tuple(zip(*splits, strict=True)))

    def __add__(self, other: "TokenLayout") -> "TokenLayout":
        """The layout of the two local tensors, one after the other."""
        counts = tuple(ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True))
        batch_rows = (self.batch_rows or self.rows) + (other.batch_rows or other.rows)
        rows = self.rows + other.rows
        return TokenLayout(self.group, rows, counts, None if batch_rows == rows else batch_rows)

    @property
    def local_counts(self) -> tuple[int, ...]:
        return self.counts[self.group.whole.index]

    @cached_property
    def owners(self) -> Owners:
        """Whose adapters the local tokens get."""
        return tuple(zip(self.batch_rows or self.rows, self.local_counts, strict=True))

    def derived(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(*arguments)`, made once for all the blocks. A layout lasts for one forward, and so does this."""
        key = build, arguments
        if key not in self._derived:
            self._derived[key] = build(*arguments)
        return self._derived[key]

    def take(self, segments: Sequence[Tensor]) -> Tensor:
        """This rank's tokens of the whole segments, packed."""
        shares = zip(segments, zip(*self.counts, strict=True), strict=True)
        return join([segment.split(sizes)[self.group.whole.index] for segment, sizes in shares])

    def gather(self, local: Tensor) -> list[Tensor]:
        """The whole segments again, on every rank."""
        packed = self.group.whole.gather(local, [sum(counts) for counts in self.counts])
        pieces = [tokens.split(counts) for tokens, counts in zip(packed, self.counts, strict=True)]
        return [join(segment) for segment in zip(*pieces, strict=True)]

    def row_index(self, device: torch.device) -> Tensor:
        """The row of each local token."""
        owned = zip(self.rows, self.local_counts, strict=True)
        return join([torch.full((count,), row, device=device) for row, count in owned])
