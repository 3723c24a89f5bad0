"""The record of open requests. A request leaves it exactly once: with a result, an error or a cancellation."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from impasto.errors import ImpastoError
from impasto.messages import Admit, Command, Decode, Done, Job, Step
from impasto.request import Output, Result

Progress = Callable[[int, int], None]  # steps done, steps in all; first called as the request leaves the queue
_PHASES = {Admit: "text_encode", Step: "denoise", Decode: "vae_decode"}


class Ticket(Future[Result]):
    """The answer to one request. Cancelling it stops the work."""

    def __init__(self, request_id: str) -> None:
        super().__init__()
        self.id = request_id


@dataclass
class Entry:
    ticket: Ticket
    jobs: list[Job]
    on_progress: Progress | None = None
    replica: int = -1
    submitted: float = field(default_factory=time.perf_counter)
    steps_done: int = 0
    durations: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    outputs: dict[str, Output] = field(default_factory=dict)

    @property
    def started(self) -> bool:
        return bool(self.durations)

    def report_progress(self) -> None:
        if self.on_progress:
            self.on_progress(self.steps_done, len(self.jobs) * self.jobs[0].settings.num_inference_steps)

    def fail(self, error: ImpastoError) -> None:
        with suppress(InvalidStateError):  # already settled, or cancelled from another thread
            self.ticket.set_exception(error)

    def deliver(self, job_id: str, output: Output, peak_memory_mb: float) -> None:
        self.outputs[job_id] = output
        if len(self.outputs) == len(self.jobs):
            outputs = [self.outputs[job.id] for job in self.jobs]
            with suppress(InvalidStateError):
                self.ticket.set_result(Result(outputs, self.replica, dict(self.durations), peak_memory_mb))


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._by_job: dict[str, Entry] = {}

    def open(self, entry: Entry) -> None:
        self.entries[entry.ticket.id] = entry
        self._by_job.update(dict.fromkeys((job.id for job in entry.jobs), entry))

    def close(self, entry: Entry) -> None:
        del self.entries[entry.ticket.id]
        for job in entry.jobs:
            del self._by_job[job.id]

    def begin(self, command: Command) -> None:
        if isinstance(command, Admit):
            for entry in self._entries_of([job.id for job in command.jobs]):
                entry.durations.setdefault("queue", time.perf_counter() - entry.submitted)
                entry.report_progress()

    def record(self, command: Command, seconds: float, answers: list[Done]) -> None:
        """Books a command that every rank has answered."""
        if phase := _PHASES.get(type(command)):
            ids = [job.id for job in command.jobs] if isinstance(command, Admit) else command.ids
            for entry in self._entries_of(ids):
                entry.durations[phase] += seconds
                if isinstance(command, Step):
                    entry.steps_done += sum(job.id in ids and job.id not in answers[0].unready for job in entry.jobs)
                    entry.report_progress()
        peak_memory_mb = max(answer.peak_memory_mb for answer in answers)
        for answer in answers:
            for job_id in answer.failures.keys() & self._by_job.keys():
                self._by_job[job_id].fail(answer.failures[job_id])
        for answer in answers:
            for job_id in answer.outputs.keys() & self._by_job.keys():
                self._by_job[job_id].deliver(job_id, answer.outputs[job_id], peak_memory_mb)

    def _entries_of(self, job_ids: list[str]) -> list[Entry]:
        entries = [self._by_job[job_id] for job_id in job_ids if job_id in self._by_job]
        return list({entry.ticket.id: entry for entry in entries}.values())
