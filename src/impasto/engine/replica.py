"""What the dispatcher knows of one denoising replica: a group of workers with a scheduler."""

import logging
from collections.abc import Iterator, Sequence
from math import inf

from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.engine.group_state import GroupState
from impasto.engine.pending import Pending
from impasto.engine.queue import Queue
from impasto.engine.scheduler import DeadlineScheduler, Scheduler
from impasto.engine.task import Task
from impasto.errors import ImpastoError, OutOfMemoryError
from impasto.messages import MAIN_LANE, Assist, Command, Done, Drop, Ready, Sleep, Step, Synchronize, Wake

logger = logging.getLogger(__name__)

_CAUTIOUS_SECONDS = 3600.0  # after running out of memory


class Replica(GroupState):
    def __init__(
        self,
        index: int,
        config: EngineConfig,
        costs: Costs,
        queue: Queue,
        batches: bool,
        encoders: Sequence[GroupState] = (),
    ) -> None:
        """Without `batches` it runs one job at a time, from start to end, as a stock pipeline must.

        `encoders` are the workers of a pool that encodes for it.
        """
        super().__init__(index, config, costs)
        self.rendezvous = ""  # where the workers of this life meet others
        self.team_at_work: set[int] = set()  # the members of its team that have yet to answer
        self.queued_with: frozenset[int] = frozenset()  # those with which its device may still have collectives queued
        self._team: frozenset[int] = frozenset()  # of the main lane's latest command
        self.next_finish = 0.0  # when it should next finish a job
        self.may_prefetch = False  # whether waiting jobs may be encoded for it ahead of their turn
        self._queue = queue
        self._batches = batches
        self._encoders = encoders
        self._token_budget = 0
        self._small_budget = 0
        self._small_budget_until = -inf
        self._no_overlap_until = -inf
        self.scheduler = self._new_scheduler()

    @property
    def can_help(self) -> bool:
        """Whether it is free to join another replica's team."""
        return self.is_idle and not self.is_asleep and not self.is_held

    @property
    def tasks(self) -> list[Task]:
        """The jobs that it holds, and those that wait for it alone."""
        waiting = [task for task in self._queue.tasks if task.replica == self.index]
        return [*self.scheduler.running.values(), *waiting]

    @property
    def has_jobs(self) -> bool:
        return bool(self.scheduler.running) or any(task.replica == self.index for task in self._queue.tasks)

    @property
    def is_idle(self) -> bool:
        return not (self.pending or self.team_at_work or self.has_jobs)

    @property
    def is_spare(self) -> bool:
        """Whether it is ready and has no work. A probe is none."""
        return self.state == "ready" and (self.is_idle or (self.probe is not None and not self.has_jobs))

    @property
    def is_quiet(self) -> bool:
        return super().is_quiet and not self.team_at_work

    def waits_for(self, index: int) -> bool:
        """Whether it would hang in a collective if that replica's worker ended now."""
        return index in self.queued_with or {index, self.index} <= self.team_at_work

    def started(self, ready: Ready, now: float) -> None:
        super().started(ready, now)
        self.rendezvous = ready.rendezvous
        self._token_budget = self._config.max_num_batched_tokens or ready.token_budget
        self.scheduler.prefix_budget = ready.prefix_budget

    def next_commands(
        self, now: float, may_sleep: bool, vacancies: float = inf, others_idle: bool = False
    ) -> Iterator[Command]:
        """A command for each lane that is free and has work. The last two arguments are the scheduler's."""
        if not self.takes_commands:
            return
        if self.is_asleep:
            if not may_sleep and not self.pending:
                yield Wake()
            return
        self._adapt_to_memory(now)
        self.may_prefetch = vacancies > 0
        commands = [self._main_command(now, vacancies, others_idle)]
        if Stage.ENCODE in self.overlapping and self.is_free(Stage.ENCODE):
            commands.append(self.scheduler.encode_command(now, self.may_prefetch))
        if Stage.DECODE in self.overlapping and self.is_free(Stage.DECODE):
            commands.append(self.scheduler.decode_command())
        if may_sleep and not self.pending and not self.team_at_work and not any(commands):
            yield Sleep()
        yield from filter(None, commands)

    def dispatch(self, command: Command, now: float, team: set[int] | None = None) -> Pending:
        """Notes one of its scheduler's commands as pending. All members of a team share the one set."""
        if team:
            self.team_at_work = team
        pending = self.send(command, self.scheduler.tasks_of(command), now, degree=len(team) if team else 1)
        if pending.lane is MAIN_LANE:
            self._team = frozenset(team or ()) - {self.index}
            if self._timings.answers_early:
                self.queued_with |= self._team
        if isinstance(command, Step):
            self.next_finish = now + pending.expected * min(load.steps_left for load in pending.loads)
        return pending

    def answered(self, answers: list[Done], now: float) -> Pending:
        pending = super().answered(answers, now)
        if pending.lane is MAIN_LANE:
            self.team_at_work.discard(self.index)
        if self.queued_with:
            self._forget_finished_teams(pending.command)
        if isinstance(pending.command, Drop):
            self.scheduler.dropped(pending.command)
        errors = (error for answer in answers for error in answer.failures.values())
        if pending.has_overlapped and any(isinstance(error, OutOfMemoryError) for error in errors):
            self._stop_overlapping(now)
        return pending

    def stop(self, error: ImpastoError | None, now: float) -> None:
        if isinstance(error, OutOfMemoryError):
            self._use_less_memory(now)
        super().stop(error, now)
        self.team_at_work.discard(self.index)
        self.team_at_work = set()
        self.queued_with = frozenset()
        self.scheduler = self._new_scheduler()

    def _has_loras(self, task: Task) -> bool:
        """Whether the job can start without waiting for a read, during which it would keep a place in the batch."""
        needs_a_pool = self._encoders and task.course.stage is Stage.ENCODE
        if needs_a_pool and not any(encoder.loras.has_all_of(task) for encoder in self._encoders):
            return False
        return self.loras.has_all_of(task)

    def _forget_finished_teams(self, answered: Command) -> None:
        if isinstance(answered, Step | Assist):  # answered once it is queued, and all before it is done
            self.queued_with = self._team
        elif isinstance(answered, Synchronize | Sleep):
            self.queued_with = frozenset()

    def _main_command(self, now: float, vacancies: float, others_idle: bool) -> Command | None:
        if not self.is_free(Stage.DENOISE) or self.team_at_work:
            return None
        in_turn = self.spec.stages - self.overlapping
        return self.scheduler.next_command(now, in_turn, vacancies, others_idle)

    def _use_less_memory(self, now: float) -> None:
        """Avoids for a while what has just run out of memory: stages side by side, or else so large a batch."""
        batch = self.pending.get(MAIN_LANE)
        if len(self.pending) > 1:
            self._stop_overlapping(now)
        elif batch and len(batch.loads) > 1:
            self._small_budget = sum(load.tokens for load in batch.loads) // 2
            self._small_budget_until = now + _CAUTIOUS_SECONDS
            logger.warning("Replica %d takes at most %d tokens a step for an hour", self.index, self._small_budget)

    def _stop_overlapping(self, now: float) -> None:
        self._no_overlap_until = now + _CAUTIOUS_SECONDS
        logger.warning("Replica %d ran out of memory with stages side by side; they take turns for an hour", self.index)

    def _adapt_to_memory(self, now: float) -> None:
        self.scheduler.token_budget = self._small_budget if now < self._small_budget_until else self._token_budget
        if not self.pending:  # or a stage could be on two lanes at once
            self.overlapping = frozenset() if now < self._no_overlap_until else self._usable_lanes

    def _new_scheduler(self) -> Scheduler:
        config = self._config
        layout = config.parallel_config
        decodes_at_once = 1 if layout.vae_patch_parallel_size > 1 else layout.world_size
        max_jobs = config.max_num_seqs if self._batches else 1
        if config.scheduling_policy == "fifo":
            scheduler = Scheduler(max_jobs, 0, decodes_at_once)
        else:
            max_paused = config.max_paused_requests if self._batches else 0
            scheduler = DeadlineScheduler(max_jobs, decodes_at_once, self._costs, max_paused)
        scheduler.replica = self.index
        scheduler.waiting = self._queue
        scheduler.has_loras = self._has_loras
        scheduler.max_loras = config.max_loras or inf
        if self._batches and config.snapshot_interval:
            scheduler.snapshot_interval = config.snapshot_interval
        return scheduler
