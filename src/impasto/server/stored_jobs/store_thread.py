"""The one thread that waits for the store, so that the event loop never does, and can tell when it hangs."""

import asyncio
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from impasto.errors import StorageError
from impasto.promise import promise

T = TypeVar("T")

HANG_SECONDS = 5.0


class StoreThread:
    """Makes calls in their order, and cancels none. Unlike an executor's thread, it cannot hold up the exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        threading.Thread(target=self._work, name="impasto-store", daemon=True).start()

    def trouble(self) -> str | None:
        since = self._busy_since
        if since is not None and time.monotonic() - since > HANG_SECONDS:
            return f"the disk or the job database has not answered for over {HANG_SECONDS:g} s"
        return None

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = promise()
        self._calls.put((partial(contextvars.copy_context().run, function, *arguments), future))
        return future

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))

    async def call_unless_hung(self, function: Callable[..., T], *arguments: Any) -> T:
        """As `call`, for a client: it gets a StorageError rather than wait for a store that hangs."""
        self._check()
        answer = asyncio.wrap_future(self.submit(function, *arguments))
        try:
            while not (await asyncio.wait([answer], timeout=0.5))[0]:
                self._check()
            return answer.result()
        finally:
            answer.cancel()

    def close(self) -> None:
        """Ends the thread after the calls that are queued. No later one is made."""
        self._calls.put(None)

    def _check(self) -> None:
        if trouble := self.trouble():
            raise StorageError(trouble)

    def _work(self) -> None:
        while queued := self._calls.get():
            self._make(*queued)
            del queued  # or a job's files would be held until the next call

    def _make(self, call: Callable[[], Any], future: Future[Any]) -> None:
        self._busy_since = time.monotonic()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        finally:
            self._busy_since = None
