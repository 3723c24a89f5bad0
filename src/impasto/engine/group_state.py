"""What the dispatcher knows of one group of workers: whether it is up, what it owes, and by when."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from impasto.config.engine import EngineConfig
from impasto.config.profiler import ProfilerConfig
from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.engine.status import State
from impasto.engine.task import Task
from impasto.errors import ImpastoError, one_line
from impasto.messages import (
    MAIN_LANE,
    Admit,
    Command,
    Course,
    Done,
    Drop,
    Lane,
    Ready,
    Sleep,
    StartProfile,
    Step,
    StopProfile,
    Wake,
)

_SLOWDOWN = 10  # times its expected duration that a command may take, besides `watchdog_timeout`
_FIRST_TIME = 3  # times `watchdog_timeout` for a new shape, whose kernels may have to be compiled or tuned
_FIRST_BACK_OFF = 0.5
_LONGEST_BACK_OFF = 30.0
_STABLE_SECONDS = 60.0  # of service, after which earlier failures are forgotten
_HOPELESS_STARTS = 3


@dataclass(eq=False)
class Pending:
    """A command that the workers have not answered."""

    command: Command
    lane: Lane
    tasks: list[Task]
    loads: list[Course]  # the tasks' courses as it was sent
    degree: int  # the size of its team
    sent: float
    expected: float  # seconds
    deadline: float = inf  # the watchdog's
    has_overlapped: bool = False  # another lane was at work meanwhile
    busy_seconds: float = 0.0  # what it has added to the group's busy time, once it is answered
    leader: "Pending | None" = None  # of an Assist: the command that it helps with
    fallbacks: dict[str, int] = field(default_factory=dict)  # by reason, those that its answers are the first to tell

    @property
    def kind(self) -> type:
        return type(self.command)


class GroupState:
    """A replica or a pool's worker, through all its restarts."""

    def __init__(self, index: int, config: EngineConfig, costs: Costs) -> None:
        self.index = index
        self.spec = config.groups[index]
        self.phase: Literal["down", "starting", "ready", "stopping"] = "down"
        self.is_leaving = False
        self.is_asleep = False
        self.is_held = False  # it gets no work until it has started or stopped a profile
        self.pending: dict[Lane, Pending] = {}
        self.overlapping: frozenset[Stage] = frozenset()  # the stages that have a lane of their own
        self.restarts = 0
        self.last_error: str | None = None
        self._config = config
        self._costs = costs
        self._own_lanes: frozenset[Stage] = frozenset()  # which `overlapping` gives up at times
        self._profile: ProfilerConfig | None = None  # while it records one
        self._fallbacks: Counter[str] = Counter()  # of all ranks, since their start
        self._start_deadline = -inf  # while down, of the next start; while starting, of its end
        self._ready_at = inf
        self._busy_since = 0.0
        self._failures = 0  # in a row
        self._failed_starts = 0  # in a row
        self._answers_early = False  # an accelerator answers a step while it still runs it
        self._last_step: Pending | None = None  # unless something has waited for the device since

    @property
    def state(self) -> State:
        return "draining" if self.is_leaving and self.phase == "ready" else self.phase

    @property
    def deadline(self) -> float:
        """When it is next due: to start, to be ready, or to answer."""
        if self.phase in ("down", "starting"):
            return self._start_deadline
        return min((pending.deadline for pending in self.pending.values()), default=inf)

    @property
    def is_hopeless(self) -> bool:
        """Whether it has failed to start so often that no request should wait for it. It keeps trying."""
        return self._failed_starts >= _HOPELESS_STARTS

    def lane_of(self, stage: Stage) -> Lane:
        return stage if stage in self.overlapping else MAIN_LANE

    def is_free(self, stage: Stage) -> bool:
        """Whether it can take a command of this stage now."""
        if self.phase != "ready" or self.lane_of(stage) in self.pending:
            return False
        return stage not in [pending.command.stage for pending in self.pending.values()]

    def start(self, now: float) -> None:
        if self._failures:
            self.restarts += 1
        self.phase = "starting"
        self._start_deadline = now + self._config.startup_timeout

    def started(self, ready: Ready, now: float) -> None:
        self.phase = "ready"
        self._own_lanes = ready.overlapping
        self.overlapping = ready.overlapping
        self._ready_at = now
        self._failed_starts = 0
        self._answers_early = ready.device != "cpu"

    def send(self, command: Command, tasks: list[Task], now: float, degree: int = 1) -> Pending:
        """Notes a command as pending, and starts its watchdog. A team's collectives all run on the main lane."""
        lane = MAIN_LANE if degree > 1 else self.lane_of(command.stage)
        loads = [task.course for task in tasks]
        pending = Pending(command, lane, tasks, loads, degree, now, self._costs.expected(type(command), loads, degree))
        pending.deadline = now + self._allowance(pending)
        for task in tasks:
            task.is_pending = True
        for other in self.pending.values():
            other.has_overlapped = True
            pending.has_overlapped = True
        if not self.pending:
            self._busy_since = now
        self.pending[lane] = pending
        return pending

    def answered(self, answers: list[Done], now: float) -> Pending:
        """Ends the command that these are the ranks' answers to, and learns from its time."""
        pending = self.pending.pop(answers[0].lane)
        pending.busy_seconds = now - self._busy_since
        self._busy_since = now
        for task in pending.tasks:
            task.is_pending = False
        self._note_new_state(pending.command)
        self._count_fallbacks(pending, answers)
        if _is_ordinary(pending, answers):
            self._costs.count_run(pending.kind, pending.loads, now - pending.sent)
            if not (answers[0].skipped or pending.has_overlapped or self._profile):
                self._learn(pending, now - pending.sent)
        work = pending.leader or pending
        if work.kind is Step:
            self._last_step = work
        elif self._waits_for_steps(pending):
            self._last_step = None
        if any(answer.outputs or answer.handoffs for answer in answers):
            self._failures = 0
        return pending

    def postpone(self, deadline: float) -> None:
        """Lets nothing that it owes fall due before this time."""
        self._start_deadline = max(self._start_deadline, deadline)
        for pending in self.pending.values():
            pending.deadline = max(pending.deadline, deadline)

    def stop(self, error: ImpastoError | None, now: float) -> None:
        """Forgets all that these workers held and owed."""
        if error is not None:
            self.last_error = one_line(error)
            self._failures = 1 if now - self._ready_at > _STABLE_SECONDS else self._failures + 1
            if self.phase == "starting":
                self._failed_starts += 1
        for pending in self.pending.values():
            for task in pending.tasks:
                task.is_pending = False
        self.phase = "stopping"
        self.pending = {}
        self.is_asleep = False
        self.is_held = False
        self._profile = None
        self._fallbacks = Counter()
        self._ready_at = inf
        self._last_step = None

    def stopped(self, now: float) -> None:
        """Sets the next start: at once after a first failure, and ever later after more in a row."""
        back_off = _FIRST_BACK_OFF * 2 ** min(self._failures - 2, 16) if self._failures > 1 else 0.0
        self.phase = "down"
        self._start_deadline = now + min(back_off, _LONGEST_BACK_OFF)

    @property
    def _usable_lanes(self) -> frozenset[Stage]:
        """The stages that may overlap. A profile of memory sees only the main lane, so under one none does."""
        return frozenset() if self._profile and self._profile.torch_profiler_with_memory else self._own_lanes

    def _note_new_state(self, answered: Command) -> None:
        if isinstance(answered, Sleep | Wake):
            self.is_asleep = isinstance(answered, Sleep)
        elif isinstance(answered, StartProfile | StopProfile):
            self._profile = answered.config if isinstance(answered, StartProfile) else None
            self.overlapping = self._usable_lanes

    def _count_fallbacks(self, pending: Pending, answers: list[Done]) -> None:
        """Finds what is new in the ranks' running totals, which another lane's answer may have overtaken."""
        if any(answer.fallbacks for answer in answers):
            totals = sum((Counter(answer.fallbacks) for answer in answers), Counter[str]())
            pending.fallbacks = totals - self._fallbacks
            self._fallbacks.update(pending.fallbacks)

    def _allowance(self, pending: Pending) -> float:
        """The seconds that the watchdog gives a command."""
        if not (grace := self._config.watchdog_timeout):
            return inf
        if pending.kind in (StartProfile, StopProfile):  # a long trace takes many minutes to write
            return max(grace, self._config.startup_timeout)
        if not self._costs.is_familiar(pending.kind, pending.loads):
            grace *= _FIRST_TIME
        seconds = self._costs.at_worst(pending.kind, pending.loads)
        if self._last_step:  # which the device may not have finished
            seconds += self._costs.at_worst(Step, self._last_step.loads)
        return grace + _SLOWDOWN * seconds

    def _waits_for_steps(self, pending: Pending) -> bool:
        """Whether its answer comes only once the device has finished the steps before it."""
        if pending.lane is MAIN_LANE:
            return pending.kind not in (Drop, Admit)
        # Another lane's stream waits only for the latents that it is given.
        return self._last_step is not None and any(task in self._last_step.tasks for task in pending.tasks)

    def _learn(self, pending: Pending, seconds: float) -> None:
        """Corrects the cost model. On an accelerator a command's time holds the step before it, and not its own."""
        last_step = self._last_step
        if self._answers_early and pending.kind is Step:
            if last_step is None or last_step.command != pending.command:
                return
        elif self._answers_early and last_step and self._waits_for_steps(pending):
            seconds -= last_step.expected
        elif self._answers_early and last_step and pending.kind is Admit:  # it may have waited, or not
            return
        self._costs.record(pending.kind, pending.loads, pending.degree, seconds)


def _is_ordinary(pending: Pending, answers: list[Done]) -> bool:
    """Whether a command's time says something of the next: nothing failed, and each job of a Step took a step."""
    if any(answer.failures for answer in answers):
        return False
    if pending.kind is not Step:
        return True
    courses = answers[0].courses
    return all(courses[task.id].steps_done > task.course.steps_done for task in pending.tasks)
