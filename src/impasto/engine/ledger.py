"""The record of open requests. A request leaves it exactly once: with a result, an error or a cancellation."""

import logging
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from impasto.messages import Admit, Command, Decode, Job, Preview, Snapshot, Step
from impasto.request import Output, Result

logger = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # steps done, steps in all; first called as the request leaves the queue
OnPreview = Callable[[int, int, Output], None]  # which output, which of its previews, and the picture so far
_PHASES = {Admit: "text_encode", Step: "denoise", Decode: "vae_decode", Preview: "preview"}


class Ticket(Future[Result]):
    """The answer to one request. Cancelling it stops the work."""

    def __init__(self, request_id: str) -> None:
        super().__init__()
        self.id = request_id


@dataclass(eq=False)
class Entry:
    ticket: Ticket
    jobs: list[Job]
    on_progress: Progress | None = None
    on_preview: OnPreview | None = None
    replicas: set[int] = field(default_factory=set)  # that queue or hold its jobs; only elastic ones share a request
    submitted: float = 0.0
    suspect: bool = False  # it was there when something failed, so from now on its jobs run alone
    strikes: int = 0  # failures that it had to itself
    raised_in_company: bool = False
    struck_on: int | None = None  # the replica where it last failed
    overran: bool = False  # the watchdog has ended a command of its
    steps_done: int = 0
    durations: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    outputs: dict[str, Output] = field(default_factory=dict)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    previews_sent: Counter[str] = field(default_factory=Counter)

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if job.id not in self.outputs]

    def report_progress(self) -> None:
        try:
            if self.on_progress:
                self.on_progress(self.steps_done, len(self.jobs) * self.jobs[0].settings.num_inference_steps)
        except Exception:  # the caller's code, which must not take a replica down
            logger.exception("A progress callback failed, and is not called again")
            self.on_progress = None

    def report_preview(self, job_id: str, step: int, picture: Output) -> None:
        """A job that runs again after a failure repeats none."""
        index, job = next((index, job) for index, job in enumerate(self.jobs) if job.id == job_id)
        if self.on_preview and (number := job.previews.index(step)) >= self.previews_sent[job_id]:
            self.previews_sent[job_id] = number + 1
            try:
                self.on_preview(index, number, picture)
            except Exception:
                logger.exception("A preview callback failed, and is not called again")
                self.on_preview = None


class Ledger:
    """Its tables are OrderedDicts, whose first item is found at once however many have left before it."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, Entry] = OrderedDict()  # by arrival
        self.unstarted: OrderedDict[str, Entry] = OrderedDict()
        self.by_job: dict[str, Entry] = {}

    def open(self, entry: Entry) -> None:
        self.entries[entry.ticket.id] = self.unstarted[entry.ticket.id] = entry
        self.by_job.update(dict.fromkeys((job.id for job in entry.jobs), entry))

    def close(self, entry: Entry) -> None:
        del self.entries[entry.ticket.id]
        self.unstarted.pop(entry.ticket.id, None)
        for job in entry.jobs:
            del self.by_job[job.id]

    def begin(self, command: Command, now: float) -> None:
        if isinstance(command, Admit):
            for entry in self.entries_of(command.ids):
                self.unstarted.pop(entry.ticket.id, None)
                entry.durations.setdefault("queue", now - entry.submitted)
                entry.report_progress()

    def record(self, command: Command, seconds: float, unready: list[str]) -> None:
        """Books a command that every rank has answered."""
        if isinstance(command, Step):
            for job_id in command.without(unready).ids:
                if entry := self.by_job.get(job_id):
                    entry.steps_done += 1
        if phase := _PHASES.get(type(command)):
            for entry in self.entries_of(command.ids):
                entry.durations[phase] += seconds
                if isinstance(command, Step):
                    entry.report_progress()

    def entries_of(self, job_ids: Iterable[str]) -> list[Entry]:
        return list(dict.fromkeys(self.by_job[job_id] for job_id in job_ids if job_id in self.by_job))
