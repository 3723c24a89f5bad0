"""Takes weights off the device and brings them back.

A weight stays the same tensor while its storage shrinks to nothing, so no layer and no compiled code sees a change.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor


def plain_tensors(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """What holds the data: a quantized or sharded weight is a wrapper."""
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            inner = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
            yield from plain_tensors(each for each in inner if isinstance(each, Tensor))
        else:
            yield weight


def held_bytes(weights: Iterable[Tensor]) -> int:
    held = (each for each in plain_tensors(weights) if each.is_mkldnn or each.untyped_storage().nbytes())
    return sum(each.numel() * each.itemsize for each in held)


def _whole_pages(size: int) -> Tensor:
    """CUDA pins pages, and refuses one that is pinned already."""
    rounded = size + -size % mmap.PAGESIZE
    spare = torch.empty(rounded + mmap.PAGESIZE, dtype=torch.uint8)
    return spare[-spare.data_ptr() % mmap.PAGESIZE :][:rounded]


class Parked:
    """Weights with a copy in the host's memory. They start off the device; those that were off already are left out."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device) -> None:
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in plain_tensors(weights)}
        empty = torch.empty(0, dtype=torch.uint8, device=device)
        self._bytes = [empty.clone().set_(storage) for storage in storages.values() if storage.nbytes()]
        sizes = [len(each) for each in self._bytes]
        self._host = _whole_pages(sum(sizes))
        self._copies = self._host[: sum(sizes)].split(sizes)
        self._arrival: torch.Event | None = None
        self._is_here = True
        for copy, original in zip(self._copies, self._bytes, strict=True):
            copy.copy_(original)
        self.release()

    def pin(self) -> None:
        """Lets the GPU fetch them while it computes. `pin_memory` would round the size up to a power of two."""
        if self._bytes and self._bytes[0].is_cuda:
            runtime, address = torch.cuda.cudart(), self._host.data_ptr()
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(self._host), 0))
            weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False

    def fetch(self, stream: torch.Stream | None = None) -> None:
        """Starts the copy, on the stream if one is given."""
        if self._is_here:
            return
        for each in self._bytes:
            each.untyped_storage().resize_(len(each))
        if stream is not None:
            stream.wait_stream(torch.accelerator.current_stream())  # whose kernels may still use that memory
        with stream or nullcontext():
            for each, copy in zip(self._bytes, self._copies, strict=True):
                each.copy_(copy, non_blocking=True)
        self._arrival, self._is_here = None if stream is None else stream.record_event(), True

    def wait(self) -> None:
        """Makes the device wait for the copy; the host goes on."""
        if self._arrival is not None:
            torch.accelerator.current_stream().wait_event(self._arrival)
            self._arrival = None

    def release(self) -> None:
        self.wait()
        for each in self._bytes:
            each.untyped_storage().resize_(0)
        self._is_here = False
