"""Takes weights off the device and brings them back.

A weight stays the same tensor while its storage shrinks to nothing, so no layer and no compiled code sees a change.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from impasto.accel.host_memory import host_copy, places_in
from impasto.torch_private import inner_tensors


def plain_tensors(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that hold the weights' data. A quantized or sharded weight is only a wrapper."""
    for weight in weights:
        inner = inner_tensors(weight)
        if inner is None:
            yield weight
        else:
            yield from plain_tensors(inner)


def held_bytes(weights: Iterable[Tensor]) -> int:
    """The size of the weights that are on their device now."""
    held = (each for each in plain_tensors(weights) if each.is_mkldnn or each.untyped_storage().nbytes())
    return sum(each.numel() * each.itemsize for each in held)


class Parked:
    """Weights with a copy in the host's memory. They start off the device; those that were off already are left out."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device, shared_folder: Path | None = None) -> None:
        """Workers that give the same `shared_folder` keep one copy between them of weights that are identical."""
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in plain_tensors(weights)}
        empty = torch.empty(0, dtype=torch.uint8, device=device)
        self._bytes = [empty.clone().set_(storage) for storage in storages.values() if storage.nbytes()]
        self._host = host_copy(self._bytes, shared_folder)
        self._copies = places_in(self._host, self._bytes)
        self._arrival: torch.Event | None = None
        self._is_on_device = True
        self.release()

    def pin(self) -> None:
        """Pins the host's copy, so that the GPU can fetch it while it computes.

        `pin_memory` would round the size up to a power of two.
        """
        if self._bytes and self._bytes[0].is_cuda:
            runtime = torch.cuda.cudart()
            address = self._host.data_ptr()
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(self._host), 0))
            weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False

    def fetch(self, stream: torch.Stream | None = None) -> None:
        """Starts the copy, on the stream if one is given."""
        if self._is_on_device:
            return
        for each in self._bytes:
            each.untyped_storage().resize_(len(each))
        if stream is not None:
            stream.wait_stream(torch.accelerator.current_stream())  # whose kernels may still use that memory
        with stream or nullcontext():
            for each, copy in zip(self._bytes, self._copies, strict=True):
                each.copy_(copy, non_blocking=True)
        self._arrival = None if stream is None else stream.record_event()
        self._is_on_device = True

    def wait(self) -> None:
        """Makes the device wait for the copy; the host goes on."""
        if self._arrival is not None:
            torch.accelerator.current_stream().wait_event(self._arrival)
            self._arrival = None

    def release(self) -> None:
        """Frees the weights' memory on the device."""
        self.wait()
        for each in self._bytes:
            each.untyped_storage().resize_(0)
        self._is_on_device = False
