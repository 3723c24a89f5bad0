"""Decides what one replica's jobs need next. Plain queue handling: no tensors, no I/O, and no clock of its own."""

from collections.abc import Callable, Collection, Iterable, Iterator
from heapq import merge
from itertools import chain, islice, takewhile
from math import inf

from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.engine.queue import Queue
from impasto.engine.task import Task, urgency
from impasto.messages import Admit, Command, Decode, Drop, Encode, Preview, Save, Step


def handoffs_of(tasks: Iterable[Task]) -> dict[str, bytes]:
    return {task.id: task.handoff for task in tasks if task.handoff is not None}


def _ids(tasks: Iterable[Task]) -> list[str]:
    return [task.id for task in tasks]


class Scheduler:
    """First come, first served, with continuous batching: a job joins the step as soon as it fits and is encoded."""

    def __init__(self, max_jobs: int, token_budget: int, decodes_at_once: int = 1) -> None:
        self.max_jobs = max_jobs
        self.token_budget = token_budget
        self.decodes_at_once = decodes_at_once
        self.snapshot_interval = inf
        self.max_loras = inf  # in one step
        self.prefix_budget = inf  # tokens, whose keys and values the jobs of one step keep
        self.has_loras: Callable[[Task], bool] = lambda task: True  # whether the workers hold a job's adapters
        self.replica = 0
        self.waiting = Queue()
        self.prefetched: dict[str, Task] = {}  # still waiting, and encoded ahead of their turn
        self.running: dict[str, Task] = {}  # out of the queue and not yet decoded, paused or not
        self._abandoned: list[Task] = []  # no longer wanted, and perhaps still held by the workers
        self._has_just_dropped = False

    @property
    def work_left(self) -> float:
        """The expected seconds of all its jobs."""
        return self.waiting.seconds + sum(task.seconds_left for task in self.running.values())

    @property
    def job_count(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def is_kept_for_a_suspect(self) -> bool:
        """Whether a suspect runs, or is the next to start."""
        return any(task.is_suspect for task in chain(self.running.values(), islice(self._available(), 1)))

    def may_have(self, task: Task) -> bool:
        """Whether a job is this replica's to take. In a shared queue, some are kept for others."""
        return task.replica in (None, self.replica) and task.avoids != self.replica

    def upcoming(self, at_least: int) -> Iterator[Task]:
        """The waiting jobs whose adapters are worth holding: as far as a batch that could start.

        Of those that wait for the same adapters it gives one, so that the jobs behind them get their own read.
        """
        passed: list[Task] = []
        places = max(self.max_jobs, at_least)
        for task in filter(self.may_have, self.waiting.tasks):
            if task.loras and not self.has_loras(task):
                if any(task.loras.keys() == other.loras.keys() for other in passed):
                    continue
                passed.append(task)
            yield task
            places -= 1
            if places == 0:
                return

    def cancel(self, job_id: str) -> None:
        self.waiting.remove(job_id)
        if task := self.running.pop(job_id, None) or self.prefetched.pop(job_id, None):
            self._abandoned.append(task)

    def next_command(
        self,
        now: float = 0.0,
        in_turn: Collection[Stage] = (Stage.ENCODE, Stage.DECODE),
        vacancies: float = inf,
        others_idle: bool = False,
    ) -> Command | None:
        """The main lane's next command. The stages `in_turn` run there too, between the denoiser's steps.

        It takes at most `vacancies` jobs from the queue. If `others_idle`, it gives a paused job up to them.
        """
        workers_are_alive = self._has_just_dropped
        self._has_just_dropped = False
        if unwanted := [task for task in self._abandoned if not task.is_pending]:
            return Drop(_ids(unwanted))
        if Stage.DECODE in in_turn and (decode := self.decode_command()):
            return decode
        if unsaved := [task for task in self.running.values() if self._needs_snapshot(task)]:
            return Save(_ids(unsaved))
        batch = self._choose(now, vacancies)
        newcomers = [task for task in batch if not task.is_running]
        if newcomers and newcomers[0].is_suspect and not workers_are_alive:
            return Drop([])  # idle workers may have died unnoticed, and the suspect would be blamed
        for task in newcomers:
            self._take(task)
        if Stage.ENCODE in in_turn and (encode := self.encode_command(now, may_prefetch=False)):
            return encode
        return self._denoise_command(batch, now, others_idle)

    def encode_command(self, now: float, may_prefetch: bool) -> Encode | None:
        tasks = self.to_encode(now, may_prefetch)
        for task in tasks:
            self.reserve(task)
        return Encode([task.job for task in tasks]) if tasks else None

    def decode_command(self) -> Decode | Preview | None:
        if finished := [task for task in self.running.values() if task.can_decode]:
            return Decode(_ids(finished[: self.decodes_at_once]))
        if due := [task for task in self.running.values() if task.can_preview]:
            return Preview(_ids(due[: self.decodes_at_once]))
        return None

    def to_encode(self, now: float, may_prefetch: bool) -> list[Task]:
        """The running jobs that need the encoder; or else those of the next batch, so that it never waits for one."""
        tasks = [task for task in self.running.values() if task.can_encode]
        if not tasks and may_prefetch:
            tasks = self._to_prefetch(now)
        undropped = _ids(self._abandoned)  # that Drop would take the new attempt with it
        return [task for task in tasks if task.id not in undropped]

    def reserve(self, task: Task) -> None:
        """Keeps for this replica a job that is about to be encoded."""
        if not task.is_running:
            task.replica = self.replica
            self.prefetched[task.id] = task

    def tasks_of(self, command: Command) -> list[Task]:
        """The jobs that a command works on."""
        if isinstance(command, Drop):
            return []
        return [self.running.get(job_id) or self.prefetched[job_id] for job_id in command.ids]

    def dropped(self, command: Drop) -> None:
        """Notes that the workers have answered a Drop."""
        self._abandoned = [task for task in self._abandoned if task.id not in command.ids]
        self._has_just_dropped = True

    def _needs_snapshot(self, task: Task) -> bool:
        return task.can_step and task.unsaved_seconds >= self.snapshot_interval

    def _take(self, task: Task) -> None:
        self.waiting.remove(task.id)
        self.prefetched.pop(task.id, None)
        self.running[task.id] = task
        task.replica = self.replica
        task.is_running = True

    def _denoise_command(self, batch: list[Task], now: float, others_idle: bool) -> Command | None:
        if encoded := [task for task in self.running.values() if task.can_admit]:
            return Admit(_ids(encoded), handoffs_of(encoded))
        ready = [task for task in self._denoising() if task.can_step]
        if not all(task.can_step for task in batch):  # no step waits for an encoder or for a preview
            batch = self._form_batch(ready, now, vacancies=0)
        if others_idle and (paused := [task for task in ready if task not in batch]):
            return Save([paused[0].id], leave=True)
        return Step(_ids(batch)) if batch else None

    def _denoising(self) -> list[Task]:
        """The running jobs that have steps left, in the order in which they get them."""
        return [task for task in self.running.values() if not task.is_denoised]

    def _choose(self, now: float, vacancies: float) -> list[Task]:
        """The jobs that should share the next step, whether they are running or waiting."""
        return self._form_batch(chain(self._denoising(), self._admissible(vacancies)), now, vacancies)

    def _form_batch(self, candidates: Iterable[Task], now: float, vacancies: float) -> list[Task]:
        """The first candidates that fit in one step. None overtakes another, so a large job cannot starve."""
        batch: list[Task] = []
        tokens = 0
        for task in candidates:
            tokens += task.course.tokens
            if batch and not self._fits(batch, task, tokens):
                break
            batch.append(task)
        return batch

    def _fits(self, batch: list[Task], task: Task, tokens: int) -> bool:
        if task.is_suspect or batch[0].is_suspect:
            return False
        if task.loras and len(set(task.loras).union(*(member.loras for member in batch))) > self.max_loras:
            return False
        if self.prefix_budget < inf and sum(each.prefix_tokens for each in (*batch, task)) > self.prefix_budget:
            return False
        return len(batch) < self.max_jobs and tokens <= self.token_budget

    def _admissible(self, vacancies: float) -> Iterator[Task]:
        """The waiting jobs that may start. A suspect shares the workers with no other job, not even a paused one."""
        running = self.running.values()
        decoder_lags = sum(task.is_denoised for task in running) > self.max_jobs
        if decoder_lags or any(task.is_suspect for task in running):
            return
        for task in islice(self._available(), None if vacancies == inf else int(vacancies)):
            if task.is_suspect and (running or self._is_encoding_ahead()):
                return
            yield task

    def _available(self) -> Iterator[Task]:
        """The waiting jobs that could start here. One whose adapter is being read is passed, and keeps its place."""
        for task in self.waiting.tasks:
            if self.may_have(task) and (not task.loras or self.has_loras(task)):
                yield task

    def _is_encoding_ahead(self) -> bool:
        return any(task.is_pending for task in (*self.prefetched.values(), *self._abandoned))

    def _to_prefetch(self, now: float) -> list[Task]:
        """The jobs of the next batch that are not yet encoded. Nothing is encoded beside a suspect."""
        if not self.running or len(self.prefetched) > self.max_jobs:  # those were overtaken, and hold embeddings
            return []
        candidates = list(islice(takewhile(lambda task: not task.is_suspect, self._available()), self.max_jobs))
        if not any(task.can_encode for task in candidates):  # as at most polls, and forming a batch is costly
            return []
        if any(task.is_suspect for task in self.running.values()):
            return []
        return [task for task in self._form_batch(candidates, now, inf) if task.can_encode]


class DeadlineScheduler(Scheduler):
    """Each step goes to the job that is due first, and to as many of the next as are worth a batch. Others pause."""

    def __init__(self, max_jobs: int, decodes_at_once: int, costs: Costs, max_paused: int) -> None:
        super().__init__(max_jobs, 0, decodes_at_once)
        self._costs = costs
        self._max_paused = max_paused

    def _denoising(self) -> list[Task]:
        return sorted(super()._denoising(), key=urgency)

    def _choose(self, now: float, vacancies: float) -> list[Task]:
        self._give_up_on_the_late(now)
        held = self._denoising()
        batch = self._form_batch(merge(held, self._admissible(vacancies), key=urgency), now, vacancies)
        paused = len(held) - sum(task.is_running for task in batch)
        return batch if paused <= self._max_paused else self._form_batch(held, now, vacancies)

    def _form_batch(self, candidates: Iterable[Task], now: float, vacancies: float) -> list[Task]:
        """The first candidates that are worth a batch, and make no member miss its deadline.

        A newcomer delays each member by its own part of a step. It saves a forward for itself and all behind it.
        """
        batch: list[Task] = []
        forward = self._costs.forward_seconds
        step_seconds = forward
        longest_step = inf
        tokens = 0
        everyone = len(self.running) + min(vacancies, len(self.waiting))
        by_size: dict[tuple[int, int], float] = {}  # the jobs of a batch are mostly alike
        for task in candidates:
            size = task.course.rows, task.course.tokens
            if size not in by_size:
                by_size[size] = self._costs.expected(Step, [task.course]) - forward
            own_seconds = by_size[size]
            step_seconds += own_seconds
            tokens += task.course.tokens
            delay = len(batch) * own_seconds
            saving = (everyone - len(batch)) * forward
            is_worth_it = delay < saving and step_seconds <= longest_step
            if batch and not (is_worth_it and self._fits(batch, task, tokens)):
                break
            batch.append(task)
            longest_step = min(longest_step, (task.deadline - now) / (task.course.steps_left + 1))
        return batch

    def _give_up_on_the_late(self, now: float) -> None:
        """Lets a job that cannot meet its deadline go on as one that has none. It would make others miss theirs."""
        for task in self.running.values():
            if self._is_late(task, now):
                _drop_deadline(task)
        while self.waiting and self._is_late(task := self.waiting.tasks[0], now):
            self.waiting.remove(task.id)
            _drop_deadline(task)
            self.waiting.add(task)

    def _is_late(self, task: Task, now: float) -> bool:
        return task.deadline < inf and now + self._costs.left(task.course, task.course.steps_left) > task.deadline


def _drop_deadline(task: Task) -> None:
    task.due = task.due_if_late
    task.deadline = inf
