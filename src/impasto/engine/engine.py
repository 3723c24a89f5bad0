"""The engine behind the server, the command line and the Python API. Its methods may be called from any thread."""

import atexit
import logging
import re
import threading
import time
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import NamedTuple

from impasto.catalog.model import open_model
from impasto.config.engine import EngineConfig
from impasto.engine.admission import Admission, held_bytes
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.driver import Driver
from impasto.engine.intake import Intake
from impasto.engine.ledger import Entry, OnPreview, Progress, Ticket
from impasto.engine.lora_manager import LoraManager
from impasto.engine.metrics import Metrics
from impasto.engine.profiles import Traces
from impasto.engine.sleep import ASLEEP, States
from impasto.engine.status import Status
from impasto.errors import ConfigError, RequestError, UnavailableError
from impasto.executors.group import backend_for
from impasto.messages import Job, Ready
from impasto.request import Request, Result
from impasto.tracing.trace import new_request_id

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    id: str
    jobs: list[Job]


class Engine:
    """Takes requests and answers them. Its own thread runs the driver, which alone changes the queues."""

    def __init__(self, config: EngineConfig, any_lora_path: bool = False) -> None:
        """Finds and checks the model, then starts the workers without waiting for them: see `started`.

        `any_lora_path` is for a caller who owns the process, and whose requests may name any file as an adapter.
        """
        self.model = open_model(config)
        if any_lora_path and config.pool_devices and not self.model.why_no_loras:
            config = config.model_copy(update={"enable_lora": True})  # or no worker would know all the layers' names
        self.config = config
        if config.profiler_config.torch_profiler_with_memory and not self.model.has_family:
            raise ConfigError("torch_profiler_with_memory cannot apply to a model that runs as its stock pipeline")
        self.intake = Intake(self.model, config)
        self.intake.library.any_path = any_lora_path
        self.makes_video = self.model.makes_video
        self.closed = False
        self._dispatcher = Dispatcher(config, time.monotonic, self.model.parameters, batches=self.model.has_family)
        self._admission = Admission(config, self._dispatcher.seconds_to_next_finish)
        self._backend = backend_for(config, self.model)
        self._driver = Driver(self._dispatcher, self._backend)
        self.loras = LoraManager(self.intake.library, self.model.loras, self._driver, lambda: self._admission.refusal)
        self.metrics = Metrics(self.status, self.model.family.settings.model_fields)
        self._dispatcher.on_command_done = self.metrics.command_done
        self.ledger = self._dispatcher.ledger
        self._dispatcher.costs.use_configs(self.model, config)
        self.started = self._driver.started  # done when every worker is warm, or when one could not start
        self._thread = threading.Thread(target=self._run, name="impasto-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def prepare(self, request: Request, request_id: str | None = None) -> Prepared:
        """A request's jobs. With pictures this is the slow part of `submit`, which an event loop leaves to a thread."""
        request_id = request_id or new_request_id()  # an id that is given is the server's own, never a client's
        jobs = self.intake.jobs(request_id, request)
        if self.ready and self.ready.device == "cpu" and any(job.noise.on_device for job in jobs):
            raise RequestError(
                "generator_device names an accelerator, and this model runs on a CPU", param="generator_device"
            )
        if refusal := self._dispatcher.costs.refusal(jobs):
            raise refusal
        return Prepared(request_id, jobs)

    def submit(
        self,
        request: Request | Prepared,
        on_progress: Progress | None = None,
        patient: bool = False,
        on_preview: OnPreview | None = None,
    ) -> Ticket:
        """Queues a request. It raises at once for a bad one, and as `check_room` does.

        A patient request is never refused for a full queue: it waits its turn. Callbacks run on the engine's thread.
        """
        prepared = self.prepare(request) if isinstance(request, Request) else request
        entry = Entry(Ticket(prepared.id), prepared.jobs, on_progress, on_preview)
        size = held_bytes(prepared.jobs)
        if not patient:
            if size > (most := self.config.max_queued_bytes):  # so trying again would not help
                raise RequestError(f"the inputs take {size} bytes, over the limit of {most:d} (max_queued_bytes)")
            self.check_room(size)
        with self._admission.lock:
            self._admission.check_open()
            if not patient:
                self._admission.check(size)  # another thread may have taken the last place
            self._admission.take(size)
            entry.ticket.add_done_callback(partial(self._release, prepared.id, size))
            entry.ticket.add_done_callback(partial(self.loras.note_used, prepared.jobs[0].settings.loras))
            self.metrics.request_accepted(entry.ticket, prepared.jobs)
            self._driver.post(self._dispatcher.accept, entry)
        for warning in prepared.jobs[0].warnings:
            logger.warning("Request %s: %s", prepared.id, warning, extra=entry.ticket.about)
        return entry.ticket

    def check_room(self, size: int = 0) -> None:
        """Raises OverloadedError or UnavailableError if a request with `size` bytes of inputs would be refused now."""
        self._admission.check(size)
        if reason := self._sleep_refusal() or self.why_hopeless():
            raise UnavailableError(reason)

    @property
    def ready(self) -> Ready | None:
        return self._dispatcher.ready

    @property
    def alive(self) -> bool:
        """False when it is closed, or when every worker of a stage has failed to start several times in a row."""
        return self._thread.is_alive() and not self.closed and not self.why_hopeless()

    def why_hopeless(self) -> str | None:
        """The last failure, if every worker of a stage has failed to start several times in a row."""
        with self._driver.lock:
            return self._dispatcher.hopeless

    def trouble(self) -> str | None:
        """Why a request cannot run right now, or None if it can."""
        if refusal := self._admission.refusal or self._sleep_refusal() or self._backend.trouble():
            return refusal
        if not self.started.done():
            return "the model is loading"
        with self._driver.lock:
            return self._dispatcher.trouble

    @property
    def open_requests(self) -> int:
        with self._driver.lock:  # so that a request whose answer has been seen is no longer counted
            return self._admission.requests

    def status(self) -> Status:
        with self._driver.lock:
            open_requests = self.open_requests
            held = (task for each in self._dispatcher.replicas.values() for task in each.scheduler.running.values())
            running = sum(not entry.ticket.cancelled() for entry in self.ledger.entries_of(held))
            return Status(
                waiting=open_requests - running,
                running=running,
                queued_bytes=self._admission.bytes,
                wanted_replicas=self._dispatcher.scaler.wanted,
                replicas=self._driver.describe_replicas(),
                pool_workers=self._driver.describe_pools(),
            )

    def share_done(self, request_id: str) -> float:
        """How much of an open request's expected time lies behind it, with its decoding counted in the whole."""
        with self._driver.lock:
            costs = self._dispatcher.costs
            courses = [task.course for task in self.ledger.entries[request_id].tasks.values()]
            ahead = sum(costs.left(course, course.steps_left) for course in courses)
            return 1 - ahead / sum(costs.left(course, course.steps) for course in courses)

    def resize(self, count: int) -> None:
        """Asks for this many replicas, and returns at once. It raises outside min_replicas to max_replicas."""
        with self._driver.lock:
            self._dispatcher.scaler.resize(count)
        self._driver.wake()

    @property
    def asleep(self) -> bool:
        """As last asked for. The weights may still be moving."""
        return self._dispatcher.sleep.is_on

    @property
    def is_awake(self) -> bool:
        """Whether no sleep is wanted, and no wake-up is under way."""
        with self._driver.lock:
            return not self.asleep and not self._dispatcher.sleep.is_changing

    def set_asleep(self, asleep: bool) -> Future[States]:
        """Moves the weights off the devices or back. Open requests finish first, and new ones are refused.

        The future fails with OvertakenError if the opposite is asked for meanwhile.
        """
        if not self.config.enable_sleep_mode:
            raise RequestError("sleep needs enable_sleep_mode at start-up")
        with self._driver.lock:
            self._admission.check_open()
            moved = self._dispatcher.sleep.turn(asleep)
        self._driver.wake()
        return moved

    def start_profile(self, prefix: str | None = None) -> Future[None]:
        """Has every worker record a profile, in a folder named after the time and the prefix."""
        if prefix and not (isinstance(prefix, str) and re.fullmatch(r"[\w.-]{1,128}", prefix, re.ASCII)):
            raise RequestError(f"profile_prefix takes up to 128 letters, digits, '.', '_' and '-' (got {prefix!r:.60})")
        name = f"{datetime.now():%Y%m%d-%H%M%S-%f}" + (f"_{prefix}" if prefix else "")
        with self._driver.lock:
            self._check_profiling()
            started = self._dispatcher.profiles.start(name)
        self._driver.wake()
        return started

    def stop_profile(self) -> Future[Traces]:
        """Ends the profile, if there is one. The future is done when every trace is written."""
        with self._driver.lock:
            self._check_profiling()
            stopped = self._dispatcher.profiles.stop()
        self._driver.wake()
        return stopped

    def close(self) -> None:
        """Fails what is still open, and ends the workers."""
        self._shut()
        self._driver.close()
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._driver.run(self._shut)
        finally:
            self._backend.close()

    def _shut(self) -> None:
        failure = self.started.exception() if self.started.done() else None
        with self._admission.lock:
            self.closed = True
            self._admission.refusal = f"the engine could not start: {failure}" if failure else "the engine is closed"

    def _check_profiling(self) -> None:
        if not self.config.profiler_config.profiler:
            raise RequestError("profiling needs a profiler_config at start-up")
        self._admission.check_open()
        if not self.started.done():
            raise UnavailableError("the model is loading")

    def _sleep_refusal(self) -> str | None:
        return ASLEEP if self.asleep else None

    def _release(self, request_id: str, size: int, ticket: Future[Result]) -> None:
        self._admission.release(size)
        if ticket.cancelled():
            ticket.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never hear of it
            self._driver.post(self._dispatcher.withdraw, request_id)
