"""Decides what one replica does next. Plain queue handling: no tensors, no clock, no I/O."""

from collections import OrderedDict
from dataclasses import dataclass

from impasto.messages import Admit, Command, Decode, Drop, Job, Preview, Step


@dataclass
class _Running:
    job: Job
    steps_left: int
    owes_preview: bool = False

    @property
    def steps_done(self) -> int:
        return self.job.settings.num_inference_steps - self.steps_left


class Scheduler:
    """Continuous batching by steps: first come, first admitted, and every admitted job advances in every step."""

    def __init__(self, max_jobs: int, token_budget: int, decodes_at_once: int = 1) -> None:
        self.max_jobs = max_jobs
        self.token_budget = token_budget
        self.decodes_at_once = decodes_at_once
        self.waiting: OrderedDict[str, Job] = OrderedDict()  # a dict would be slow to find its first item
        self.running: dict[str, _Running] = {}
        self._abandoned: list[str] = []  # the workers still hold their state
        self._loners: set[str] = set()
        self._waiting_work = 0
        self._owes_sign_of_life = False

    def add(self, job: Job, alone: bool = False) -> None:
        self.waiting[job.id] = job
        self._waiting_work += _work(job)
        if alone:
            self._loners.add(job.id)
            self._owes_sign_of_life |= not self.running  # idle workers may have died with the job's last ones

    def forget(self, job_id: str) -> None:
        """The workers are done with this job."""
        self.running.pop(job_id, None)
        self._loners.discard(job_id)

    def cancel(self, job_id: str) -> None:
        self._loners.discard(job_id)
        if job := self.waiting.pop(job_id, None):
            self._waiting_work -= _work(job)
        if self.running.pop(job_id, None):
            self._abandoned.append(job_id)

    @property
    def work_left(self) -> int:
        """In tokens times steps."""
        return self._waiting_work + sum(entry.job.tokens * entry.steps_left for entry in self.running.values())

    def next_command(self) -> Command | None:
        if self._abandoned or self._owes_sign_of_life:  # a loss during a Drop is nobody's fault
            abandoned, self._abandoned, self._owes_sign_of_life = self._abandoned, [], False
            return Drop(abandoned)
        if finished := [job_id for job_id, entry in self.running.items() if entry.steps_left == 0]:
            return Decode(finished[: self.decodes_at_once])
        if due := [job_id for job_id, entry in self.running.items() if entry.owes_preview]:
            return Preview(due[: self.decodes_at_once])
        if admitted := self._admit():
            return Admit(admitted)
        return Step(list(self.running)) if self.running else None

    def record(self, command: Command) -> None:
        """The workers have carried out this command. Its jobs may have been cancelled meanwhile."""
        for entry in (self.running[job_id] for job_id in command.ids if job_id in self.running):
            entry.steps_left -= isinstance(command, Step)
            entry.owes_preview = isinstance(command, Step) and entry.steps_done in entry.job.previews

    def _admit(self) -> list[Job]:
        tokens = sum(entry.job.tokens for entry in self.running.values())
        admitted = []
        for job in self.waiting.values():
            tokens += job.tokens
            if self.running and (tokens > self.token_budget or not self._may_join(job)):
                break  # nothing overtakes it, so a large job cannot starve
            self.running[job.id] = _Running(job, job.settings.num_inference_steps)
            admitted.append(job)
        for job in admitted:
            del self.waiting[job.id]
            self._waiting_work -= _work(job)
        return admitted

    def _may_join(self, job: Job) -> bool:
        return len(self.running) < self.max_jobs and self._loners.isdisjoint([job.id, next(iter(self.running))])


def _work(job: Job) -> int:
    return job.tokens * job.settings.num_inference_steps
