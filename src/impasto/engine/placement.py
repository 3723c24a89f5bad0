"""Which replica a request waits for. Here each has its own queue, and a request is routed as it arrives."""

from collections.abc import Iterator
from math import inf

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.group_state import GroupState
from impasto.engine.ledger import Entry, Ledger
from impasto.engine.pending import Pending
from impasto.engine.queue import Queue
from impasto.engine.replica import Replica
from impasto.engine.router import Router
from impasto.engine.task import Task

_PATIENCE = 10  # a request with no deadline is due after this many times its own length, so nothing starves
_PRIORITY_SECONDS = 3600  # what one level is worth


class Placement:
    def __init__(self, config: EngineConfig, costs: Costs, ledger: Ledger, replicas: dict[int, Replica]) -> None:
        self._config = config
        self._costs = costs
        self._ledger = ledger
        self._replicas = replicas
        self._router = Router(config.omni_lb_policy)

    def new_queue(self) -> Queue:
        return Queue()

    def assign(self, entry: Entry) -> None:
        """Puts a request's unfinished jobs in a queue. It does nothing while no replica is ready."""
        candidates = {index: each.scheduler for index, each in self._replicas.items() if each.state == "ready"}
        if not candidates:
            return
        if entry.blame.failed_on in candidates and len(candidates) > 1:  # a broken device always has the least work
            del candidates[entry.blame.failed_on]
        chosen = self._router.choose(candidates, [index for index in candidates if self._would_wait(entry, index)])
        for task in entry.unfinished:
            task.replica = chosen
            self._rank(task, entry)
            candidates[chosen].waiting.add(task)

    def unassign(self, entry: Entry) -> None:
        """Takes a request's unfinished jobs from wherever they are, and readies each for its next attempt."""
        for task in entry.unfinished:
            self._withdraw(task)

    def requeue(self, task: Task) -> None:
        """Puts one job back in the queue that it came from."""
        assert task.replica is not None
        queue = self._replicas[task.replica].scheduler.waiting
        next_attempt = self._withdraw(task)
        self._rank(next_attempt, self._ledger.by_job[task.id])
        queue.add(next_attempt)

    def commands(self, now: float, may_sleep: bool) -> Iterator[tuple[GroupState, Pending]]:
        """What to send, each already noted as pending."""
        for replica in self._replicas.values():
            for command in replica.next_commands(now, may_sleep):
                yield replica, replica.dispatch(command, now)

    def _would_wait(self, entry: Entry, index: int) -> bool:
        """Whether the replica owes an answer, or would have to read the request's adapters."""
        replica = self._replicas[index]
        return bool(replica.pending) or not all(map(replica.loras.has_all_of, entry.unfinished))

    def _withdraw(self, task: Task) -> Task:
        if task.replica is not None:
            self._replicas[task.replica].scheduler.cancel(task.id)
        next_attempt = task.next_attempt()
        self._ledger.by_job[task.id].tasks[task.id] = next_attempt
        return next_attempt

    def _rank(self, task: Task, entry: Entry) -> None:
        """Sets what a scheduler orders the task by."""
        task.is_suspect = entry.blame.is_suspect
        task.failed_on = entry.blame.failed_on
        task.seconds = self._costs.nominal(task.course, task.course.steps)
        arrival = max(entry.submitted, entry.blame.sent_back_at)
        if self._config.scheduling_policy == "fifo":
            task.due = arrival
            return
        slo_seconds = task.job.slo_seconds
        priority_shift = task.job.priority * _PRIORITY_SECONDS
        patience = _PATIENCE * task.seconds * len(entry.jobs)
        task.deadline = entry.submitted + (slo_seconds or inf)
        task.due_if_late = arrival + (slo_seconds or 0) + patience + priority_shift
        task.due = min(task.deadline + priority_shift, task.due_if_late)
