"""Connects a replica's ranks as they start.

NCCL allocates buffers for a pair of ranks when they first talk, outside torch's cache. That must come before the free
memory is measured, and the warm-up's few requests do not reach every group or every pair.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from impasto.parallel.group import Group
from impasto.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh


def join_ranks(device: torch.device, store: Store, rank: int, size: int) -> None:
    """Starts the default process group. Bound to a device, it and the groups made from it open at once."""
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=store,
        rank=rank,
        world_size=size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=None if device.type == "cpu" else device,
    )


def open_connections(mesh: Mesh, device: torch.device) -> None:
    """Uses each of the mesh's groups once, in each way that serving does. Every rank must call this."""
    narrow = mesh.sequence
    wide = mesh.wide_sequence
    all_to_all = [narrow.ulysses, wide.ulysses, mesh.experts]
    neighbourly = [narrow.ring, wide.ring, mesh.vae]
    others = [mesh.world, mesh.tensor, mesh.cfg, mesh.text, narrow.whole, wide.whole]
    for handle in _handles([*all_to_all, *neighbourly, *others]):
        dist.all_reduce(torch.zeros(1, device=device), group=handle)
    if mesh.hsdp is not None:
        dist.all_reduce(torch.zeros(1, device=device), group=mesh.hsdp.get_group())
    for handle in _handles(all_to_all):
        outgoing = torch.zeros(handle.size(), device=device)
        dist.all_to_all_single(torch.empty_like(outgoing), outgoing, group=handle)
    for handle in _handles(neighbourly):
        _greet_neighbours(handle, device)


def _handles(groups: Iterable[Group | None]) -> list[dist.ProcessGroup]:
    """The groups' communicators, each once, in an order that is the same on every rank."""
    return list(dict.fromkeys(group.handle for group in groups if group is not None and group.handle is not None))


def _greet_neighbours(handle: dist.ProcessGroup, device: torch.device) -> None:
    neighbours = sorted({(handle.rank() + step) % handle.size() for step in (-1, 1)})
    operations = [
        dist.P2POp(operation, torch.zeros(1, device=device), group=handle, group_peer=peer)
        for operation in (dist.irecv, dist.isend)
        for peer in neighbours
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
