"""Runs parsing, decoding and encoding in threads, a few at a time and within `--max-working-bytes`.

Whatever holds a share of the workspace only computes. It waits for no client and no other budget, so its share always
comes back, and waiting for one cannot deadlock.
"""

import asyncio
import contextvars
import ctypes
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from impasto.server.guards.budget import Budget

T = TypeVar("T")

_LARGE = 2**26  # bytes; work beyond this takes long enough to hold others up
_HUGE = 2**30  # far beyond what a photo takes; such work never has all the threads for large work
_THREADS = max(2, min(os.cpu_count() or 1, 8))  # for large work, and as many again for the rest
_TRIM_EVERY = 2**27  # bytes that have been given back


class Workspace:
    """Used on the server's event loop only."""

    def __init__(self, capacity: int) -> None:
        self.budget = Budget(capacity, "--max-working-bytes")
        self._threads = ThreadPoolExecutor(2 * _THREADS, "impasto-media")
        self._large = asyncio.Semaphore(_THREADS)
        self._huge = asyncio.Semaphore(_THREADS - 1)
        self._threads_of: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_THREADS))
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, and needs it
        self._freed = 0
        self._running: set[asyncio.Task[object]] = set()

    @asynccontextmanager
    async def room(self, size: int) -> AsyncIterator[None]:
        """Holds `size` bytes, once they are free."""
        async with AsyncExitStack() as stack:
            if size > _HUGE:
                await stack.enter_async_context(self._huge)
            if size > _LARGE:
                await stack.enter_async_context(self._large)
            stack.callback(self.budget.release, await self.budget.wait_for(size))
            stack.callback(self.note_freed, size)
            yield

    async def start(self, size: int, work: Callable[[], T], customer: str | None = None) -> asyncio.Future[T]:
        """Waits for room, and starts the work. No thread can be stopped, so the room stays taken until it ends.

        A named customer gets at most half of the threads, so that a flood into a slow filter holds up no other.
        """
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as taking:
            if customer is not None:
                await taking.enter_async_context(self._threads_of[customer])
            await taking.enter_async_context(self.room(size))
            stack = taking.pop_all()

        async def run() -> T:
            async with stack:
                return await loop.run_in_executor(self._threads, contextvars.copy_context().run, work)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def note_freed(self, size: int) -> None:
        """Now and then returns freed memory to the system. glibc would keep each thread's largest use for ever."""
        self._freed += size
        if self._trim and self._freed >= _TRIM_EVERY:
            self._freed = 0
            self._threads.submit(self._trim, 0)
