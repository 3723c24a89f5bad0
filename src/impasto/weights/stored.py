"""A model's weight as a checkpoint holds it: something with a shape, of which any slice can be read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from impasto.weights.files import RawTensor
from impasto.weights.packed import Cast, Packed

Index = tuple[range, ...]  # one for each dimension


def slices_of(index: Index) -> tuple[slice, ...]:
    return tuple(slice(kept.start, kept.stop, kept.step) for kept in index)


def whole(shape: tuple[int, ...]) -> Index:
    return tuple(map(range, shape))


@dataclass(frozen=True)
class Stored(ABC):
    """One weight of a checkpoint."""

    raw: RawTensor  # the file's tensor that bears the weight's name
    shape: tuple[int, ...]  # of the weight

    @property
    def format(self) -> str | None:
        """The name of its quantization, if it has one."""
        return None

    @property
    def can_pack(self) -> bool:
        """Whether it can be used in the form that the file holds."""
        return False

    @abstractmethod
    def read(self, index: Index) -> Tensor:
        """The values, in any floating type. They may be mapped, and not read yet."""

    def pack(self, rows: range, columns: range) -> list[Packed]:
        """Part of a matrix that `can_pack`, as runs of rows."""
        raise TypeError(f"{self.format} weights have no packed form")

    def with_shape(self, shape: tuple[int, ...]) -> "Stored | None":
        """The same weight in the shape that the model calls for; None if it is another."""
        if shape == self.shape:
            return self
        # A linear layer may be stored as a 1 x 1 convolution, and GGUF drops leading ones.
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            return Reshaped(self.raw, shape, self)
        if self.shape == (prod(shape),):  # a table, with its rows end to end
            return Reshaped(self.raw, shape, self)
        return None


@dataclass(frozen=True)
class Plain(Stored):
    """Floating-point values, with no scale."""

    @property
    def format(self) -> str | None:
        return "fp8" if self.raw.entry.dtype.startswith("F8") else None

    @property
    def can_pack(self) -> bool:
        return len(self.shape) == 2

    def read(self, index: Index) -> Tensor:
        return self.raw.mapped()[slices_of(index)]

    def pack(self, rows: range, columns: range) -> list[Packed]:
        return [Cast(self.read((rows, columns)))]


@dataclass(frozen=True)
class Identity(Stored):
    """The identity matrix, which a file may leave out."""

    def read(self, index: Index) -> Tensor:
        return torch.eye(self.shape[0], self.shape[1])[slices_of(index)]


@dataclass(frozen=True)
class View(Stored):
    """Another weight, rearranged."""

    source: Stored

    @property
    def format(self) -> str | None:
        return self.source.format


@dataclass(frozen=True)
class Reshaped(View):
    """Another weight, in another shape."""

    def read(self, index: Index) -> Tensor:
        return self.source.read(whole(self.source.shape)).reshape(self.shape)[slices_of(index)]


@dataclass(frozen=True)
class Rows(View):
    """Runs of another weight's rows, end to end: a part of a fused layer, or one that is stored in another order."""

    runs: tuple[range, ...]

    @classmethod
    def of(cls, source: Stored, runs: tuple[range, ...]) -> "Rows":
        return cls(source.raw, (sum(map(len, runs)), *source.shape[1:]), source, runs)

    @property
    def can_pack(self) -> bool:
        return self.source.can_pack

    def read(self, index: Index) -> Tensor:
        parts = [self.source.read((run, *index[1:])) for run in self._runs_of(index[0])]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def pack(self, rows: range, columns: range) -> list[Packed]:
        return [part for run in self._runs_of(rows) for part in self.source.pack(run, columns)]

    def _runs_of(self, rows: range) -> list[range]:
        kept = []
        offset = 0
        for run in self.runs:
            kept.append(run[max(rows.start - offset, 0) : max(rows.stop - offset, 0)])
            offset += len(run)
        return [run for run in kept if run]


@dataclass(frozen=True)
class Shifted(View):
    """Another weight plus a constant."""

    amount: float

    def read(self, index: Index) -> Tensor:
        return self.source.read(index).float() + self.amount


@dataclass(frozen=True)
class ColumnScaled(View):
    """A matrix whose inputs are to be scaled first, which is the same as scaling its columns."""

    scales: RawTensor

    def read(self, index: Index) -> Tensor:
        return self.source.read(index).float() * self.scales.mapped().flatten().float()[slices_of(index)[1]]
