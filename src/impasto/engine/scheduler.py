"""Decides what one replica does next. Plain queue handling: no tensors, no I/O, and no clock of its own."""

from collections.abc import Iterable, Iterator
from heapq import merge
from math import inf

from impasto.engine.costs import Costs
from impasto.engine.queue import Queue, Task, urgency
from impasto.messages import Admit, Command, Decode, Drop, Preview, Save, Step


class Scheduler:
    """First come, first served, with continuous batching: every admitted job advances in every step."""

    def __init__(self, max_jobs: int, token_budget: int, decodes_at_once: int = 1) -> None:
        self.max_jobs = max_jobs
        self.token_budget = token_budget
        self.decodes_at_once = decodes_at_once
        self.snapshot_interval = inf
        self.replica = 0
        self.waiting = Queue()
        self.running: dict[str, Task] = {}  # those whose state the workers hold, paused or not
        self._abandoned: list[str] = []
        self._just_answered_a_drop = False

    def cancel(self, job_id: str) -> None:
        self.waiting.remove(job_id)
        if self.running.pop(job_id, None):
            self._abandoned.append(job_id)

    @property
    def work_left(self) -> float:
        """In seconds."""
        return self.waiting.seconds + sum(task.seconds_left for task in self.running.values())

    def next_command(self, now: float = 0.0, room: float = inf, others_idle: bool = False) -> Command | None:
        """It admits at most `room` jobs. If `others_idle`, it gives a paused job up to them."""
        workers_live, self._just_answered_a_drop = self._just_answered_a_drop, False
        if self._abandoned:
            abandoned, self._abandoned = self._abandoned, []
            return Drop(abandoned)
        tasks = self.running.items()
        if finished := [job_id for job_id, task in tasks if task.steps_left == 0]:
            return Decode(finished[: self.decodes_at_once])
        if due := [job_id for job_id, task in tasks if task.owes_preview]:
            return Preview(due[: self.decodes_at_once])
        if unsaved := [job_id for job_id, task in tasks if task.unsaved_seconds >= self.snapshot_interval]:
            return Save(unsaved)
        batch = self._choose(now, room)
        if new := [task for task in batch if task.job.id not in self.running]:
            if new[0].alone and not workers_live:  # idle workers may have died unnoticed, and it would be blamed
                return Drop([])
            for task in new:
                self.waiting.remove(task.job.id)
                self.running[task.job.id] = task
            return Admit([task.job for task in new])
        if others_idle and (paused := [task for task in self.running.values() if task not in batch]):
            return Save([min(paused, key=urgency).job.id], leave=True)
        return Step([task.job.id for task in batch]) if batch else None

    def record(self, command: Command, seconds: float = 0.0) -> None:
        """The workers have carried out this command. Its jobs may have been cancelled meanwhile."""
        self._just_answered_a_drop = isinstance(command, Drop)
        for task in (self.running[job_id] for job_id in command.ids if job_id in self.running):
            if isinstance(command, Step):
                task.steps_done += 1
                task.unsaved_seconds += seconds
            elif isinstance(command, Save):
                task.unsaved_seconds = 0.0
            task.owes_preview = isinstance(command, Step) and task.steps_done in task.job.previews

    def _choose(self, now: float, room: float) -> list[Task]:
        batch = list(self.running.values())
        tokens = sum(task.job.tokens for task in batch)
        for task in self._admissible(room):
            tokens += task.job.tokens
            if batch and not self._fits(batch, task, tokens):
                break  # nothing overtakes it, so a large job cannot starve
            batch.append(task)
        return batch

    def _admissible(self, room: float) -> Iterator[Task]:
        """A suspect shares the workers with no other job, not even a paused one."""
        if any(task.alone for task in self.running.values()):
            return
        for taken, task in enumerate(task for task in self.waiting.tasks if task.shuns != self.replica):
            if taken >= room or (task.alone and self.running):
                return
            yield task

    def _fits(self, batch: list[Task], task: Task, tokens: int) -> bool:
        return len(batch) < self.max_jobs and tokens <= self.token_budget and not (task.alone or batch[0].alone)


class DeadlineScheduler(Scheduler):
    """Each step goes to the job that is due first, and to as many of the next as are worth a batch. Others pause."""

    def __init__(self, max_jobs: int, decodes_at_once: int, costs: Costs, max_paused: int) -> None:
        super().__init__(max_jobs, 0, decodes_at_once)
        self._costs, self._max_paused = costs, max_paused

    def _choose(self, now: float, room: float) -> list[Task]:
        self._give_up_on_the_late(now)
        held = sorted(self.running.values(), key=urgency)
        batch = self._batch(merge(held, self._admissible(room), key=urgency), now, room)
        paused = len(held) - sum(task.job.id in self.running for task in batch)
        return batch if paused <= self._max_paused else self._batch(held, now, room)

    def _batch(self, candidates: Iterable[Task], now: float, room: float) -> list[Task]:
        """A newcomer delays each member by its own part of a step. It saves a forward for itself and all behind it."""
        batch: list[Task] = []
        forward = step = self._costs.forward_seconds
        tokens, longest_step = 0, inf
        everyone = len(self.running) + min(room, len(self.waiting))
        for task in candidates:
            own = self._costs.expected(Step, [task.job]) - forward
            tokens, step = tokens + task.job.tokens, step + own
            pays = len(batch) * own < (everyone - len(batch)) * forward and step <= longest_step
            if batch and not (pays and self._fits(batch, task, tokens)):
                break
            batch.append(task)
            longest_step = min(longest_step, (task.deadline - now) / (task.steps_left + 1))
        return batch

    def _give_up_on_the_late(self, now: float) -> None:
        """A job that cannot meet its deadline would make others miss theirs. It goes on as one that has none."""
        for task in self.running.values():
            if self._is_late(task, now):
                task.due, task.deadline = task.due_if_late, inf
        while self.waiting and self._is_late(task := self.waiting.tasks[0], now):
            self.waiting.remove(task.job.id)
            task.due, task.deadline = task.due_if_late, inf
            self.waiting.add(task)

    def _is_late(self, task: Task, now: float) -> bool:
        return task.deadline < inf and now + self._costs.left(task.job, task.steps_left) > task.deadline
