"""The seam: what every attention kernel takes and gives.

Tensors are (tokens, heads, head size), with the rows of a batch end to end. There may be fewer key heads than query
heads, and then each serves a group of neighbouring ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from impasto.tensors import constant, join


@dataclass(frozen=True)
class Heads:
    """The heads that this rank's tensor shard has."""

    keys: int
    size: int
    group: int = 1  # query heads for each key head


@dataclass(frozen=True)
class Lengths:
    """How many queries and keys each row has. A query attends to the keys of its own row."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    device: torch.device

    @cached_property
    def query_bounds(self) -> Tensor:
        """Where each row's queries start, and where the last one's end."""
        return constant(list(accumulate(self.queries, initial=0)), self.device).int()

    @cached_property
    def key_bounds(self) -> Tensor:
        if self.keys == self.queries:
            return self.query_bounds
        return constant(list(accumulate(self.keys, initial=0)), self.device).int()

    def rows(self, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each row's query, key and value."""
        if len(self.queries) == 1:
            return [(query, key, value)]
        return list(zip(query.split(self.queries), key.split(self.keys), value.split(self.keys), strict=True))


class Attended(NamedTuple):
    output: Tensor
    lse: Tensor | None = None  # each query's log-sum-exp of its scores, as float32 (tokens, heads), if it was asked for


class Kernel(ABC):
    """Scaled dot-product attention over a packed batch."""

    name: str
    tolerance = 0.02  # its largest relative error in 16 bits, by which it is checked at the start

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, with_lse: bool = False) -> Attended:
        """A row may have no queries, and there may be no heads. A row with no keys gets zeros, of no weight."""


class RowKernel(Kernel):
    """A kernel that is called once for each row."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        """One row, in which nothing is empty."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, with_lse: bool = False) -> Attended:
        return joined([self.any_row(*row, with_lse) for row in lengths.rows(query, key, value)], with_lse)

    def any_row(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        if query.numel() and len(key):
            return self.attend(query, key, value, with_lse)
        return Attended(query.new_zeros(query.shape), query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32))


def joined(parts: Sequence[Attended], with_lse: bool) -> Attended:
    """The parts' tokens, end to end."""
    return Attended(join([part.output for part in parts]), join(lses_of(parts)) if with_lse else None)


def lses_of(parts: Sequence[Attended]) -> list[Tensor]:
    lses = [part.lse for part in parts if part.lse is not None]
    assert len(lses) == len(parts)
    return lses
