"""What the dispatcher knows of one group of workers: whether it is up, what it owes, and by when."""

from collections import Counter
from collections.abc import Container
from math import inf
from typing import Literal

from impasto.config.engine import EngineConfig
from impasto.config.profiler import ProfilerConfig
from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.engine.lora_cache import LoraCache
from impasto.engine.pending import Pending
from impasto.engine.status import State
from impasto.engine.task import Task
from impasto.engine.timings import Timings
from impasto.engine.watchdog import Watchdog
from impasto.errors import ImpastoError, one_line
from impasto.messages import (
    MAIN_LANE,
    Command,
    Done,
    Lane,
    Ready,
    Sleep,
    StartProfile,
    StopProfile,
    Synchronize,
    Wake,
)

_FIRST_BACK_OFF = 0.5
_LONGEST_BACK_OFF = 30.0
_STABLE_SECONDS = 60.0  # of service, after which earlier failures are forgotten
_HOPELESS_STARTS = 3


class GroupState:
    """A replica or a pool's worker, through all its restarts."""

    def __init__(self, index: int, config: EngineConfig, costs: Costs) -> None:
        self.index = index
        self.spec = config.groups[index]
        self.phase: Literal["down", "starting", "ready", "stopping"] = "down"
        self.is_leaving = False
        self.is_asleep = False
        self.is_held = False  # it gets no work until it has started or stopped a profile
        self.is_unresponsive = False
        self.pending: dict[Lane, Pending] = {}
        self.probe: Pending | None = None  # while it is pending nothing else is sent, so its time is the workers' alone
        self.overlapping: frozenset[Stage] = frozenset()  # the stages that have a lane of their own
        self.loras = LoraCache()
        self.restarts = 0
        self.last_error: str | None = None
        self._config = config
        self._costs = costs
        self._watchdog = Watchdog(config, costs)
        self._own_lanes: frozenset[Stage] = frozenset()  # which `overlapping` gives up at times
        self._profile: ProfilerConfig | None = None  # while it records one
        self._fallbacks: Counter[str] = Counter()  # of all ranks, since their start
        self._start_deadline = -inf  # while down, of the next start; while starting, of its end
        self._started_at = 0.0
        self._ready_at = inf
        self._next_probe = inf
        self._busy_since = 0.0
        self._failures = 0  # in a row
        self._failed_starts = 0  # in a row
        self._timings = Timings(costs)

    @property
    def state(self) -> State:
        if self.phase != "ready":
            return self.phase
        if self.is_leaving:
            return "draining"
        return "unresponsive" if self.is_unresponsive else "ready"

    @property
    def shown_state(self) -> State:
        return "asleep" if self.is_asleep and not self.is_unresponsive else self.state

    @property
    def is_awake(self) -> bool:
        """False from the sending of a Sleep until the answer to the Wake."""
        return not self.is_asleep and not self._owes(Sleep)

    @property
    def has_left_its_devices(self) -> bool:
        return self.phase == "down" or (self.is_asleep and not self._owes(Wake))

    @property
    def takes_commands(self) -> bool:
        """Whether work may be sent to it. Never while its weights are leaving, though other lanes are free then."""
        return self.phase == "ready" and not self.is_held and self.probe is None and not self._owes(Sleep)

    @property
    def is_quiet(self) -> bool:
        """Whether it is up and owes nothing, so that only a probe can show that it lives."""
        return self.phase == "ready" and not self.pending

    @property
    def works_on_a_suspect(self) -> bool:
        return any(task.is_suspect for pending in self.pending.values() for task in pending.tasks)

    @property
    def queued_step(self) -> Pending | None:
        """The step that its device may still be running, though it has been answered."""
        return self._timings.last_step if self._timings.answers_early else None

    @property
    def unfinished(self) -> list[Pending]:
        """The commands that its device may be working on."""
        pending = list(self.pending.values())
        return [*pending, self.queued_step] if self.queued_step else pending

    @property
    def deadline(self) -> float:
        """When it is next due: to start, to be ready, to answer, or to be probed."""
        return min(self.answer_deadline, self._next_probe) if self.is_quiet else self.answer_deadline

    @property
    def answer_deadline(self) -> float:
        if self.phase in ("down", "starting"):
            return self._start_deadline
        due = step.cut_off if (step := self.queued_step) else inf
        for pending in self.pending.values():
            due = min(due, pending.deadline, pending.cut_off)
        return due

    @property
    def cut_off(self) -> float:
        """When it is restarted to be rid of work that nobody wants."""
        return min([work.cut_off for work in self.unfinished], default=inf)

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
        self._started_at = now
        self._start_deadline = now + self._config.startup_timeout

    def started(self, ready: Ready, now: float) -> None:
        self.phase = "ready"
        self._own_lanes = ready.overlapping
        self.overlapping = ready.overlapping
        self._ready_at = now
        self._watchdog.start_seconds = now - self._started_at
        self._next_probe = now + self._watchdog.probe_interval
        self._failed_starts = 0
        self._timings = Timings(self._costs, answers_early=ready.device != "cpu")

    def send(self, command: Command, tasks: list[Task], now: float, degree: int = 1) -> Pending:
        """Notes a command as pending, and starts its watchdog. A team's collectives all run on the main lane."""
        lane = MAIN_LANE if degree > 1 else self.lane_of(command.stage)
        loads = [task.course.at_full_size if command.stage is Stage.DECODE else task.course for task in tasks]
        pending = Pending(command, lane, tasks, loads, degree, now, self._costs.expected(type(command), loads, degree))
        queued = step.loads if (step := self._timings.last_step) else ()
        pending.deadline = now + self._watchdog.allowance(pending.kind, loads, queued)
        if command.stage is Stage.ENCODE:
            written = sum(task.job.settings.written_tokens for task in tasks)
            pending.deadline += self._watchdog.writing_allowance(written)
        for task in tasks:
            task.is_pending = True
        for other in self.pending.values():
            other.has_overlapped = True
            pending.has_overlapped = True
        if not self.pending:
            self._busy_since = now
        self.pending[lane] = pending
        return pending

    def probe_if_due(self, now: float) -> Pending | None:
        """A probe, noted as pending. It waits for the device, so a broken one shows too."""
        if now < self._next_probe or not self.is_quiet:
            return None
        self.probe = self.send(Synchronize(), [], now)
        self.probe.deadline = now + self._watchdog.probe_allowance(self.queued_step.loads if self.queued_step else ())
        return self.probe

    def probe_is_late(self, now: float) -> None:
        assert self.probe is not None
        self.is_unresponsive = True
        self.probe.deadline = now + self._watchdog.recovery_allowance

    def abandon(self, wanted_jobs: Container[str], now: float) -> None:
        """Sets a cut-off for each command whose every job has been given up. A command cannot be interrupted."""
        for work in self.unfinished:
            if not work.tasks or work.cut_off < inf or any(task.id in wanted_jobs for task in work.tasks):
                continue
            ahead = self.queued_step.expected if self.queued_step and work is not self.queued_step else 0.0
            work.cut_off = now + self._watchdog.abandoned_allowance(work.sent + ahead + work.expected - now)
        self._spare_a_short_queued_step()

    def answered(self, answers: list[Done], now: float) -> Pending:
        """Ends the command that these are the ranks' answers to, and learns from its time."""
        pending = self.pending.pop(answers[0].lane)
        if pending is self.probe:
            self.probe = None
            self.is_unresponsive = False
        else:
            pending.busy_seconds = now - self._busy_since
        self._busy_since = now
        self._next_probe = now + self._watchdog.probe_interval
        for task in pending.tasks:
            task.is_pending = False
        self._note_new_state(pending.command)
        self._count_fallbacks(pending, answers)
        self._timings.answered(pending, answers, now, is_profiled=self._profile is not None)
        self._spare_a_short_queued_step()
        if any(answer.outputs or answer.handoffs for answer in answers):
            self._failures = 0
        return pending

    def postpone(self, deadline: float) -> None:
        """Lets nothing that it owes fall due before this time."""
        self._start_deadline = max(self._start_deadline, deadline)
        for pending in self.pending.values():
            pending.deadline = max(pending.deadline, deadline)
        for work in self.unfinished:
            work.cut_off = max(work.cut_off, deadline)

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
        self.loras.clear()
        self.probe = None
        self.is_unresponsive = False
        self.is_asleep = False
        self.is_held = False
        self._profile = None
        self._fallbacks = Counter()
        self._ready_at = inf
        self._timings = Timings(self._costs)

    def stopped(self, now: float) -> None:
        """Sets the next start: at once after a first failure, and ever later after more in a row."""
        back_off = _FIRST_BACK_OFF * 2 ** min(self._failures - 2, 16) if self._failures > 1 else 0.0
        self.phase = "down"
        self._start_deadline = now + min(back_off, _LONGEST_BACK_OFF)

    @property
    def _usable_lanes(self) -> frozenset[Stage]:
        """The stages that may overlap. A profile of memory sees only the main lane, so under one none does."""
        return frozenset() if self._profile and self._profile.torch_profiler_with_memory else self._own_lanes

    def _owes(self, kind: type) -> bool:
        return MAIN_LANE in self.pending and self.pending[MAIN_LANE].kind is kind

    def _spare_a_short_queued_step(self) -> None:
        """No answer marks the end of a queued step, so its cut-off might strike the wanted work that follows it."""
        step = self.queued_step
        if step and step.cut_off < inf and not self._watchdog.outlasts_a_restart(step.expected):
            step.cut_off = inf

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
