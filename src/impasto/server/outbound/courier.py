"""Takes what an outbox owes to one destination. Each destination has its own courier, so none waits for another."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from impasto.errors import StorageError
from impasto.server.stored_jobs.outbox import Delivery, Outbox
from impasto.server.stored_jobs.store_thread import StoreThread

logger = logging.getLogger(__name__)

Deliver = Callable[[Delivery], Awaitable[float | None]]  # tries once, and returns when to try again, if at all

_AT_ONCE = 8
_POLL_SECONDS = 1.0
_PAUSE_AFTER_FAULT = 60


class Courier:
    """Its methods run on the server's event loop."""

    def __init__(self, destination: str, deliver: Deliver, outbox: Outbox, thread: StoreThread) -> None:
        self.destination = destination
        self.backlog = 0
        self.busy_since: float | None = None  # from a wake until nothing is due, by the monotonic clock
        self._deliver = deliver
        self._outbox = outbox
        self._thread = thread
        self._woken = asyncio.Event()
        self._trying: set[int] = set()

    def wake(self) -> None:
        """Says that something new may be due."""
        self.busy_since = time.monotonic()
        self._woken.set()

    async def run(self, on_first_try: Callable[[], None] = lambda: None) -> None:
        """Delivers until it is cancelled. A try that is cut short is not recorded, so the next server repeats it."""
        async with asyncio.TaskGroup() as tries:
            while True:
                self._woken.clear()
                for delivery in await self._due():
                    self._trying.add(delivery.position)
                    tries.create_task(self._try(delivery, on_first_try))
                if not self._trying and not self._woken.is_set():
                    self.busy_since = None
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._woken.wait()

    async def _due(self) -> list[Delivery]:
        under_way = set(self._trying)  # from before the read, in which one that ends meanwhile may still be due
        try:
            due, self.backlog = await self._thread.call(self._outbox.due, self.destination, time.time(), _AT_ONCE)
        except StorageError:  # which the keeper reports
            return []
        return [each for each in due if each.position not in under_way][: _AT_ONCE - len(under_way)]

    async def _try(self, delivery: Delivery, on_first_try: Callable[[], None]) -> None:
        try:
            next_try = await self._deliver(delivery)
        except Exception:  # which must not end the upkeep of the jobs
            logger.exception("A delivery for %s met an internal error", delivery.job_id)
            next_try = time.time() + _PAUSE_AFTER_FAULT
        while True:  # held until it is on record, or a full disk would have it sent again and again
            try:
                await self._thread.call(self._outbox.settle, delivery, next_try)
                break
            except StorageError:
                self.busy_since = None
                await asyncio.sleep(_POLL_SECONDS)
        self._trying.remove(delivery.position)
        self._woken.set()
        if delivery.tries == 0:
            on_first_try()
