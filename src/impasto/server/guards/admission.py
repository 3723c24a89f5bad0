"""Admission control: counts requests and video jobs from their arrival to their end.

The queue's bounds and a drain thus cover what the engine does not hold: uploads in flight, and answers that are being
encoded. Used on the server's event loop only.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from impasto.engine.engine import Engine
from impasto.errors import OverloadedError, UnavailableError

_STOPPING = "the server is shutting down"


@dataclass(eq=False)
class Reservation:
    """One request's or video job's share of the queue, held until its task ends."""

    task: asyncio.Task[Any]
    size: int  # bytes
    submitted: bool = False  # from then on the engine counts the request


class AdmissionControl:
    """Admits work while the queue has room for it, and knows when all that was admitted has ended."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reservations: set[Reservation] = set()
        self.draining = False

    def trouble(self) -> str | None:
        """Why the server is not ready, or None if it is."""
        return _STOPPING if self.draining else self._engine.trouble()

    def check_open(self) -> None:
        """Raises while the model loads or the server drains. A worker's restart is no reason: requests wait for it."""
        if self.draining:
            raise UnavailableError(_STOPPING)
        if not self._engine.started.done():
            raise UnavailableError("the model is loading")

    def admit(self, size: int) -> Reservation:
        """A reservation of `size` bytes for as long as the current task runs. Raises if there is no room."""
        self.check_open()
        self._check_room(size, more=size)
        most = self._engine.config.max_queued_requests
        unsubmitted = [reservation for reservation in self._reservations if not reservation.submitted]
        if self._engine.open_requests + len(unsubmitted) >= most:
            raise OverloadedError(f"the queue is full: {most} requests are open (max_queued_requests)")
        return self.enter(None, size)

    def enter(self, task: asyncio.Task[Any] | None, size: int) -> Reservation:
        """A reservation that is never refused, for work that needs no room or has been accepted already.

        By default the task is the current one.
        """
        task = task or asyncio.current_task()
        assert task is not None
        reservation = Reservation(task, size)
        self._reservations.add(reservation)
        task.add_done_callback(lambda _: self._reservations.remove(reservation))
        return reservation

    def grow(self, reservation: Reservation, size: int) -> None:
        """Enlarges a reservation, for a body that did not state its length. Raises if there is no room."""
        if size > reservation.size:
            self._check_room(size, more=size - reservation.size)
            reservation.size = size

    @property
    def empty(self) -> bool:
        return not self._reservations

    @property
    def count(self) -> int:
        return len(self._reservations)

    def cancel_all(self) -> None:
        """Cancels all admitted work. Requests get 503, and video jobs stay in the store for the next start."""
        for reservation in self._reservations:
            reservation.task.cancel()

    def _check_room(self, size: int, more: int) -> None:
        if size > (most := self._engine.config.max_queued_bytes):  # so trying again would not help
            raise HTTPException(413, f"the body is larger than {most:d} bytes (max_queued_bytes)")
        self._engine.check_room(more + sum(reservation.size for reservation in self._reservations))
