"""Carries each job's data from one stage to the next, which may run on another thread or in another process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch
from torch import Tensor

from impasto.messages import Done, Job
from impasto.models.family import Denoised, Encoded
from impasto.worker.serialization import from_bytes, to_bytes

Data = TypeVar("Data", Encoded, Denoised)


@dataclass(frozen=True)
class _Parcel(Generic[Data]):
    job: Job
    data: Data
    written: torch.Event | None  # on an accelerator, whose kernels may still be making the data


class Mailbox(Generic[Data]):
    """What waits for one stage. It needs no lock, since the engine never has a job on two lanes at once."""

    def __init__(self, device: torch.device, is_read_here: bool, is_first_rank: bool) -> None:
        self.held: dict[str, _Parcel[Data]] = {}
        self._device = device
        self._is_read_here = is_read_here
        self._is_first_rank = is_first_rank

    def put(self, job_id: str, job: Job, data: Data, done: Done) -> None:
        """Keeps the data for a stage of this worker's, or else adds it to the answer for the engine to pass on."""
        if self._is_read_here:
            written = None if self._device.type == "cpu" else torch.accelerator.current_stream().record_event()
            self.held[job_id] = _Parcel(job, data, written)
        elif self._is_first_rank:  # all ranks have the same
            done.handoffs[job_id] = to_bytes((job, data))

    def take(self, job_id: str, handoffs: Mapping[str, bytes]) -> tuple[Job, Data]:
        """A job and its data, from a command's handoffs or from this worker, ready for the caller's stream."""
        if job_id in handoffs:
            return from_bytes(handoffs[job_id], self._device)
        parcel = self.held.pop(job_id)
        if parcel.written is not None:
            stream = torch.accelerator.current_stream()
            stream.wait_event(parcel.written)
            for tensor in _tensors_of(parcel.data):
                if tensor.device.type != "cpu":
                    tensor.record_stream(stream)  # or the writer's stream could reuse its memory too soon
        return parcel.job, parcel.data

    def discard(self, job_id: str) -> None:
        self.held.pop(job_id, None)


def _tensors_of(data: Encoded | Denoised) -> Iterator[Tensor]:
    for field in fields(data):
        value = getattr(data, field.name)
        parts = value if isinstance(value, tuple | list) else [value]
        yield from (part for part in parts if isinstance(part, Tensor))
