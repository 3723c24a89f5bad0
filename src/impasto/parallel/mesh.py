"""The groups that one replica's ranks form."""

from dataclasses import dataclass
from datetime import timedelta
from math import prod

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from impasto.config.parallel import DiffusionParallelConfig
from impasto.parallel.group import Group, SequenceGroup

# Outermost first: the chattiest axes are innermost, so they join neighbouring devices.
_AXES = ("ring", "cfg", "ulysses", "tensor")
# The engine's watchdog judges what is too slow. NCCL's own ten minutes would end a rank that waits for another to load.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Mesh:
    """One rank's group for each kind of parallelism. The default is this rank alone."""

    world: Group = Group()
    tensor: Group = Group()
    cfg: Group = Group()  # runs different rows of a batch: CFG and data parallelism
    sequence: SequenceGroup = SequenceGroup()
    wide_sequence: SequenceGroup = SequenceGroup()  # with the cfg axis as more Ulysses
    text: Group = Group()  # shares the weights that run once per prompt
    experts: Group = Group()  # each rank holds its own
    vae: Group | None = Group()  # None on a rank that takes no part in a shared VAE pass
    hsdp: DeviceMesh | None = None
    hosts: Group = Group()  # all ranks over gloo, by which encoders agree while the denoiser uses the other groups


def build_mesh(layout: DiffusionParallelConfig, device_type: str) -> Mesh:
    """This rank's groups. Every rank of the default process group must call this with the same layout.

    Threads that communicate at once need a mesh each, since a group matches collectives only by their order.
    """
    world_size = layout.world_size
    if world_size == 1:
        return Mesh()
    degrees = [layout.ring_degree, layout.row_parallel_size, layout.ulysses_degree, layout.tensor_parallel_size]
    if prod(degrees) == 1:
        degrees[_AXES.index("cfg")] = world_size  # standalone HSDP: share out the branches, or else the tokens
    ranks = np.arange(world_size)
    made: dict[str, Group | None] = {}  # one communicator serves equal sets of ranks

    def among(members: np.ndarray) -> Group | None:
        """The group of the row of `members` that holds this rank, if one does."""
        if members.shape[1] == 1:
            return Group()
        rows = members.tolist()
        if (key := str(rows)) not in made:
            made[key] = None
            for row in rows:
                handle = dist.new_group(row, timeout=COLLECTIVE_TIMEOUT)
                if isinstance(handle, dist.ProcessGroup):  # this rank is a member
                    made[key] = Group(len(row), row.index(dist.get_rank()), handle)
        return made[key]

    def along(*names: str) -> Group:
        axes = [_AXES.index(name) for name in names]
        moved = np.moveaxis(ranks.reshape(degrees), axes, range(-len(axes), 0))
        return among(moved.reshape(-1, prod(degrees[axis] for axis in axes))) or Group()

    sharded = layout.use_hsdp and layout.hsdp_shard_size > 1
    text_size = layout.hsdp_shard_size if sharded else layout.tensor_parallel_size
    if layout.text_encoder_tp_size > 1:
        text_size = layout.text_encoder_tp_size
    return Mesh(
        world=along(*_AXES),
        tensor=along("tensor"),
        cfg=along("cfg"),
        sequence=SequenceGroup(along("ring", "ulysses"), along("ring"), along("ulysses")),
        wide_sequence=SequenceGroup(along("ring", "cfg", "ulysses"), along("ring"), along("cfg", "ulysses")),
        text=among(ranks.reshape(-1, text_size)) or Group(),
        experts=along(*_AXES) if layout.enable_expert_parallel else Group(),
        vae=among(ranks[None, : layout.vae_patch_parallel_size]),
        hsdp=_shards(layout.hsdp_shard_size, device_type) if sharded else None,
        hosts=_over_gloo(world_size),
    )


def _over_gloo(world_size: int) -> Group:
    handle = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    assert isinstance(handle, dist.ProcessGroup)
    return Group(world_size, dist.get_rank(), handle)


def _shards(size: int, device_type: str) -> DeviceMesh:
    """The ranks that share one copy of the weights under HSDP. The copies never talk at inference.

    Its gathers have a communicator to themselves, to overlap the others.
    """
    own, _ = dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)
    return DeviceMesh.from_group(own, device_type)
