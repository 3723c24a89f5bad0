"""What the dispatcher knows of one copy of the model: its state, its queue, and when it is due."""

import logging
from dataclasses import dataclass
from math import inf
from typing import Literal

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.scheduler import Scheduler
from impasto.engine.status import State
from impasto.errors import ImpastoError, OutOfMemoryError, one_line
from impasto.messages import Command, Done, Drop, Ready, Sleep, Step, Wake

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
    tokens: list[int]
    sent: float


class Replica:
    def __init__(self, index: int, config: EngineConfig, parameters: int, batches: bool) -> None:
        self.index = index
        self.phase: Literal["down", "starting", "ready", "stopping"] = "down"
        self.leaving = self.asleep = False
        self.deadline = -inf  # while down, of the next start; otherwise of the answer that it owes
        self.flight: Flight | None = None
        self.requests: set[str] = set()
        self.restarts = 0
        self.last_error: str | None = None
        self._config = config
        self._parameters = parameters
        self._max_jobs = config.max_num_seqs if batches else 1
        self._costs = Costs(parameters, "cpu")
        self._token_budget = 0
        self._small_budget, self._small_until = 0, -inf
        self._queued_seconds = 0.0  # of the last step, which an accelerator may still be running
        self._ready_at = inf
        self._failures = self._failed_starts = 0  # in a row
        self.scheduler = self._new_scheduler()

    @property
    def state(self) -> State:
        return "draining" if self.leaving and self.phase == "ready" else self.phase

    @property
    def idle(self) -> bool:
        return not self.requests and self.flight is None

    @property
    def is_free(self) -> bool:
        return self.phase == "ready" and self.flight is None

    @property
    def hopeless(self) -> bool:
        """It keeps trying, but no request should wait for it."""
        return self._failed_starts >= _HOPELESS_STARTS

    def start(self, now: float) -> None:
        self.restarts += self._failures > 0
        self.phase, self.deadline = "starting", now + self._config.startup_timeout

    def started(self, ready: Ready, now: float) -> None:
        self.phase, self.deadline = "ready", inf
        self._ready_at, self._failed_starts = now, 0
        self._token_budget = self._config.max_num_batched_tokens or ready.token_budget
        self._costs = Costs(self._parameters, ready.device)

    def next_command(self, now: float, may_sleep: bool) -> Command | None:
        self.scheduler.token_budget = self._small_budget if now < self._small_until else self._token_budget
        if self.asleep:
            command: Command | None = None if may_sleep else Wake()
        else:
            command = self.scheduler.next_command() or (Sleep() if may_sleep else None)
        if command is None:
            return None
        tokens = [] if isinstance(command, Drop) else [self.scheduler.running[each].job.tokens for each in command.ids]
        self.flight = Flight(command, tokens, now)
        expected = self._costs.expected(command, tokens)
        if grace := self._config.watchdog_timeout:
            grace *= 1 if self._costs.is_familiar(command, tokens) else _FIRST_TIME
            self.deadline = now + grace + _SLOWDOWN * (expected + self._queued_seconds)
        if not isinstance(command, Drop):  # which does not wait for the device
            self._queued_seconds = expected if isinstance(command, Step) else 0.0
        return command

    def answered(self, answers: list[Done], now: float) -> Flight:
        assert self.flight is not None
        flight, self.flight, self.deadline = self.flight, None, inf
        command, unready = flight.command, answers[0].unready
        self.scheduler.record(command.without(unready) if isinstance(command, Step) else command)
        self.asleep = isinstance(command, Sleep)
        if not unready and not any(answer.failures for answer in answers):
            self._costs.record(command, flight.tokens, now - flight.sent)
        if any(answer.outputs for answer in answers):
            self._failures = 0
        return flight

    def stop(self, error: ImpastoError | None, now: float) -> None:
        """Forgets every job."""
        if error is not None:
            self.last_error = one_line(error)
            self._failures = 1 if now - self._ready_at > _STABLE_SECONDS else self._failures + 1
            self._failed_starts += self.phase == "starting"
        if isinstance(error, OutOfMemoryError) and self.flight and len(self.flight.tokens) > 1:
            self._small_budget, self._small_until = sum(self.flight.tokens) // 2, now + _SMALL_BATCH_SECONDS
            logger.warning("Replica %d takes at most %d tokens a step for an hour", self.index, self._small_budget)
        self.phase, self.deadline, self.flight, self._ready_at = "stopping", inf, None, inf
        self.scheduler, self.asleep = self._new_scheduler(), False

    def stopped(self, now: float) -> None:
        """After a first failure it starts again at once."""
        back_off = _FIRST_BACK_OFF * 2 ** min(self._failures - 2, 16) if self._failures > 1 else 0.0
        self.phase, self.deadline = "down", now + min(back_off, _LONGEST_BACK_OFF)

    def _new_scheduler(self) -> Scheduler:
        layout = self._config.parallel_config
        decodes_at_once = 1 if layout.vae_patch_parallel_size > 1 else layout.world_size
        return Scheduler(self._max_jobs, token_budget=0, decodes_at_once=decodes_at_once)
