"""Elastic replicas at work together. The leader sends out each forward's rows, and its helpers keep nothing."""

import hashlib
import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, HashStore, distributed_c10d  # type: ignore[attr-defined]

from impasto.messages import Team
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh

_ALIGNMENT = 256  # bytes; kernels are fastest on what the allocator would give


class _Packer(pickle.Pickler):
    """Leaves out the device's tensors, which travel as one buffer."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.size, self._device = 0, device
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> tuple[int, torch.dtype, tuple[int, ...]] | None:
        if not isinstance(value, Tensor) or value.device != self._device:
            return None
        if id(value) not in self.tensors:
            self.tensors[id(value)] = self.size, value
            self.size += value.nbytes + -value.nbytes % _ALIGNMENT
        return self.tensors[id(value)][0], value.dtype, tuple(value.shape)


def _slot(buffer: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return buffer[offset : offset + prod(shape) * dtype.itemsize].view(dtype).view(shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._buffer = buffer

    def persistent_load(self, reference: Any) -> Tensor:
        return _slot(self._buffer, *reference)


@dataclass(frozen=True)
class Crew:
    """A team, as one of its members sees it."""

    mesh: Mesh
    leader: int
    device: torch.device

    def tell(self, order: Any) -> None:
        (packer := _Packer(skeleton := io.BytesIO(), self.device)).dump(order)
        self._broadcast((skeleton.getvalue(), packer.size))
        buffer = torch.empty(packer.size, dtype=torch.uint8, device=self.device)
        for offset, tensor in packer.tensors.values():
            _slot(buffer, offset, tensor.dtype, tensor.shape).copy_(tensor)
        self._share(buffer)

    def hear(self) -> Any:
        skeleton, size = self._broadcast(None)
        self._share(buffer := torch.empty(size, dtype=torch.uint8, device=self.device))
        return _Unpacker(skeleton, buffer).load()

    def _broadcast(self, header: Any) -> Any:
        """Between the hosts, so that nobody waits for a device."""
        box, host = [header], torch.device("cpu")
        dist.broadcast_object_list(box, group=self.mesh.world.handle, device=host, group_src=self.leader)
        return box[0]

    def _share(self, buffer: Tensor) -> None:
        if len(buffer):
            dist.broadcast(buffer, group=self.mesh.world.handle, group_src=self.leader)


class Teams:
    """Makes communicators as they are first needed. A worker's place is its private folder, new in each life."""

    def __init__(self, place: str, device: torch.device) -> None:
        self._place, self._device = place, device
        self._groups: dict[tuple[int, int], tuple[tuple[str, ...], Group]] = {}
        if not dist.is_initialized():  # the collectives want a default group, though they never use it
            dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)

    def join(self, team: Team) -> Crew:
        """Each half takes its own branches, and shares their tokens. Every member calls this for the same command."""
        places, half = team.places, len(team.places) // 2
        position = places.index(self._place)
        whole = self._group(places, 1)
        own_half = self._group(places[position - position % half :][:half], 1)
        across = self._group(places[position % half :: half], half)
        sequence, wide = (SequenceGroup(whole=each, ulysses=each) for each in (own_half, whole))
        return Crew(Mesh(whole, cfg=across, sequence=sequence, wide_sequence=wide), team.leader, self._device)

    def _group(self, places: tuple[str, ...], stride: int) -> Group:
        if len(places) == 1:
            return Group()
        known, group = self._groups.get((len(places), stride), ((), Group()))
        if known != places:  # a member has been restarted
            if group.handle is not None:
                with suppress(RuntimeError):
                    group.handle.abort()
                    dist.destroy_process_group(group.handle)
            group = self._new_group(places)
            self._groups[len(places), stride] = places, group
        return group

    def _new_group(self, places: tuple[str, ...]) -> Group:
        """torch has no public way to group processes that share no world."""
        name = hashlib.sha256(repr(places).encode()).hexdigest()[:16]
        store, size, index = FileStore(f"{places[0]}/{name}", -1), len(places), places.index(self._place)
        kind = self._device.type
        backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(self._device)}"
        create: Any = distributed_c10d._new_process_group_helper
        handle, _ = create(size, index, [], dist.Backend(backend), store, group_name=name, timeout=COLLECTIVE_TIMEOUT)
        distributed_c10d._world.pg_group_ranks[handle] = {rank: rank for rank in range(size)}
        return Group(size, index, handle)
