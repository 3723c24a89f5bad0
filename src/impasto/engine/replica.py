"""What the dispatcher knows of one copy of the model: its state, its queue, and when it is due."""

import logging
from dataclasses import dataclass
from math import inf
from typing import Literal

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.queue import Queue
from impasto.engine.scheduler import DeadlineScheduler, Scheduler
from impasto.engine.status import State
from impasto.errors import ImpastoError, OutOfMemoryError, one_line
from impasto.messages import Command, Done, Drop, Job, Ready, Sleep, Step, Wake

logger = logging.getLogger(__name__)

_SLOWDOWN = 10  # times its expected duration that a command may take, besides `watchdog_timeout`
_FIRST_TIME = 3  # times `watchdog_timeout` for a new shape, whose kernels may have to be compiled or tuned
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.5, 30.0
_STABLE_SECONDS = 60.0
_SMALL_BATCH_SECONDS = 3600.0
_HOPELESS_STARTS = 3


@dataclass(frozen=True)
class Flight:
    """A command that the workers have not answered."""

    command: Command
    jobs: list[Job]
    degree: int
    sent: float
    expected: float  # seconds


class Replica:
    def __init__(self, index: int, config: EngineConfig, costs: Costs, queue: Queue, batches: bool) -> None:
        self.index = index
        self.phase: Literal["down", "starting", "ready", "stopping"] = "down"
        self.leaving = self.asleep = False
        self.deadline = -inf  # while down, of the next start; otherwise of the answer that it owes
        self.flight: Flight | None = None
        self.unanswered: set[int] = set()  # the members of its team that are still at work
        self.place = ""  # where the workers of this life meet others
        self.next_finish = 0.0  # when it should next finish a job
        self.requests: set[str] = set()
        self.restarts = 0
        self.last_error: str | None = None
        self._config, self._costs, self._queue = config, costs, queue
        self._max_jobs = config.max_num_seqs if batches else 1
        self._can_pause = batches
        self._token_budget = 0
        self._small_budget, self._small_until = 0, -inf
        self._runs_behind = False  # an accelerator answers a step while it still runs it
        self._last_step: Flight | None = None  # unless something has waited for the device since
        self._ready_at = inf
        self._failures = self._failed_starts = 0  # in a row
        self.scheduler = self._new_scheduler()

    @property
    def state(self) -> State:
        return "draining" if self.leaving and self.phase == "ready" else self.phase

    @property
    def idle(self) -> bool:
        return not self.requests and self.flight is None and not self.unanswered

    @property
    def is_free(self) -> bool:
        """It can take a command."""
        return self.phase == "ready" and self.flight is None and not self.unanswered

    @property
    def hopeless(self) -> bool:
        """It keeps trying, but no request should wait for it."""
        return self._failed_starts >= _HOPELESS_STARTS

    def start(self, now: float) -> None:
        self.restarts += self._failures > 0
        self.phase, self.deadline = "starting", now + self._config.startup_timeout

    def started(self, ready: Ready, now: float) -> None:
        self.phase, self.deadline, self.place = "ready", inf, ready.place
        self._ready_at, self._failed_starts, self._runs_behind = now, 0, ready.device != "cpu"
        self._token_budget = self._config.max_num_batched_tokens or ready.token_budget

    def next_command(self, now: float, may_sleep: bool, room: float = inf, others_idle: bool = False) -> Command | None:
        if self.asleep:
            return None if may_sleep else Wake()
        self.scheduler.token_budget = self._small_budget if now < self._small_until else self._token_budget
        return self.scheduler.next_command(now, room, others_idle) or (Sleep() if may_sleep else None)

    def fly(self, command: Command, now: float, team: set[int] | None = None) -> Command:
        """Starts the watchdog. All members of a team share the one set."""
        tasks = [] if isinstance(command, Drop) else [self.scheduler.running[each] for each in command.ids]
        jobs, degree, self.unanswered = [task.job for task in tasks], len(team or [self.index]), team or set()
        self.flight = Flight(command, jobs, degree, now, self._costs.expected(type(command), jobs, degree))
        if isinstance(command, Step):
            self.next_finish = now + self.flight.expected * min(task.steps_left for task in tasks)
        if grace := self._config.watchdog_timeout:
            grace *= 1 if self._costs.is_familiar(type(command), jobs) else _FIRST_TIME
            behind = self._costs.at_worst(Step, self._last_step.jobs) if self._last_step else 0.0
            self.deadline = now + grace + _SLOWDOWN * (self._costs.at_worst(type(command), jobs) + behind)
        return command

    def answered(self, answers: list[Done], now: float) -> Flight:
        assert self.flight is not None
        flight, self.flight, self.deadline = self.flight, None, inf
        self.unanswered.discard(self.index)
        command, unready = flight.command, answers[0].unready
        self.scheduler.record(command.without(unready) if isinstance(command, Step) else command, now - flight.sent)
        self.asleep = isinstance(command, Sleep)
        if not unready and not any(answer.failures for answer in answers):
            self._costs.count_run(type(command), flight.jobs, now - flight.sent)
            if not answers[0].skipped:
                self._learn(flight, now - flight.sent)
        if not isinstance(command, Drop):  # which does not wait for the device
            self._last_step = flight if isinstance(command, Step) else None
        if any(answer.outputs for answer in answers):
            self._failures = 0
        return flight

    def stop(self, error: ImpastoError | None, now: float) -> None:
        """Forgets every job."""
        if error is not None:
            self.last_error = one_line(error)
            self._failures = 1 if now - self._ready_at > _STABLE_SECONDS else self._failures + 1
            self._failed_starts += self.phase == "starting"
        if isinstance(error, OutOfMemoryError) and self.flight and len(self.flight.jobs) > 1:
            self._small_budget = sum(job.tokens for job in self.flight.jobs) // 2
            self._small_until = now + _SMALL_BATCH_SECONDS
            logger.warning("Replica %d takes at most %d tokens a step for an hour", self.index, self._small_budget)
        self.phase, self.deadline, self.flight, self._ready_at = "stopping", inf, None, inf
        self.unanswered.discard(self.index)
        self.scheduler, self.asleep, self.unanswered, self._last_step = self._new_scheduler(), False, set(), None

    def stopped(self, now: float) -> None:
        """After a first failure it starts again at once."""
        back_off = _FIRST_BACK_OFF * 2 ** min(self._failures - 2, 16) if self._failures > 1 else 0.0
        self.phase, self.deadline = "down", now + min(back_off, _LONGEST_BACK_OFF)

    def _learn(self, flight: Flight, seconds: float) -> None:
        """On an accelerator a command's time holds the step before it, and a step's does not hold its own."""
        if self._runs_behind and isinstance(flight.command, Step):
            if self._last_step is None or self._last_step.command != flight.command:
                return
        elif self._runs_behind and self._last_step:
            seconds -= self._last_step.expected
        self._costs.record(type(flight.command), flight.jobs, flight.degree, seconds)

    def _new_scheduler(self) -> Scheduler:
        config, layout = self._config, self._config.parallel_config
        decodes_at_once = 1 if layout.vae_patch_parallel_size > 1 else layout.world_size
        if config.scheduling_policy == "fifo":
            scheduler = Scheduler(self._max_jobs, 0, decodes_at_once)
        else:
            max_paused = config.max_paused_requests * self._can_pause
            scheduler = DeadlineScheduler(self._max_jobs, decodes_at_once, self._costs, max_paused)
        scheduler.replica, scheduler.waiting = self.index, self._queue
        scheduler.snapshot_interval = (self._can_pause and config.snapshot_interval) or inf
        return scheduler
