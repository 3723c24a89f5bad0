"""The engine behind the server, the command line and the Python API. Its methods may be called from any thread."""

import atexit
import threading
import time
import uuid
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from impasto.catalog.model import open_model
from impasto.catalog.settings import ClipSettings
from impasto.config.engine import EngineConfig
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.driver import Driver
from impasto.engine.intake import Intake
from impasto.engine.ledger import Entry, OnPreview, Progress, Ticket
from impasto.engine.metrics import Metrics
from impasto.engine.room import Room, held_bytes
from impasto.engine.status import Status
from impasto.errors import RequestError, UnavailableError
from impasto.executors.group import group_maker
from impasto.messages import Job, Ready, Step
from impasto.request import Request, Result

ASLEEP = "the model is asleep; wake it up first"


class Prepared(NamedTuple):
    id: str
    jobs: list[Job]


class Engine:
    """Its own thread runs the driver, which alone changes the queues."""

    def __init__(self, config: EngineConfig) -> None:
        """Finds and checks the model, then starts the workers without waiting for them: see `started`."""
        self.config = config
        self.model = open_model(config)
        self.intake = Intake(self.model, config)
        self.makes_video = issubclass(self.model.family.settings, ClipSettings)
        self.closed = False
        self._dispatcher = Dispatcher(config, time.monotonic, self.model.parameters, batches=self.model.has_family)
        self._room = Room(config, self._dispatcher.seconds_until_room)
        self._driver = Driver(self._dispatcher, group_maker(config, self.model))
        self.metrics = Metrics(self.status)
        self._dispatcher.on_command_done = self.metrics.command_done
        self.ledger = self._dispatcher.ledger
        self._arriving: set[Entry] = set()  # accepted, and on their way to the engine's thread
        self.started = self._driver.started  # done when every replica is warm, or when one could not start
        self._thread = threading.Thread(target=self._driver.run, args=[self._shut], name="impasto-engine", daemon=True)
        self._thread.start()
        # Registered after the backend's import, so it runs first: a call to Ray as it shuts down aborts the process.
        atexit.register(self.close)

    def prepare(self, request: Request, request_id: str | None = None) -> Prepared:
        """The slow part of `submit` for a request with pictures, which an event loop leaves to a thread."""
        request_id = request_id or uuid.uuid4().hex  # an id that is given is the server's own, never a client's
        jobs = self.intake.jobs(request_id, request)
        if self.ready and self.ready.device == "cpu" and any(job.noise.on_device for job in jobs):
            raise RequestError("generator_device names an accelerator, and this model runs on a CPU")
        return Prepared(request_id, jobs)

    def submit(
        self,
        request: Request | Prepared,
        on_progress: Progress | None = None,
        patient: bool = False,
        on_preview: OnPreview | None = None,
    ) -> Ticket:
        """Raises at once for a bad request, and as `check_room` does. The callbacks run on the engine's thread.

        A patient request is never refused for a full queue: it waits its turn.
        """
        prepared = self.prepare(request) if isinstance(request, Request) else request
        entry, size = Entry(Ticket(prepared.id), prepared.jobs, on_progress, on_preview), held_bytes(prepared.jobs)
        if not patient:
            if size > (most := self.config.max_queued_bytes):  # so trying again would not help
                raise RequestError(f"the inputs take {size} bytes, over the limit of {most:d} (max_queued_bytes)")
            self.check_room(size)
        with self._room.lock:
            if self._room.refusal:
                raise UnavailableError(self._room.refusal)
            if not patient:
                self._room.check(size)  # another thread may have taken the last place
            self._room.take(size)
            entry.ticket.add_done_callback(partial(self._release, prepared.id, size))
            entry.ticket.add_done_callback(
                partial(self.metrics.request_done, prepared.id, prepared.jobs, time.monotonic())
            )
            self._arriving.add(entry)
            self._driver.post(self._arrive, entry)
        return entry.ticket

    def check_room(self, size: int = 0) -> None:
        """Raises OverloadedError or UnavailableError if a request with `size` bytes of inputs would be refused now."""
        self._room.check(size)
        if reason := self._sleep_refusal() or self._hopeless():
            raise UnavailableError(reason)

    @property
    def ready(self) -> Ready | None:
        return self._dispatcher.ready

    @property
    def alive(self) -> bool:
        """False when it is closed, or when every replica has failed to start several times in a row."""
        return self._thread.is_alive() and not self.closed and not self._hopeless()

    def trouble(self) -> str | None:
        """Why a request cannot run right now, or None if it can."""
        if refusal := self._room.refusal or self._sleep_refusal():
            return refusal
        if not self.started.done():
            return "the model is loading"
        with self._driver.lock:
            if any(replica.state == "ready" for replica in self._dispatcher.replicas.values()):
                return None
            return self._dispatcher.hopeless or "the workers are restarting"

    @property
    def open_requests(self) -> int:
        with self._driver.lock:
            return len(self._arriving) + len(self.ledger.entries)

    def status(self) -> Status:
        with self._driver.lock:
            replicas = self._driver.describe()
            held = (job_id for each in self._dispatcher.replicas.values() for job_id in each.scheduler.running)
            running = len(self.ledger.entries_of(held))
            return Status(
                waiting=self.open_requests - running,
                running=running,
                queued_bytes=self._room.bytes,
                wanted_replicas=self._dispatcher.scaler.wanted,
                replicas=replicas,
            )

    def share_done(self, jobs: list[Job], steps_done: int) -> float:
        """Of a request's expected time, its decoding included."""
        costs = self._dispatcher.costs
        whole = len(jobs) * costs.left(jobs[0], jobs[0].settings.num_inference_steps)
        return steps_done * costs.expected(Step, jobs[:1]) / whole

    def resize(self, count: int) -> None:
        """Returns at once; `status` shows the change. Raises RequestError outside min_replicas to max_replicas."""
        with self._driver.lock:
            self._dispatcher.scaler.resize(count)
        self._driver.wake()

    @property
    def asleep(self) -> bool:
        return self._dispatcher.asleep

    def set_asleep(self, asleep: bool) -> Future[None]:
        """The future is done when the weights have moved. Open requests finish first, and new ones are refused."""
        if not self.config.enable_sleep_mode:
            raise RequestError("sleep needs enable_sleep_mode at start-up")
        if self._room.refusal:
            raise UnavailableError(self._room.refusal)
        self._dispatcher.asleep = asleep
        return self._driver.when(lambda: self._dispatcher.weights_have_moved)

    def close(self) -> None:
        """Fails what is still open, and ends the workers."""
        self._shut()
        self._driver.close()
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _shut(self) -> None:
        failure = self.started.exception() if self.started.done() else None
        with self._room.lock:
            self.closed = True
            self._room.refusal = f"the engine could not start: {failure}" if failure else "the engine is closed"

    def _sleep_refusal(self) -> str | None:
        return ASLEEP if self.asleep else None

    def _hopeless(self) -> str | None:
        with self._driver.lock:
            return self._dispatcher.hopeless

    def _arrive(self, entry: Entry) -> None:
        self._arriving.remove(entry)
        self._dispatcher.accept(entry)

    def _release(self, request_id: str, size: int, ticket: Future[Result]) -> None:
        self._room.release(size)
        if ticket.cancelled():
            ticket.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never hear of it
            self._driver.post(self._dispatcher.withdraw, request_id)
