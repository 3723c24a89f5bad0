"""Elastic replicas share one queue, and idle ones join a busy one for a step at a time.

Only a team's leader holds a job's state, so joining and parting cost nothing. A team is an aligned block of 2, 4, 8...
replicas: that keeps the communicators few, and neighbouring devices together.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from math import ceil

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.group_state import GroupState
from impasto.engine.ledger import Entry, Ledger
from impasto.engine.pending import Pending
from impasto.engine.placement import Placement
from impasto.engine.queue import Queue
from impasto.engine.replica import Replica
from impasto.engine.task import Task, urgency
from impasto.messages import MAIN_LANE, Assist, Command, Decode, Step, Synchronize, Team

_WORTH_A_TEAM = 0.95  # of the smaller team's time


def _blocks(index: int, others: Collection[int]) -> list[range]:
    """The aligned blocks around a replica, from itself alone upwards, as long as all the rest are among `others`."""
    blocks = []
    block = range(index, index + 1)
    while all(member == index or member in others for member in block):
        blocks.append(block)
        size = 2 * len(block)
        start = index - index % size
        block = range(start, start + size)
    return blocks


class ElasticPlacement(Placement):
    """One queue for all replicas, and a team for each command that is worth one."""

    def __init__(self, config: EngineConfig, costs: Costs, ledger: Ledger, replicas: dict[int, Replica]) -> None:
        super().__init__(config, costs, ledger, replicas)
        self._queue = Queue()

    def new_queue(self) -> Queue:
        return self._queue

    def assign(self, entry: Entry) -> None:
        failed_on = entry.blame.failed_on
        has_choice = any(each.state == "ready" and each.index != failed_on for each in self._replicas.values())
        for task in entry.unfinished:
            task.avoids = failed_on if has_choice else None
            self._rank(task, entry)
            self._queue.add(task)

    def commands(self, now: float, may_sleep: bool) -> Iterator[tuple[GroupState, Pending]]:
        ready = [each for each in self._replicas.values() if each.state == "ready"]
        idle = {each.index for each in ready if not each.scheduler.running}
        self._free_prefetched_jobs(idle)
        jobs = len(self._queue) + sum(len(each.scheduler.running) for each in ready)
        fair_share = ceil(jobs / max(len(ready), 1))

        chosen: list[tuple[Replica, Command]] = []
        unasked = list(self._replicas.values())
        while unasked:
            replica = self._next_to_ask(unasked, idle)
            unasked.remove(replica)
            vacancies = _vacancies(replica, fair_share, idle)
            others_idle = bool(idle) and not self._queue
            commands = list(replica.next_commands(now, may_sleep, vacancies, others_idle))
            chosen += [(replica, command) for command in commands]
            if commands or replica.scheduler.running:
                idle.discard(replica.index)

        spare = {index for index in idle if self._replicas[index].can_help}
        for replica, command in chosen:
            yield from self._with_helpers(replica, command, spare, now)
        for replica in self._replicas.values():
            if self._must_synchronize(replica):
                yield replica, replica.dispatch(Synchronize(), now)

    def _must_synchronize(self, replica: Replica) -> bool:
        """Whether to ask if its device has finished a team's work, which no next step will show."""
        if not replica.queued_with or replica.is_held or MAIN_LANE in replica.pending or replica.team_at_work:
            return False
        team = [replica, *(self._replicas[index] for index in replica.queued_with)]
        may_step_again = any(member.scheduler.running for member in team)
        return not may_step_again or any(member.is_leaving for member in team)

    def _withdraw(self, task: Task) -> Task:
        self._queue.remove(task.id)
        return super()._withdraw(task)

    def _free_prefetched_jobs(self, idle: set[int]) -> None:
        """Takes back what was encoded ahead for a replica that leaves, or for a busy one while another has nothing."""
        kept_for_busy: list[Task] = []
        for replica in self._replicas.values():
            if replica.is_leaving:
                for task in list(replica.scheduler.prefetched.values()):
                    self.requeue(task)
            elif replica.index not in idle:
                kept_for_busy += replica.scheduler.prefetched.values()
        lacking = len(idle) - (len(self._queue) - len(kept_for_busy))
        for task in sorted(kept_for_busy, key=urgency)[: max(lacking, 0)]:
            self.requeue(task)

    def _next_to_ask(self, unasked: list[Replica], idle: set[int]) -> Replica:
        """An idle replica before a busy one, and of those the one that could have the largest team."""
        if not self._queue:
            return unasked[-1]
        return max(unasked, key=lambda each: len(_blocks(each.index, idle)) if each.index in idle else 0)

    def _with_helpers(
        self, leader: Replica, command: Command, spare: set[int], now: float
    ) -> Iterator[tuple[GroupState, Pending]]:
        block = self._team_for(leader, command, spare)
        if len(block) == 1 or not isinstance(command, Step | Decode):
            yield leader, leader.dispatch(command, now)
            return
        team = Team(tuple(self._replicas[each].rendezvous for each in block), leader.index - block[0])
        at_work = set(block)
        led = leader.dispatch(replace(command, team=team), now, at_work)
        sent = {leader: led}
        for helper in (self._replicas[each] for each in block if each != leader.index):
            spare.remove(helper.index)
            sent[helper] = helper.dispatch(Assist(team), now, at_work)
            sent[helper].leader = led
        deadline = max(pending.deadline for pending in sent.values())  # all wait for what any device has queued
        for member, pending in sent.items():
            pending.deadline = deadline
            yield member, pending

    def _team_for(self, leader: Replica, command: Command, spare: set[int]) -> range:
        """The block that would do the command soonest. A suspect gets no helpers, which it might take down."""
        if spare and isinstance(command, Step):  # a helper joins once it has read the adapters
            stepping = leader.scheduler.tasks_of(command)
            spare = {index for index in spare if all(map(self._replicas[index].loras.has_all_of, stepping))}
        best, *larger = _blocks(leader.index, spare)
        main_lane_is_taken = MAIN_LANE in leader.pending or leader.team_at_work
        if not larger or main_lane_is_taken or not isinstance(command, Step | Decode):
            return best
        tasks = leader.scheduler.tasks_of(command)
        gives_only_latents = isinstance(command, Decode) and not tasks[0].job.decode
        if tasks[0].is_suspect or gives_only_latents:
            return best
        loads = [task.course for task in tasks]
        for block in larger:
            seconds = self._costs.expected(type(command), loads, len(block))
            if seconds < _WORTH_A_TEAM * self._costs.expected(type(command), loads, len(best)):
                best = block
        return best


def _vacancies(replica: Replica, fair_share: int, idle: set[int]) -> int:
    """How many more jobs a replica may take. A busy one leaves them to an idle one."""
    held = len(replica.scheduler.running)
    if replica.is_leaving or (held and idle):
        return 0
    return max(1, fair_share - held)
