"""The record of open requests. A request leaves it exactly once: with a result, an error or a cancellation."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from impasto.engine.blame import Blame
from impasto.engine.stopwatch import Stopwatch
from impasto.engine.task import Task
from impasto.messages import Command, Job
from impasto.request import Output, Result
from impasto.tracing.tags import about
from impasto.tracing.trace import trace_for_ticket

logger = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # steps done, steps in all; first called as the request leaves the queue
OnPreview = Callable[[int, int, Output], None]  # which output, which of its previews, and the picture so far


class Ticket(Future[Result]):
    """The answer to one request. Cancelling it stops the work."""

    def __init__(self, request_id: str) -> None:
        super().__init__()
        self.id = request_id
        self.trace = trace_for_ticket(request_id)
        self.about = about(self.trace.tag)  # the `extra` of a log line about it, on any thread


class Entry:
    """One open request: a task for each of its jobs, and what it has made so far."""

    def __init__(
        self, ticket: Ticket, jobs: list[Job], on_progress: Progress | None = None, on_preview: OnPreview | None = None
    ) -> None:
        self.ticket = ticket
        self.jobs = jobs
        self.tasks = {job.id: Task.of(job) for job in jobs}  # each job's latest attempt
        self.outputs: dict[str, Output] = {}
        self.blame = Blame()
        self.submitted = 0.0
        self.stopwatch = Stopwatch(self.submitted)
        self.peak_memory_mb = 0.0
        self._on_progress = on_progress
        self._on_preview = on_preview
        self._steps_reported = -1
        self._previews_sent: Counter[str] = Counter()

    @property
    def unfinished(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.id not in self.outputs]

    @property
    def is_under_way(self) -> bool:
        return any(task.is_running for task in self.unfinished)

    @property
    def steps_done(self) -> int:
        return sum(task.course.steps_done for task in self.tasks.values())

    def mark_tasks(self) -> None:
        """Shows the schedulers what the request is blamed for."""
        for task in self.tasks.values():
            task.is_suspect = self.blame.is_suspect
            task.failed_on = self.blame.failed_on

    def report_progress(self, latest: Task) -> None:
        """Tells the caller of a new high mark, so steps that run again after a failure are not heard of twice.

        The jobs share their settings, so each takes as many steps as `latest`, whose course is the newest.
        """
        if self._on_progress is None or (steps_done := self.steps_done) <= self._steps_reported:
            return
        self._steps_reported = steps_done
        try:
            self._on_progress(self._steps_reported, len(self.jobs) * latest.course.steps)
        except Exception:  # the caller's code, which must not take a replica down
            logger.exception("A progress callback failed, and is not called again", extra=self.ticket.about)
            self._on_progress = None

    def report_preview(self, job_id: str, number: int, picture: Output) -> None:
        """Hands a preview to the caller, unless an earlier attempt has done so."""
        if self._on_preview is None or number < self._previews_sent[job_id]:
            return
        self._previews_sent[job_id] = number + 1
        try:
            self._on_preview(list(self.tasks).index(job_id), number, picture)
        except Exception:
            logger.exception("A preview callback failed, and is not called again", extra=self.ticket.about)
            self._on_preview = None


class Ledger:
    """The open requests. Its tables are OrderedDicts, whose first item is found at once however many have left."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, Entry] = OrderedDict()  # by arrival
        self.unstarted: OrderedDict[str, Entry] = OrderedDict()  # those that have never left the queue
        self.by_job: dict[str, Entry] = {}

    def open(self, entry: Entry, now: float) -> None:
        entry.submitted = now
        entry.stopwatch = Stopwatch(now)
        entry.ticket.trace.engine_changes = entry.stopwatch.changes
        self.entries[entry.ticket.id] = entry
        self.unstarted[entry.ticket.id] = entry
        self.by_job.update(dict.fromkeys(entry.tasks, entry))

    def close(self, entry: Entry) -> None:
        del self.entries[entry.ticket.id]
        self.unstarted.pop(entry.ticket.id, None)
        for job_id in entry.tasks:
            del self.by_job[job_id]

    def begin(self, command: Command, tasks: list[Task], now: float) -> None:
        """Books a command that has been sent. A request that is only encoded ahead of its turn stays in the queue."""
        for entry in self.entries_of(tasks):
            entry.stopwatch.begin(command, now)
        for task in tasks:
            entry = self.by_job[task.id]
            task.failures_before = entry.blame.failures
            if task.is_running and entry.ticket.id in self.unstarted:
                del self.unstarted[entry.ticket.id]
                entry.stopwatch.leave_queue(now)
                entry.report_progress(task)

    def end(self, command: Command, tasks: list[Task], now: float) -> None:
        """Books a command that has been answered, or lost."""
        for entry in self.entries_of(tasks):
            entry.stopwatch.end(command, now)

    def is_current(self, task: Task) -> bool:
        """Whether the task's request is open, and this is its job's latest attempt."""
        return task.id in self.by_job and self.by_job[task.id].tasks[task.id] is task

    def entries_of(self, tasks: Iterable[Task]) -> list[Entry]:
        """The open requests that these tasks belong to, each once."""
        return list({self.by_job[task.id]: None for task in tasks if task.id in self.by_job})
