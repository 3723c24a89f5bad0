"""One served model as its requests meet it: a queue, from which each gets its turn on an engine."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from math import ceil, inf
from typing import Any

from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import OnPreview, Progress, Ticket
from impasto.engine.sleep import States
from impasto.engine.status import Status
from impasto.server.customers.customer import Customer
from impasto.server.customers.fair_queue import FairQueue, Place

_TOKENS_IN_A_UNIT = 64  # of work; larger virtual times would cost the engine's due times their precision


@dataclass(eq=False)
class Turn(Place):
    """A request's place in the queue, and then its leave to use one engine, whose weights alone it meets."""

    arrived: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    engine: Engine = field(init=False)


class Deployment:
    """One engine, whose time is shared fairly among customers. Used on the server's event loop only."""

    def __init__(self, engine: Engine, has_customers: bool = True) -> None:
        self.engine = engine
        self._has_customers = has_customers
        self._queue: FairQueue[Turn] = FairQueue()
        self._admitted: Counter[str | None] = Counter()

    @property
    def waiting(self) -> int:
        """The requests that the engine has yet to see."""
        return self._queue.waiting

    @property
    def open_requests(self) -> int:
        return self._admitted.total()

    @property
    def is_idle(self) -> bool:
        return self._queue.is_empty

    @property
    def is_awake(self) -> bool:
        return self.engine.is_awake

    @property
    def asleep(self) -> bool:
        """Whether the operator has put it to sleep."""
        return self.engine.asleep

    def status(self) -> Status:
        status = self.engine.status()
        status["waiting"] += self.waiting
        return status

    def admit(self, customer: Customer, task: asyncio.Task[Any]) -> None:
        """Counts a new request in, or raises. With one model, the server's admission has refused what must be."""
        self.count_in(customer.name, task)

    def count_in(self, customer: str | None, task: asyncio.Task[Any]) -> None:
        """Counts a request or a video job as open until its task ends."""
        self._admitted[customer] += 1
        task.add_done_callback(lambda _: self._admitted.subtract([customer]))

    def check_steady(self) -> None:
        """Raises if its replicas are not the operator's to resize or profile just now."""

    async def set_asleep(self, asleep: bool) -> States:
        return await asyncio.wrap_future(self.engine.set_asleep(asleep))

    @asynccontextmanager
    async def turn(self, customer: str | None, priority: int = 0) -> AsyncIterator[Turn]:
        """Waits for a request's turn, which lasts until the block is left."""
        turn = Turn(customer, priority)
        self._queue.add(turn)
        try:
            self._advance()
            await turn.granted.wait()
            yield turn
        finally:
            self._queue.remove(turn)
            self._advance()

    def submit(
        self, turn: Turn, prepared: Prepared, on_progress: Progress | None = None, on_preview: OnPreview | None = None
    ) -> Ticket:
        """Hands a request to the engine of its turn, on which it must have been prepared."""
        loop = asyncio.get_running_loop()

        def report(done: int, total: int) -> None:
            turn.share_done = done / max(1, total)
            if not turn.has_started:
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(self._note_started, turn)
            if on_progress:
                on_progress(done, total)

        if self._has_customers:
            tokens = sum(job.estimate.steps * job.estimate.tokens for job in prepared.jobs)
            priority = self._queue.charge(turn, ceil(tokens / _TOKENS_IN_A_UNIT))
            prepared = prepared._replace(jobs=[replace(job, priority=priority) for job in prepared.jobs])
        return turn.engine.submit(prepared, report, patient=True, on_preview=on_preview)

    def _serving(self) -> list[Engine]:
        """The engines that take requests now."""
        return [self.engine]

    def _is_rationed(self) -> bool:
        """Whether the backlog stays here, and the engine gets only what keeps it busy."""
        return self._has_customers

    def _note_started(self, turn: Turn) -> None:
        self._queue.note_started(turn)
        self._advance()

    def _advance(self) -> None:
        """Gives their turns to the requests that may have them."""
        if not self._queue.waiting or not (engines := self._serving()):
            return
        replicas = {engine: max(1, _ready_replicas(engine.status())) for engine in engines}
        load = {engine: len(self._turns_on(engine)) for engine in engines}
        for turn in self._queue.release(sum(replicas.values()) if self._is_rationed() else inf):
            turn.engine = min(engines, key=lambda engine: load[engine] / replicas[engine])
            load[turn.engine] += 1
            turn.granted.set()
            _grow_if_slow(turn.engine, time.monotonic() - turn.arrived)

    def _turns_on(self, engine: Engine) -> list[Turn]:
        return [turn for turn in self._queue.released if turn.engine is engine]


def _ready_replicas(status: Status) -> int:
    return sum(replica["state"] == "ready" for replica in status["replicas"])


def _grow_if_slow(engine: Engine, waited: float) -> None:
    """Does for the wait in this queue what `min_replicas` does for the wait in the engine's."""
    config = engine.config
    if config.min_replicas is None or waited < config.scale_up_delay:
        return
    status = engine.status()
    if _ready_replicas(status) == status["wanted_replicas"] < config.most_replicas:
        engine.resize(status["wanted_replicas"] + 1)
