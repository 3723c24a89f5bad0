"""The forms in which adapters store a matrix that is added to a weight.

Each can be cut to a rank's share, multiplied out for merging, or called like a linear layer without a bias.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _cut(matrix: Tensor, rows: range | None = None, columns: range | None = None) -> Tensor:
    """A copy of part of a matrix. Offload frees whole storages, and a file's tensors change with the file."""
    if rows is not None:
        matrix = matrix[rows.start : rows.stop]
    if columns is not None:
        matrix = matrix[:, columns.start : columns.stop]
    return matrix.clone(memory_format=torch.contiguous_format)


class Difference(nn.Module, ABC):
    """A matrix of `outputs` rows and `inputs` columns."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.inputs = inputs

    @abstractmethod
    def part(self, rows: range, columns: range) -> "Difference":
        """These rows and columns, of which there must be some, in tensors of its own."""

    @abstractmethod
    def matrix(self) -> Tensor:
        """The matrix, multiplied out."""

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.matrix())

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """For a LoRA, its `down`, and the blocks of its `up` as (blocks, rank, outputs) of each."""
        return None


class Full(Difference):
    """A difference of which every value is stored."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(*values.shape)
        self.values = _frozen(values)

    def part(self, rows: range, columns: range) -> Difference:
        return Full(_cut(self.values, rows, columns).float())

    def matrix(self) -> Tensor:
        return self.values


class LowRank(Difference):
    """LoRA: `up @ down`. Outside its diagonal of equal `blocks`, `up` is zero."""

    def __init__(self, up: Tensor, down: Tensor, blocks: int = 1) -> None:
        super().__init__(len(up), down.shape[1])
        self.blocks = blocks
        self.up = _frozen(up)
        self.down = _frozen(down)

    def part(self, rows: range, columns: range) -> Difference:
        return LowRank(_cut(self.up, rows=rows), _cut(self.down, columns=columns))

    def matrix(self) -> Tensor:
        return self.up @ self.down

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.linear(features, self.down), self.up)

    def factors(self) -> tuple[Tensor, Tensor] | None:
        grid = self.up.view(self.blocks, self.outputs // self.blocks, self.blocks, len(self.down) // self.blocks)
        return self.down, grid.diagonal(dim1=0, dim2=2).permute(2, 1, 0)


class Hadamard(Difference):
    """LoHa: the elementwise product of two low-rank matrices. It is multiplied out for each call."""

    def __init__(self, first: Difference, second: Difference) -> None:
        super().__init__(first.outputs, first.inputs)
        self.first = first
        self.second = second

    def part(self, rows: range, columns: range) -> Difference:
        return Hadamard(self.first.part(rows, columns), self.second.part(rows, columns))

    def matrix(self) -> Tensor:
        return self.first.matrix() * self.second.matrix()


class Kronecker(Difference):
    """LoKr: a grid of copies of `block`, each times its entry of `grid`; or a window on that, for a share."""

    def __init__(self, grid: Tensor, block: Difference, window: tuple[range, range] | None = None) -> None:
        height = len(grid) * block.outputs
        width = grid.shape[1] * block.inputs
        rows, columns = window or (range(height), range(width))
        super().__init__(len(rows), len(columns))
        self.grid = _frozen(grid)
        self.block = block
        self.top = rows.start
        self.left = columns.start
        self.right_margin = width - columns.stop

    def part(self, rows: range, columns: range) -> Difference:
        grid_rows, rows = self._blocks_around(self.top + rows.start, len(rows), self.block.outputs)
        grid_columns, columns = self._blocks_around(self.left + columns.start, len(columns), self.block.inputs)
        block = self.block.part(range(self.block.outputs), range(self.block.inputs))
        return Kronecker(_cut(self.grid, grid_rows, grid_columns), block, (rows, columns))

    def matrix(self) -> Tensor:
        whole = torch.kron(self.grid, self.block.matrix())
        return whole.narrow(0, self.top, self.outputs).narrow(1, self.left, self.inputs)

    def forward(self, features: Tensor) -> Tensor:
        groups = F.pad(features, (self.left, self.right_margin)).unflatten(-1, (self.grid.shape[1], self.block.inputs))
        mixed = F.linear(self.block(groups).mT, self.grid).mT  # (..., grid rows, block outputs)
        return mixed.flatten(-2).narrow(-1, self.top, self.outputs)

    @staticmethod
    def _blocks_around(start: int, length: int, block_size: int) -> tuple[range, range]:
        """The blocks that cover a run of rows or columns, and where the run lies in them."""
        first, offset = divmod(start, block_size)
        last = (start + length - 1) // block_size
        return range(first, last + 1), range(offset, offset + length)


class Zero(Difference):
    """The rows of a fused layer that an adapter leaves alone."""

    def part(self, rows: range, columns: range) -> Difference:
        return Zero(len(rows), len(columns))

    def matrix(self) -> Tensor:
        return torch.zeros(self.outputs, self.inputs)

    def forward(self, features: Tensor) -> Tensor:
        return features.new_zeros(*features.shape[:-1], self.outputs)


class _Stack(Difference):
    """Differences of any forms, one above the other."""

    def __init__(self, members: Sequence[Difference]) -> None:
        super().__init__(sum(member.outputs for member in members), members[0].inputs)
        self.members = tuple(members)
        self.registered = nn.ModuleList(members)

    def part(self, rows: range, columns: range) -> Difference:
        parts = []
        top = 0
        for member in self.members:
            if own := range(max(rows.start - top, 0), min(rows.stop - top, member.outputs)):
                parts.append(member.part(own, columns))
            top += member.outputs
        return stacked(parts)

    def matrix(self) -> Tensor:
        return torch.cat([member.matrix() for member in self.members])

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([member(features) for member in self.members], dim=-1)


def stacked(members: Sequence[Difference]) -> Difference:
    """The members one above the other. Low-rank ones become a single pair, whose `up` is block-diagonal."""
    if len(members) == 1:
        return members[0]
    if not all(isinstance(member, LowRank | Zero) for member in members):
        return _Stack(members)
    ups = [member.up if isinstance(member, LowRank) else torch.zeros(member.outputs, 0) for member in members]
    downs = [member.down if isinstance(member, LowRank) else torch.zeros(0, member.inputs) for member in members]
    are_alike = len({up.shape for up in ups}) == 1
    return LowRank(torch.block_diag(*ups), torch.cat(downs), blocks=len(ups) if are_alike else 1)
