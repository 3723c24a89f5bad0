"""CFG and data parallelism: which ranks run which rows of a batch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from impasto.parallel.group import SequenceGroup, balance
from impasto.parallel.mesh import Mesh
from impasto.tensors import join

Row = TypeVar("Row")

# Whole rows need no communication inside the forward, which is worth about this much imbalance.
_TOLERATED_IMBALANCE = 1.15


def place_rows(lengths: Sequence[int], parts: int) -> list[list[int]] | None:
    """The rows for each part; None if they do not share out evenly enough."""
    placed = balance(lengths, parts)
    heaviest = max(sum(lengths[row] for row in rows) for rows in placed)
    is_even = heaviest * parts <= _TOLERATED_IMBALANCE * sum(lengths)
    return placed if all(placed) and is_even else None


def run_rows(
    forward: Callable[[list[Row], SequenceGroup], list[Tensor]], rows: list[Row], lengths: list[int], mesh: Mesh
) -> list[Tensor]:
    """Every row's result, of `lengths[row]` tokens, on every rank. Each rank calls `forward` exactly once.

    Where the rows do not divide, as with one unguided request, the cfg ranks share the tokens instead.
    """
    placed = place_rows(lengths, mesh.cfg.size) if mesh.cfg.size > 1 else None
    if placed is None:
        return forward(rows, mesh.wide_sequence)
    own = join(forward([rows[row] for row in placed[mesh.cfg.index]], mesh.sequence))
    sizes = [[lengths[row] for row in part] for part in placed]
    gathered = mesh.cfg.gather(own, [sum(part_sizes) for part_sizes in sizes])
    results: dict[int, Tensor] = {}
    for part, part_sizes, packed in zip(placed, sizes, gathered, strict=True):
        results.update(zip(part, packed.split(part_sizes), strict=True))
    return [results[row] for row in range(len(rows))]
