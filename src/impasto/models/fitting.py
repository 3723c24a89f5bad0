"""Cuts an adapter's changes to one of this rank's parameters, which is a stack of pieces of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from impasto.accel.shifts import Shift
from impasto.accel.side_path import SidePath
from impasto.weights.changes import Change, Changes
from impasto.weights.differences import Zero, stacked
from impasto.weights.placeholders import Piece

_CPU = torch.device("cpu")


def side_path(changes: Changes, pieces: Sequence[Piece]) -> SidePath | None:
    """The adapter's path beside a linear layer, in float32 on the CPU; None if it leaves the weight alone."""
    parts = [_as_matrix(*part) for part in _parts(changes, pieces)]
    if not any(change for _, change in parts):
        return None
    heights = [len(piece.index[0]) for piece, _ in parts]
    output_growth = torch.zeros(sum(heights))
    differences = []
    input_growths = []
    outputs_of_parts = []
    top = 0
    for (piece, change), height in zip(parts, heights, strict=True):
        rows, columns = piece.slices
        differences.append(change.difference.part(*piece.index) if change else Zero(*_size(piece)))
        if change and change.output_gain is not None:
            output_growth[top : top + height] = change.output_gain[rows] - 1
        if change and change.input_gain is not None:
            input_growths.append(change.input_gain[columns] - 1)
            outputs_of_parts.append(torch.zeros(sum(heights)))
            outputs_of_parts[-1][top : top + height] = 1
        top += height
    return SidePath(
        stacked(differences),
        output_growth if output_growth.any() else None,
        torch.stack(input_growths) if input_growths else None,
        torch.stack(outputs_of_parts) if input_growths else None,
    )


def shift(changes: Changes, pieces: Sequence[Piece], device: torch.device) -> Shift | None:
    """The adapter's shift of any other parameter; None if it leaves that alone."""
    parts = _parts(changes, pieces)
    if not any(change for _, change in parts):
        return None
    differences = [
        change.difference_at(piece, _CPU) if change else torch.zeros(_size(piece)) for piece, change in parts
    ]
    growth = torch.cat([_growth(piece, change) for piece, change in parts])
    return Shift(torch.cat(differences).to(device), growth.to(device) if growth.any() else None)


def _parts(changes: Changes, pieces: Sequence[Piece]) -> list[tuple[Piece, Change | None]]:
    """The pieces that are not empty, each with its tensor's change."""
    return [(piece, changes.of(piece)) for piece in pieces if all(piece.index)]


def _as_matrix(piece: Piece, change: Change | None) -> tuple[Piece, Change | None]:
    """The same with all dimensions but the first joined, for a convolution over patches. That is never cut."""
    if len(piece.shape) == 2:
        return piece, change
    inputs = prod(piece.shape[1:])
    if change and change.input_gain is not None:
        change = replace(change, input_gain=change.input_gain.repeat_interleave(prod(piece.shape[2:])))
    return replace(piece, shape=(piece.shape[0], inputs), index=(piece.index[0], range(inputs))), change


def _size(piece: Piece) -> list[int]:
    return [len(kept) for kept in piece.index]


def _growth(piece: Piece, change: Change | None) -> Tensor:
    gain = change.gain_at(piece) if change else None
    return (torch.zeros(()) if gain is None else gain - 1).expand(_size(piece))
