"""Connects the dispatcher to real workers and to time, on the engine's event loop. It decides nothing."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from math import inf
from typing import Any

from impasto.engine.actions import Send, Start, Stop
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.group_starter import GroupStarter
from impasto.engine.status import PoolWorkerStatus, ReplicaStatus
from impasto.errors import GenerationError, ImpastoError, UnavailableError, one_line
from impasto.executors.group import WorkerGroup
from impasto.promise import promise

logger = logging.getLogger(__name__)


class Driver:
    def __init__(self, dispatcher: Dispatcher, make_group: Callable[[int], WorkerGroup]) -> None:
        self.dispatcher = dispatcher
        self.lock = threading.RLock()  # held while the dispatcher changes, so that other threads can read it
        self.groups: dict[int, WorkerGroup] = {}
        self.started: Future[None] = promise()
        self._make_group = make_group
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._stops: dict[int, asyncio.Event] = {}
        self._lives: set[asyncio.Task[None]] = set()
        self._starter = GroupStarter(self._loop)
        self._timer: asyncio.TimerHandle | None = None

    def post(self, event: Callable[..., None], *arguments: Any) -> None:
        """Has the loop call `event`, and then poll the dispatcher. Any thread may post."""
        with suppress(RuntimeError):  # the loop is closed, and every request is settled
            # In a context of its own, or the engine's later lines would carry the id of the request that posted.
            self._loop.call_soon_threadsafe(self._tell, event, *arguments, context=Context())

    def wake(self) -> None:
        self.post(lambda: None)

    def close(self) -> None:
        self.post(self._closing.set)

    def run(self, on_closing: Callable[[], object]) -> None:
        """Runs the loop until it is closed, or the first start fails. After `on_closing`, nothing may be posted."""
        try:
            self._loop.run_until_complete(self._run(on_closing))
        finally:
            self._loop.close()

    def describe_replicas(self) -> list[ReplicaStatus]:
        described = []
        for index, replica in sorted(self.dispatcher.replicas.items()):
            group = self.groups.get(index)
            requests = len(self.dispatcher.ledger.entries_of(replica.tasks))
            running = len(self.dispatcher.ledger.entries_of(replica.scheduler.running.values()))
            described.append(
                ReplicaStatus(
                    index=index,
                    state=replica.shown_state,
                    place=group.description if group else "",
                    pids=group.pids if group else [],
                    restarts=replica.restarts,
                    waiting=requests - running,
                    running=running,
                    last_error=replica.last_error,
                )
            )
        return described

    def describe_pools(self) -> list[PoolWorkerStatus]:
        described = []
        for index, worker in self.dispatcher.pools.workers.items():
            group = self.groups.get(index)
            described.append(
                PoolWorkerStatus(
                    device=worker.spec.devices[0],
                    stages=sorted(map(str, worker.spec.stages), reverse=True),
                    state=worker.shown_state,
                    place=group.description if group else "",
                    pids=group.pids if group else [],
                    restarts=worker.restarts,
                    last_error=worker.last_error,
                )
            )
        return described

    async def _run(self, on_closing: Callable[[], object]) -> None:
        self._advance()
        await self._closing.wait()
        on_closing()
        await asyncio.sleep(0)  # for the requests that were posted before that
        for stop in self._stops.values():
            stop.set()
        with self.lock:
            self.dispatcher.close()
        await asyncio.gather(*self._lives)
        if not self.started.done():
            self.started.set_exception(UnavailableError("the engine was closed while it started"))

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        with self.lock:
            event(*arguments)
        self._advance()

    def _advance(self) -> None:
        if self._closing.is_set():
            return
        with self.lock:
            actions = self.dispatcher.poll()
            deadline = self.dispatcher.deadline
        self._wake_by(deadline)
        for action in actions:
            match action:
                case Start(index):
                    self._stops[index] = asyncio.Event()
                    life = self._loop.create_task(self._live(index))
                    self._lives.add(life)
                    life.add_done_callback(self._lives.discard)
                case Send(index, lane, command):
                    try:
                        self.groups[index].send(lane, command)
                    except Exception as error:
                        self.post(self.dispatcher.lost, index, _as_ours(error))
                case Stop(index, cause):
                    self._stop(index, cause)
        if not self.started.done() and all(each.state == "ready" for each in self.dispatcher.groups.values()):
            self.started.set_result(None)

    def _wake_by(self, deadline: float) -> None:
        """Sets the timer, unless it rings sooner already. Nearly every answer moves the deadline a little later."""
        if deadline >= (self._timer.when() if self._timer else inf):
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(deadline, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._advance()

    def _name(self, index: int) -> str:
        return self.dispatcher.groups[index].spec.title

    def _stop(self, index: int, cause: ImpastoError | None) -> None:
        self._stops[index].set()
        if cause is None:
            logger.info("%s leaves", self._name(index))
        elif self.started.done():
            logger.error("%s is down: %s", self._name(index), one_line(cause))
        else:
            self._closing.set()
            self.started.set_exception(cause)

    async def _live(self, index: int) -> None:
        """Runs one group of workers, from its start until its devices are free."""
        serving = asyncio.create_task(self._serve(index))
        await self._stops[index].wait()
        serving.cancel()
        await asyncio.wait([serving])
        try:
            if group := self.groups.get(index):
                await group.close()
        except Exception:
            logger.exception("%s did not close cleanly", self._name(index))
        self.groups.pop(index, None)
        self._tell(self.dispatcher.stopped, index)

    async def _serve(self, index: int) -> None:
        try:
            group = self.groups[index] = self._make_group(index)
            ready = await self._starter.start(group, self.dispatcher.groups[index].spec)
            logger.info(
                "%s is ready on %s %s: %s, %s, %.2f GB of weights per device",
                *(self._name(index), ready.device, group.description, ready.dtype),
                "compiled" if ready.compiled else "eager",
                ready.weight_bytes / 1e9,
            )
            self._tell(self.dispatcher.started, index, ready)
            while True:
                self._tell(self.dispatcher.answered, index, await group.receive())
        except Exception as error:
            self._tell(self.dispatcher.lost, index, _as_ours(error))


def _as_ours(error: Exception) -> ImpastoError:
    if isinstance(error, ImpastoError):
        return error
    logger.error("A group of workers failed unexpectedly", exc_info=error)
    return GenerationError(one_line(error))
