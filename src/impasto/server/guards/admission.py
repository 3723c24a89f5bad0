"""Admission control: counts requests and video jobs from their arrival to their end, and the memory that they take.

The queue's bounds and a drain thus cover what the engine does not hold: uploads in flight, and answers that are being
encoded. Used on the server's event loop only.

| Budget | Holds | When it is full |
| `--max-queued-bytes` | Bodies, files and scaled inputs | 429 |
| `--max-output-bytes` | Outputs, from before they are made until they are read | 429; a stored job or a turn waits |
| `--max-working-bytes` | What parsing, decoding and encoding need while they run | They wait |
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from starlette.exceptions import HTTPException

from impasto.config.engine import EngineConfig
from impasto.errors import OverloadedError, UnavailableError
from impasto.server.customers.customer import OPERATOR, Customer
from impasto.server.customers.shares import check_limit, check_share
from impasto.server.guards.budget import Budget, Claim, in_mib
from impasto.server.guards.workspace import Workspace
from impasto.server.options import HttpOptions

T = TypeVar("T")

_STOPPING = "the server is shutting down"


class Backend(Protocol):
    """What requests are admitted to: an engine, or a fleet as if it were one."""

    @property
    def config(self) -> EngineConfig:
        """For the queue's bounds."""

    @property
    def started(self) -> Future[None]: ...

    @property
    def open_requests(self) -> int: ...

    def trouble(self) -> str | None: ...

    def check_room(self, size: int = 0) -> None: ...


@dataclass(eq=False)
class Reservation:
    """One request's or video job's share of the queue, held until its task ends."""

    task: asyncio.Task[Any]
    size: int  # bytes
    customer: str | None = None
    submitted: bool = False  # from then on the engine counts the request
    output: Claim | None = None
    unsent: int = 0  # bytes of its answer that the client has yet to read
    users: int = 1  # of its memory: the task, and each thread that works for it


class AdmissionControl:
    """Admits work while the queue has room for it, and knows when all that was admitted has ended."""

    def __init__(self, engine: Backend, options: HttpOptions | None = None) -> None:
        options = options or HttpOptions()
        self._engine = engine
        self._reservations: dict[asyncio.Task[Any], list[Reservation]] = {}
        self._in_use: set[Reservation] = set()  # also those whose task has ended while a thread works on
        self.outputs = Budget(options.max_output_bytes, "--max-output-bytes")
        self.workspace = Workspace(options.max_working_bytes)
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

    def admit(self, size: int, customer: Customer = OPERATOR) -> Reservation:
        """A reservation of `size` bytes for as long as the current task runs. Raises if there is no room."""
        self.check_open()
        self._check_room(size, more=size, what="the body takes")
        most = self._engine.config.max_queued_requests
        unsubmitted = [reservation for reservation in self._in_use if not reservation.submitted]
        free = most - self._engine.open_requests - len(unsubmitted)
        if free <= 0:
            raise OverloadedError(f"the queue is full: {most} requests are open (max_queued_requests)")
        if customer.name is not None:
            self._check_customer(customer, free)
        return self.enter(None, size, customer.name)

    def enter(self, task: asyncio.Task[Any] | None, size: int, customer: str | None = None) -> Reservation:
        """A reservation that is never refused, for work that needs no room or has been accepted already.

        By default the task is the current one.
        """
        task = task or asyncio.current_task()
        assert task is not None
        reservation = Reservation(task, size, customer)
        self._in_use.add(reservation)
        if task not in self._reservations:
            task.add_done_callback(self._end)
        self._reservations.setdefault(task, []).append(reservation)
        return reservation

    def current(self) -> Reservation | None:
        """The current task's reservation."""
        task = asyncio.current_task()
        return self._reservations[task][-1] if task in self._reservations else None

    def grow(self, reservation: Reservation, size: int, what: str = "the body takes") -> None:
        """Enlarges a reservation to `size` bytes. Raises if there is no room."""
        if size <= reservation.size:
            return
        try:
            self._check_room(size, more=size - reservation.size, what=what)
        except OverloadedError:
            # Its task is about to end. Until then, all that grow beside it would be refused too, and none be served.
            reservation.size = 0
            raise
        reservation.size = size

    def reserve(self, more: int) -> None:
        """Adds to the current task's reservation. Raises if there is no room."""
        if reservation := self.current():
            self.grow(reservation, reservation.size + more, "the body and its inputs take")

    async def compute(self, size: int, work: Callable[[], T], reservation: Reservation | None = None) -> T:
        """The result of work that needs `size` bytes, from a thread, once they are free.

        If the caller is cancelled the thread goes on, and so the reservation, by default the task's, stays counted.
        """
        reservation = reservation or self.current()
        running = await self.workspace.start(size, work, reservation.customer if reservation else None)
        if reservation:
            reservation.users += 1
            running.add_done_callback(lambda _: self._leave(reservation))
        try:
            return await asyncio.shield(running)
        finally:
            del running  # an error's traceback holds this frame, and the circle would keep the request's files

    def note_unsent(self, reservation: Reservation, unsent: int) -> None:
        """Notes how much of an answer waits for its client. Once the work has ended, only that stays counted."""
        reservation.unsent = unsent
        if reservation.users or reservation.output is None:
            return
        if unsent:
            self.outputs.shrink(reservation.output, unsent)
        else:
            self.outputs.release(reservation.output)

    @property
    def empty(self) -> bool:
        return not self._reservations

    @property
    def count(self) -> int:
        return len(self._reservations)

    def open_by_customer(self) -> Counter[str]:
        return Counter(each.customer for held in self._reservations.values() for each in held if each.customer)

    def cancel_all(self) -> None:
        """Cancels all admitted work. Requests get 503, and video jobs stay in the store for the next start."""
        for task in self._reservations:
            task.cancel()

    def _end(self, task: asyncio.Task[Any]) -> None:
        for reservation in self._reservations.pop(task):
            self._leave(reservation)

    def _leave(self, reservation: Reservation) -> None:
        reservation.users -= 1
        if reservation.users:
            return
        self._in_use.discard(reservation)
        self.workspace.note_freed(reservation.size + (reservation.output.size if reservation.output else 0))
        self.note_unsent(reservation, reservation.unsent)

    def _check_customer(self, customer: Customer, free_places: int) -> None:
        assert customer.name is not None
        config = self._engine.config
        count = self.open_by_customer()[customer.name]
        check_limit(customer, count)
        check_share(customer, count, free_places, f"{config.max_queued_requests} requests (max_queued_requests)")
        own_bytes = sum(each.size for each in self._in_use if each.customer == customer.name)
        free_bytes = config.max_queued_bytes - sum(each.size for each in self._in_use)
        check_share(customer, own_bytes, free_bytes, f"{config.max_queued_bytes:d} bytes (max_queued_bytes)")

    def _check_room(self, size: int, more: int, what: str) -> None:
        if size > (most := self._engine.config.max_queued_bytes):  # so trying again would not help
            raise HTTPException(413, f"{what} {in_mib(size)}, over the limit of {most:d} bytes (--max-queued-bytes)")
        self._engine.check_room(more + sum(reservation.size for reservation in self._in_use))
