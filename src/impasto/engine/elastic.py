"""Elastic replicas share one queue, and idle ones join a busy one for a step at a time.

Only a team's leader holds a job's state, so joining and parting cost nothing. A team is an aligned block of 2, 4, 8...
replicas: that keeps the communicators few, and neighbouring devices together.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from math import ceil

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.ledger import Entry
from impasto.engine.placement import Placement
from impasto.engine.queue import Queue, Task
from impasto.engine.replica import Replica
from impasto.messages import Assist, Command, Decode, Step, Team

_WORTH_A_TEAM = 0.95  # of the smaller team's time


def _blocks(index: int, others: Collection[int]) -> Iterator[range]:
    """The aligned blocks around a replica, from itself alone upwards, as long as all the rest are among `others`."""
    block = range(index, index + 1)
    while all(member == index or member in others for member in block):
        yield block
        size = 2 * len(block)
        block = range(start := index - index % size, start + size)


class ElasticPlacement(Placement):
    def __init__(self, config: EngineConfig, costs: Costs, replicas: dict[int, Replica]) -> None:
        super().__init__(config, costs, replicas)
        self._queue = Queue()

    def new_queue(self) -> Queue:
        return self._queue

    def assign(self, entry: Entry) -> None:
        has_choice = any(each.state == "ready" and each.index != entry.struck_on for each in self._replicas.values())
        for task in self._tasks(entry):
            task.shuns = entry.struck_on if has_choice else None
            self._queue.add(task)

    def unassign(self, entry: Entry) -> None:
        super().unassign(entry)
        for job in entry.jobs:
            self._queue.remove(job.id)

    def job_left(self, entry: Entry, replica: Replica, task: Task | None = None) -> None:
        if task is not None:
            task.job = replace(task.job, resume=entry.snapshots.get(task.job.id))
            self._queue.add(task)
        if not any(job.id in replica.scheduler.running for job in entry.jobs):
            entry.replicas.remove(replica.index)
            replica.requests.remove(entry.ticket.id)

    def commands(self, now: float, may_sleep: bool) -> Iterator[tuple[Replica, Command]]:
        ready = [each for each in self._replicas.values() if each.state == "ready"]
        idle = {each.index for each in ready if not each.scheduler.running}
        share = ceil((len(self._queue) + sum(len(each.scheduler.running) for each in ready)) / max(len(ready), 1))
        free = [each for each in self._replicas.values() if each.is_free]
        chosen: list[tuple[Replica, Command]] = []
        while free:
            replica = self._next_to_ask(free, idle)
            free.remove(replica)
            held = len(replica.scheduler.running)
            room = 0 if replica.leaving or (held and idle) else max(1, share - held)
            if command := replica.next_command(now, may_sleep, room, others_idle=bool(idle) and not self._queue):
                chosen.append((replica, command))
                idle.discard(replica.index)
        spare = {index for index in idle if self._replicas[index].is_free and not self._replicas[index].asleep}
        for replica, command in chosen:
            yield from self._with_helpers(replica, command, spare, now)

    def _next_to_ask(self, free: list[Replica], idle: set[int]) -> Replica:
        """An idle replica before a busy one, and of those the one that could have the largest team."""
        if not self._queue:
            return free[-1]
        return max(free, key=lambda each: each.index in idle and len([*_blocks(each.index, idle)]))

    def _with_helpers(
        self, leader: Replica, command: Command, spare: set[int], now: float
    ) -> Iterator[tuple[Replica, Command]]:
        block = self._team_for(leader, command, spare)
        if len(block) == 1 or not isinstance(command, Step | Decode):
            yield leader, leader.fly(command, now)
            return
        team, unanswered = Team(tuple(self._replicas[each].place for each in block), leader.index - block[0]), {*block}
        yield leader, leader.fly(replace(command, team=team), now, unanswered)
        for helper in (self._replicas[each] for each in block if each != leader.index):
            spare.remove(helper.index)
            yield helper, helper.fly(Assist(team), now, unanswered)
            helper.deadline = leader.deadline

    def _team_for(self, leader: Replica, command: Command, spare: set[int]) -> range:
        """A suspect gets no helpers, which it might take down."""
        best, *larger = _blocks(leader.index, spare)
        if not larger or not isinstance(command, Step | Decode):
            return best
        tasks = [leader.scheduler.running[job_id] for job_id in command.ids]
        if tasks[0].alone or not (isinstance(command, Step) or tasks[0].job.decode):
            return best
        jobs = [task.job for task in tasks]
        for block in larger:
            before, after = (self._costs.expected(type(command), jobs, len(each)) for each in (best, block))
            best = block if after < _WORTH_A_TEAM * before else best
        return best
