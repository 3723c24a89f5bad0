"""The engine behind the server, the command line and the Python API. Its methods may be called from any thread."""

import asyncio
import atexit
import logging
import threading
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from impasto.catalog.model import open_model
from impasto.catalog.settings import ClipSettings
from impasto.config.engine import EngineConfig
from impasto.engine.intake import Intake
from impasto.engine.ledger import Entry, Ledger, Progress, Ticket
from impasto.engine.replica import Replica
from impasto.engine.router import Router
from impasto.engine.status import ReplicaStatus, Status
from impasto.errors import GenerationError, ImpastoError, OverloadedError, RequestError, UnavailableError, one_line
from impasto.messages import Job
from impasto.request import Request

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    id: str
    jobs: list[Job]


class Engine:
    """Its own thread runs an event loop, which alone touches the ledger and the replicas."""

    def __init__(self, config: EngineConfig) -> None:
        """Finds and checks the model, then starts the workers without waiting for them: see `started`."""
        self.config = config
        self.model = open_model(config)
        self.intake = Intake(self.model, config)
        self.makes_video = issubclass(self.model.family.settings, ClipSettings)
        self.started: Future[None] = Future()  # done when every replica is warm, or when one could not start
        self.started.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        self.ledger = Ledger()
        self.replicas = [Replica(index, config, self.model, self.ledger) for index in range(config.num_replicas)]
        self._router = Router(config.omni_lb_policy)
        self.closed = False
        self.draining = False
        self._closing = threading.Lock()
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="impasto-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def prepare(self, request: Request) -> Prepared:
        """The slow part of `submit` for a request with pictures, which an event loop leaves to a thread."""
        return Prepared(request_id := uuid.uuid4().hex, self.intake.jobs(request_id, request))

    def submit(self, request: Request | Prepared, on_progress: Progress | None = None, patient: bool = False) -> Ticket:
        """Raises at once for a bad request, and as `check_room` does. `on_progress` runs on the engine's thread.

        A patient request is never refused for a full queue or a drain: it waits its turn.
        """
        if not patient:
            self.check_room()
        prepared = self.prepare(request) if isinstance(request, Request) else request
        ticket = Ticket(prepared.id)
        entry = Entry(ticket, prepared.jobs, on_progress)
        with self._closing:
            if self.closed:
                raise UnavailableError("the engine is closed")
            self._loop.call_soon_threadsafe(self._accept, entry)
        return ticket

    def check_room(self, size: int = 0) -> None:
        """Raises OverloadedError or UnavailableError if a request with `size` bytes of inputs would be refused now."""
        if self.closed or self.draining:
            raise UnavailableError("the engine is closed" if self.closed else "the engine is shutting down")
        if len(self.ledger.entries) >= self.config.max_queued_requests or size > self.config.max_queued_bytes:
            raise OverloadedError("the queue is full")

    @property
    def alive(self) -> bool:
        """False once only a new process can help."""
        return self._thread.is_alive() and not self.closed

    def status(self) -> Status:
        replicas = [
            ReplicaStatus(
                index=each.index,
                state=each.state,
                place=each.workers.description,
                pids=each.workers.pids,
                restarts=max(0, each.restarts),
                waiting=len(each.scheduler.waiting),
                running=len(each.scheduler.running),
                last_error=each.last_error,
            )
            for each in self.replicas
        ]
        waiting, running = sum(each["waiting"] for each in replicas), sum(each["running"] for each in replicas)
        return Status(
            waiting=waiting, running=running, queued_bytes=0, wanted_replicas=len(replicas), replicas=replicas
        )

    def resize(self, count: int) -> None:
        """Returns at once; `status` shows the change. Raises RequestError outside min_replicas to max_replicas."""
        if count != len(self.replicas):
            raise RequestError(f"the replica count must be {len(self.replicas)}")

    def drain(self) -> Future[None]:
        """Refuses new requests from now on. The future is done when no request is open."""
        self.draining = True
        drained: Future[None] = Future()
        drained.set_running_or_notify_cancel()
        tickets = [entry.ticket for entry in list(self.ledger.entries.values())]
        threading.Thread(target=lambda: (wait(tickets), drained.set_result(None)), daemon=True).start()
        return drained

    def trouble(self) -> str | None:
        """Why a request cannot run right now, or None if it can."""
        states = {replica.state for replica in self.replicas}
        if self.closed:
            return "the engine is closed"
        if not self.started.done():
            return "the model is loading"
        if "ready" in states:
            return None
        return "the workers are restarting" if "starting" in states else "the workers could not be restarted"

    def close(self) -> None:
        """Fails what is still open, and ends the workers."""
        with self._closing:
            if not self.closed:
                self.closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        self._loop.run_until_complete(self._supervise_all())
        self._loop.close()

    async def _supervise_all(self) -> None:
        supervisors = [asyncio.create_task(self._supervise(replica)) for replica in self.replicas]
        await self._stop.wait()
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)
        for entry in list(self.ledger.entries.values()):
            entry.fail(UnavailableError("the engine was closed before the request finished"))
        if not self.started.done():
            self.started.set_exception(UnavailableError("the engine was closed while it started"))

    async def _supervise(self, replica: Replica) -> None:
        """A replica that is lost while serving starts again. One that cannot start stays down."""
        while replica.state == "starting":
            try:
                await self._start(replica)
                await replica.serve()
            except Exception as error:
                self._recover(replica, error)
            finally:
                await replica.workers.close()

    async def _start(self, replica: Replica) -> None:
        ready = await replica.start()
        logger.info(
            "Replica %d is ready on %s %s: %s, %s, %.2f GB of weights per device",
            replica.index,
            ready.device,
            ",".join(map(str, self.config.replica_devices[replica.index])),
            ready.dtype,
            "compiled" if ready.compiled else "eager",
            ready.weight_bytes / 1e9,
        )
        if not self.started.done() and all(other.state == "ready" for other in self.replicas):
            self.started.set_result(None)

    def _recover(self, replica: Replica, error: Exception) -> None:
        expected = isinstance(error, ImpastoError)
        if not self.started.done():
            self.started.set_exception(error)
            self.close()
        elif not self.closed:
            logger.error("Replica %d is down: %s", replica.index, one_line(error), exc_info=not expected)
        replica.reset("starting" if replica.state == "ready" and not self.closed else "down")
        replica.last_error = one_line(error)
        for entry in list(self.ledger.entries.values()):
            if entry.replica != replica.index or entry.ticket.done():
                continue
            if entry.started:
                entry.fail(GenerationError(one_line(error)))
            else:
                self._route(entry)

    def _accept(self, entry: Entry) -> None:
        self.ledger.open(entry)
        self._route(entry)
        entry.ticket.add_done_callback(lambda _: self._release_soon(entry))

    def _route(self, entry: Entry) -> None:
        for state in ("ready", "starting"):
            if candidates := {each.index: each.scheduler for each in self.replicas if each.state == state}:
                entry.replica = self._router.choose(candidates)
                self.replicas[entry.replica].add(entry.jobs)
                return
        entry.fail(UnavailableError("the workers could not be restarted"))

    def _release_soon(self, entry: Entry) -> None:
        with suppress(RuntimeError):  # the loop is closed, and nothing is left to release
            self._loop.call_soon_threadsafe(self._release, entry)

    def _release(self, entry: Entry) -> None:
        """The one way out of the ledger, however the ticket was settled."""
        if entry.ticket.cancelled():
            entry.ticket.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never hear of it
        self.ledger.close(entry)
        self.replicas[entry.replica].cancel(entry.jobs)
