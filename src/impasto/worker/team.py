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
from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined]

from impasto import torch_private
from impasto.executors.folder import shared_folder_of
from impasto.messages import Team
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh

_ALIGNMENT = 256  # bytes; kernels are fastest on what the allocator would give


class _Packer(pickle.Pickler):
    """A pickler that leaves out the device's tensors, which travel as one buffer."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self._device = device
        self.size = 0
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
class Membership:
    """A team, as one of its members sees it."""

    mesh: Mesh
    leader: int
    device: torch.device

    def send(self, work: Any) -> None:
        """Gives the leader's work to its helpers."""
        skeleton = io.BytesIO()
        packer = _Packer(skeleton, self.device)
        packer.dump(work)
        self._broadcast_header((skeleton.getvalue(), packer.size))
        buffer = torch.empty(packer.size, dtype=torch.uint8, device=self.device)
        for offset, tensor in packer.tensors.values():
            _slot(buffer, offset, tensor.dtype, tensor.shape).copy_(tensor)
        self._broadcast_buffer(buffer)

    def receive(self) -> Any:
        skeleton, size = self._broadcast_header(None)
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._broadcast_buffer(buffer)
        return _Unpacker(skeleton, buffer).load()

    def _broadcast_header(self, header: Any) -> Any:
        """The leader's header. It goes between the hosts, so that nobody waits for a device."""
        box = [header]
        dist.broadcast_object_list(box, group=self.mesh.world.handle, device=torch.device("cpu"), group_src=self.leader)
        return box[0]

    def _broadcast_buffer(self, buffer: Tensor) -> None:
        if len(buffer):
            dist.broadcast(buffer, group=self.mesh.world.handle, group_src=self.leader)


class Teams:
    """Makes communicators as they are first needed. A worker is known by its rendezvous, which a restart changes."""

    def __init__(self, rendezvous: str, device: torch.device) -> None:
        self._rendezvous = rendezvous
        self._device = device
        self._groups: dict[tuple[int, int], tuple[tuple[str, ...], Group]] = {}
        if not dist.is_initialized():  # the collectives want a default group, though they never use it
            dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)

    def join(self, team: Team) -> Membership:
        """This worker's part in a team. Every member calls this for the same command.

        Each half of the team takes its own branches, and shares their tokens.
        """
        members = team.members
        half = len(members) // 2
        position = members.index(self._rendezvous)
        whole = self._group(members, stride=1)
        own_half = self._group(members[:half] if position < half else members[half:], stride=1)
        across = self._group(members[position % half :: half], stride=half)
        mesh = Mesh(
            world=whole,
            cfg=across,
            sequence=SequenceGroup(whole=own_half, ulysses=own_half),
            wide_sequence=SequenceGroup(whole=whole, ulysses=whole),
        )
        return Membership(mesh, team.leader, self._device)

    def _group(self, members: tuple[str, ...], stride: int) -> Group:
        if len(members) == 1:
            return Group()
        known, group = self._groups.get((len(members), stride), ((), Group()))
        if known != members:  # one of them has been restarted
            if group.handle is not None:
                with suppress(RuntimeError):
                    group.handle.abort()
                    dist.destroy_process_group(group.handle)
            group = self._new_group(members)
            self._groups[len(members), stride] = members, group
        return group

    def _new_group(self, members: tuple[str, ...]) -> Group:
        """A communicator of these workers, who meet at a file that outlives each of them.

        NCCL's monitor polls the store for as long as the communicator lives, and waits minutes for a missing file.
        """
        name = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
        store = FileStore(str(shared_folder_of(self._rendezvous) / f"team-{name}"), -1)
        index = members.index(self._rendezvous)
        kind = self._device.type
        backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(self._device)}"
        handle = torch_private.standalone_process_group(name, backend, store, index, len(members), COLLECTIVE_TIMEOUT)
        return Group(len(members), index, handle)
