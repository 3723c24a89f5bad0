"""A set of ranks, and collectives over it that take parts of any size, even empty ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")


def even_split(count: int, parts: int, first: int = 0) -> list[int]:
    """Sizes that add up to `count` and differ by at most one. The larger ones start at part `first`."""
    size, remainder = divmod(count, parts)
    return [size + 1 if (part - first) % parts < remainder else size for part in range(parts)]


def balance(costs: Sequence[int], parts: int) -> list[list[int]]:
    """The indices of the costs that each part takes. The largest go first, each to the least loaded part."""
    placed: list[list[int]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        placed[lightest].append(index)
        loads[lightest] += costs[index]
    return placed


@dataclass(frozen=True)
class Group:
    """Ranks that communicate, and this rank's index among them. The default is this rank alone."""

    size: int = 1
    index: int = 0
    handle: dist.ProcessGroup | None = None

    def sizes(self, count: int, unit: int = 1) -> list[int]:
        """How many of `count` things each rank gets, in whole units."""
        return [units * unit for units in even_split(count // unit, self.size)]

    def share(self, count: int, unit: int = 1) -> range:
        """Which of `count` things this rank gets, in whole units."""
        sizes = self.sizes(count, unit)
        start = sum(sizes[: self.index])
        return range(start, start + sizes[self.index])

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor, computed in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def from_first(self, value: T) -> T:
        """The first rank's value: a contiguous tensor, filled in place, or a small object."""
        if self.size == 1:
            return value
        if isinstance(value, Tensor):
            dist.broadcast(value, group=self.handle, group_src=0)
            return value
        box = [value]
        dist.broadcast_object_list(box, group=self.handle, group_src=0)
        return box[0]

    def gather(self, tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
        """Every rank's tensor. They differ only along `dim`, where they have these sizes."""
        if self.size == 1:
            return [tensor]
        dim %= tensor.ndim
        missing = max(sizes) - tensor.shape[dim]
        padded = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor
        gathered = [padded.new_empty(padded.shape) for _ in sizes]
        dist.all_gather(gathered, padded.contiguous(), group=self.handle)
        return [part.narrow(dim, 0, size) for part, size in zip(gathered, sizes, strict=True)]

    def start_all_to_all(
        self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]
    ) -> Callable[[], object]:
        """Starts `all_to_all` into a contiguous tensor, and returns the function that waits for it."""
        work = dist.all_to_all_single(incoming, outgoing, received, sent, group=self.handle, async_op=True)
        assert work is not None
        return work.wait

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """The rows that all ranks send here. `rows` are sorted by destination; the lists count rows for each rank."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, group=self.handle)
        return result

    def transfer(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> Callable[[], None]:
        """Starts point-to-point transfers of contiguous tensors, and returns the function that waits for them."""
        operations = [
            dist.P2POp(operation, tensor, group=self.handle, group_peer=peer % self.size)
            for operation, pairs in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in pairs
            if tensor.numel()
        ]
        pending = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for work in pending:
                work.wait()

        return wait


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share the tokens of one forward: `whole.index` is `ring.index * ulysses.size + ulysses.index`."""

    whole: Group = Group()
    ring: Group = Group()
    ulysses: Group = Group()
