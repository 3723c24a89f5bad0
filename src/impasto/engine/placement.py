"""Which replica a request waits for. Here each has its own queue, and a request is routed as it arrives."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.ledger import Entry
from impasto.engine.queue import Queue, Task
from impasto.engine.replica import Replica
from impasto.engine.router import Router
from impasto.messages import Command

_PATIENCE = 10  # a request with no deadline is due after this many times its own length, so nothing starves
_PRIORITY_SECONDS = 3600  # what one level is worth


class Placement:
    def __init__(self, config: EngineConfig, costs: Costs, replicas: dict[int, Replica]) -> None:
        self._config, self._costs, self._replicas = config, costs, replicas
        self._router = Router(config.omni_lb_policy)

    def new_queue(self) -> Queue:
        return Queue()

    def assign(self, entry: Entry) -> None:
        """Does nothing while no replica is ready."""
        if candidates := {index: each.scheduler for index, each in self._replicas.items() if each.state == "ready"}:
            if entry.struck_on in candidates and len(candidates) > 1:  # a broken device always has the least work
                del candidates[entry.struck_on]
            busy = [index for index in candidates if self._replicas[index].flight]
            replica = self._replicas[self._router.choose(candidates, busy)]
            self.bind(entry, replica)
            for task in self._tasks(entry):
                replica.scheduler.waiting.add(task)

    def unassign(self, entry: Entry) -> None:
        while entry.replicas:
            replica = self._replicas[entry.replicas.pop()]
            replica.requests.remove(entry.ticket.id)
            for job in entry.jobs:
                replica.scheduler.cancel(job.id)

    def bind(self, entry: Entry, replica: Replica) -> None:
        entry.replicas.add(replica.index)
        replica.requests.add(entry.ticket.id)

    def job_left(self, entry: Entry, replica: Replica, task: Task | None = None) -> None:
        """The workers have let go of one of its jobs: a finished one, or `task`, which another replica will take."""

    def commands(self, now: float, may_sleep: bool) -> Iterator[tuple[Replica, Command]]:
        """Each is already its replica's flight."""
        for replica in self._replicas.values():
            if replica.is_free and (command := replica.next_command(now, may_sleep)):
                yield replica, replica.fly(command, now)

    def _tasks(self, entry: Entry) -> Iterator[Task]:
        first = entry.jobs[0]
        seconds, slo, priority = self._costs.nominal(first), first.slo_seconds, first.priority
        if self._config.scheduling_policy == "fifo":
            due, deadline, unhurried = entry.submitted, inf, inf
        else:
            deadline, shift = entry.submitted + (slo or inf), priority * _PRIORITY_SECONDS
            unhurried = entry.submitted + (slo or 0) + _PATIENCE * seconds * len(entry.jobs) + shift
            due = min(deadline + shift, unhurried)
        for job in entry.unfinished:
            snapshot = entry.snapshots.get(job.id)
            steps_done = snapshot.steps_done if snapshot else 0
            job = replace(job, resume=snapshot) if snapshot else job
            yield Task(job, seconds, due, deadline, unhurried, entry.suspect, steps_done=steps_done)
