"""Runs a transformer's regions compiled, and in chunks of tokens where they are too large for one graph.

A GPU's compiled kernels count in 32 bits, so a graph serves no call in which any tensor has more elements than that.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import ceil
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from impasto.accel.compiler import Compiler
from impasto.accel.row_adapters import Owners, RowAdapters

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

_MOST_ELEMENTS = 2**31 - 1
_SPARE_TOKENS = 64  # for a layer that pads its input


class Regions:
    """Runs one transformer's regions, with its rows' adapters.

    Each tensor that a region takes has a row for each token, or is a small table. Each that it gives has such rows.
    """

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.adapters = RowAdapters()
        self.most_tokens = _MOST_ELEMENTS

    def make_room_for(self, width: int) -> None:
        """Learns of a layer with this many features. It must be the same on ranks that sum inside a region."""
        self.most_tokens = min(self.most_tokens, _MOST_ELEMENTS // width - _SPARE_TOKENS)

    def run(self, region: Callable[[*Arguments], Result], *args: *Arguments, owners: Owners | None = None) -> Result:
        """`region(*args)`. With the tokens' `owners`, rows that have different adapters can share it."""
        results: list[Any] = []
        for chunk, own in self.chunks(args, owners):
            with self.adapters.over(own):
                results.append(self.compiler.run(region, *chunk))
        if len(results) == 1:
            return results[0]
        if isinstance(results[0], Tensor):
            return torch.cat(results)  # type: ignore[return-value]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))  # type: ignore[return-value]

    def chunks(self, args: tuple[Any, ...], owners: Owners | None) -> Iterator[tuple[tuple[Any, ...], Owners | None]]:
        """The arguments and the owners for each chunk of the tokens."""
        tokens = max(len(arg) for arg in args if isinstance(arg, Tensor))
        if tokens <= self.most_tokens:
            yield args, owners
            return
        count = ceil(tokens / self.most_tokens)
        for start, stop in pairwise(tokens * index // count for index in range(count + 1)):
            chunk = tuple(arg[start:stop] if isinstance(arg, Tensor) and len(arg) == tokens else arg for arg in args)
            yield chunk, None if owners is None else _between(owners, start, stop)


def _between(owners: Owners, start: int, stop: int) -> Owners:
    """The owners of the tokens from `start` to `stop`."""
    part = []
    first = 0
    for row, count in owners:
        part.append((row, len(range(max(first, start), min(first + count, stop)))))
        first += count
    return part
