"""Parameters that hold no data yet, only which parts of which stored tensors they will be.

Slicing and fusing placeholders costs nothing, so no rank ever reads what it will not keep.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from impasto.weights.stored import Stored, slices_of


@dataclass(frozen=True)
class Piece:
    """Part of one weight, in the terms of the library's own layout, whatever the file's."""

    stored: Stored | None  # None draws random values
    key: str
    shape: tuple[int, ...]  # of the whole weight
    index: tuple[range, ...]  # one for each dimension
    component: str = ""  # of the checkpoint

    @property
    def slices(self) -> tuple[slice, ...]:
        return slices_of(self.index)

    def narrow(self, dim: int, start: int, stop: int) -> "Piece":
        kept = self.index[dim][max(start, 0) : max(stop, 0)]
        return replace(self, index=(*self.index[:dim], kept, *self.index[dim + 1 :]))


def placeholder(pieces: Sequence[Piece], dtype: torch.dtype) -> nn.Parameter:
    """A parameter that stands for the pieces, stacked along the first dimension."""
    shape = (sum(len(piece.index[0]) for piece in pieces), *map(len, pieces[0].index[1:])) if pieces[0].index else ()
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    vars(parameter)["pieces"] = tuple(pieces)
    return parameter


def pieces_of(parameter: Tensor) -> tuple[Piece, ...]:
    """The pieces that a placeholder stands for; none for a parameter that holds its data."""
    return vars(parameter).get("pieces", ())


def narrow(parameter: Tensor, dim: int, kept: range) -> nn.Parameter:
    """A placeholder for part of another, along one dimension."""
    pieces = []
    offset = 0
    for piece in pieces_of(parameter):
        pieces.append(piece.narrow(dim, kept.start - offset, kept.stop - offset))
        offset += len(piece.index[0]) if dim == 0 else 0
    return placeholder(pieces, parameter.dtype)


def concatenate(parameters: Sequence[Tensor]) -> nn.Parameter:
    """A placeholder for several others, stacked along the first dimension."""
    return placeholder([piece for parameter in parameters for piece in pieces_of(parameter)], parameters[0].dtype)
