"""Which rank of a replica runs where on a cluster. Plain data, which needs no Ray."""

from dataclasses import dataclass

from impasto.config.parallel import DiffusionParallelConfig
from impasto.messages import Launch


@dataclass(frozen=True, kw_only=True)
class ClusterLaunch(Launch):
    """For ranks that share no folder, and whose devices Ray chose."""

    store: tuple[str, int]  # rank 0 listens here
    gpus: tuple[str, ...]  # the replica's on this node; NCCL reaches a peer directly only if it is visible
    device: int | None  # this rank's place in `gpus`


@dataclass(frozen=True)
class Seat:
    """What Ray gave to one actor."""

    node: str
    host: str
    gpu: str | None


def ranks_per_bundle(layout: DiffusionParallelConfig) -> int:
    """The mesh's two innermost axes, so a run of this many ranks holds whole TP and Ulysses groups."""
    return layout.tensor_parallel_size * layout.ulysses_degree


def rank_order(seats: list[Seat]) -> list[int]:
    """Each rank's place in `seats`, which lists bundle after bundle.

    Ray spreads bundles in no order. With a node's bundles side by side, the outermost axis is the one that crosses.
    """
    return sorted(range(len(seats)), key=lambda place: seats[place].node)


def visible_gpus(seats: list[Seat], seat: Seat) -> tuple[tuple[str, ...], int | None]:
    """The GPUs that the rank in `seat` sees, and which of them is its own."""
    gpus = tuple(other.gpu for other in seats if other.node == seat.node and other.gpu is not None)
    return gpus, None if seat.gpu is None else gpus.index(seat.gpu)
