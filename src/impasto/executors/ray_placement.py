"""Which rank of a replica runs where on a cluster. Plain data, which needs no Ray."""

from dataclasses import dataclass

from impasto.config.parallel import DiffusionParallelConfig
from impasto.messages import Launch


@dataclass(frozen=True, kw_only=True)
class ClusterLaunch(Launch):
    """For ranks that may be on different machines, and whose devices Ray chose."""

    store: tuple[str, int]  # rank 0 listens here
    gpus: tuple[str, ...]  # the replica's on this node; NCCL reaches a peer directly only if it is visible
    device: int | None  # this rank's place in `gpus`


@dataclass(frozen=True)
class Slot:
    """What Ray gave to one actor."""

    node: str
    host: str  # the address at which the other nodes reach it
    gpu: str | None


def ranks_per_bundle(layout: DiffusionParallelConfig) -> int:
    """The mesh's two innermost axes, so a run of this many ranks holds whole TP and Ulysses groups."""
    return layout.tensor_parallel_size * layout.ulysses_degree


def rank_order(slots: list[Slot]) -> list[int]:
    """Each rank's place in `slots`, which lists bundle after bundle.

    Ray spreads bundles in no order. With a node's bundles side by side, the outermost axis is the one that crosses.
    """
    return sorted(range(len(slots)), key=lambda place: slots[place].node)


def visible_gpus(slots: list[Slot], slot: Slot) -> tuple[tuple[str, ...], int | None]:
    """The GPUs that the rank in `slot` sees, and which of them is its own."""
    gpus = tuple(other.gpu for other in slots if other.node == slot.node and other.gpu is not None)
    return gpus, None if slot.gpu is None else gpus.index(slot.gpu)
