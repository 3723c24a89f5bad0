"""Runs a transformer's regions compiled, and in chunks of tokens where they are too large for one graph.

A GPU's compiled kernels count in 32 bits, so a graph serves no call in which any tensor has more elements than that.
"""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from impasto.accel.compiler import Compiler

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

_MOST_ELEMENTS = 2**31 - 1
_SPARE_TOKENS = 64  # for a layer that pads its input


class Regions:
    """Each tensor that a region takes has a row for each token, or is a small table. Each that it gives, the former."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.most_tokens = _MOST_ELEMENTS

    def make_room_for(self, width: int) -> None:
        """Learns of a layer with this many features. It must be the same on ranks that sum inside a region."""
        self.most_tokens = min(self.most_tokens, _MOST_ELEMENTS // width - _SPARE_TOKENS)

    def run(self, region: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        """`region(*args)`."""
        results: list[Any] = [self.compiler.run(region, *chunk) for chunk in self.chunks(*args)]
        if len(results) == 1:
            return results[0]
        if isinstance(results[0], Tensor):
            return torch.cat(results)  # type: ignore[return-value]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))  # type: ignore[return-value]

    def chunks(self, *args: Any) -> Iterator[tuple[Any, ...]]:
        """The arguments for each chunk of the tokens."""
        tokens = max(len(arg) for arg in args if isinstance(arg, Tensor))
        if tokens <= self.most_tokens:
            yield args
            return
        count = ceil(tokens / self.most_tokens)

        def parts(arg: Any) -> Any:
            is_per_token = isinstance(arg, Tensor) and len(arg) == tokens
            return arg.tensor_split(count) if is_per_token else [arg] * count

        yield from zip(*map(parts, args), strict=True)
