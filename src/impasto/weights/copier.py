"""Copies mapped weights to their place in several threads, so that the disk has several reads to serve at once."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

CHUNK_BYTES = 16 * 2**20
_LEAST_BYTES = 2**20  # a smaller copy does not repay a thread


class Copier:
    """Every copy is complete when its `with` block ends, which raises the first error among them.

    On a GPU each thread at work holds one pinned chunk, from which the card reads at the bus's full speed.
    """

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._pool: ThreadPoolExecutor | None = None
        self._under_way: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self._wait(until_left=0)
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)

    def copy(self, target: Tensor, values: Tensor) -> None:
        """Begins `target.copy_(values)`, for tensors of one shape."""
        if self._threads == 1 or target.nbytes < _LEAST_BYTES or target.untyped_storage().device.type == "meta":
            target.copy_(values)
            return
        rows = max(1, CHUNK_BYTES // target[0].nbytes)
        for pair in zip(target.split(rows), values.split(rows), strict=True):
            self._wait(until_left=2 * self._threads)  # since each keeps its values in memory
            self._under_way.append(self._started_pool().submit(_copy_chunk, *pair))

    def _wait(self, until_left: int) -> None:
        while len(self._under_way) > until_left:
            self._under_way.popleft().result()

    def _started_pool(self) -> ThreadPoolExecutor:
        if self._pool is None:
            stream = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device)
            self._pool = ThreadPoolExecutor(self._threads, "impasto-weights", _join_stream, (stream,))
        return self._pool


def _join_stream(stream: torch.Stream | None) -> None:
    """Gives a thread the caller's device and stream. Its own would be the first card's."""
    if stream is not None:
        torch.accelerator.set_device_index(stream.device_index)
        torch.accelerator.set_stream(stream)


def _copy_chunk(target: Tensor, values: Tensor) -> None:
    if target.device.type == "cpu":
        target.copy_(values)
    else:  # torch keeps pinned memory by its size, so buffers of one size are used again
        copy_through(torch.empty(max(CHUNK_BYTES, target.nbytes), dtype=torch.uint8, pin_memory=True), target, values)


def copy_through(buffer: Tensor, target: Tensor, values: Tensor) -> None:
    """Copies by way of a buffer of bytes, which is free again on return."""
    staged = buffer[: target.nbytes].view(target.dtype).view(target.shape)
    target.copy_(staged.copy_(values))
