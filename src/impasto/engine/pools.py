"""Workers that encode or decode for all replicas, on devices of their own.

They hold nothing between commands: a job's data passes through the engine, so any of them can take any job.
"""

from collections.abc import Iterable, Iterator

from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.engine.group_state import GroupState
from impasto.engine.pending import Pending
from impasto.engine.replica import Replica
from impasto.engine.scheduler import handoffs_of
from impasto.engine.task import Task, urgency
from impasto.messages import Command, Decode, Done, Drop, Encode, Preview, Sleep, Wake


class PoolWorker(GroupState):
    """One worker of a pool."""

    has_just_dropped = False  # which shows that it lives, so that it may be given a suspect

    def answered(self, answers: list[Done], now: float) -> Pending:
        pending = super().answered(answers, now)
        self.has_just_dropped = pending.kind is Drop
        return pending


class Pools:
    """Gives each free worker the most urgent job that needs its stage, one job at a time."""

    def __init__(self, config: EngineConfig, costs: Costs, replicas: dict[int, Replica]) -> None:
        indices = [index for index, spec in enumerate(config.groups) if not spec.is_replica]
        self.workers = {index: PoolWorker(index, config, costs) for index in indices}
        self.encoders = [worker for worker in self.workers.values() if Stage.ENCODE in worker.spec.stages]
        self._replicas = replicas

    def commands(self, now: float, may_sleep: bool) -> Iterator[tuple[GroupState, Pending]]:
        """What to send, each already noted as pending."""
        for worker in self.workers.values():
            if not worker.takes_commands:
                continue
            if worker.is_asleep or may_sleep:
                if worker.is_asleep != may_sleep and not worker.pending:
                    yield worker, worker.send(Sleep() if may_sleep else Wake(), [], now)
                continue
            for stage in (Stage.DECODE, Stage.ENCODE):
                if pending := self._give_work(worker, stage, now):
                    yield worker, pending
            worker.has_just_dropped = False

    def _give_work(self, worker: PoolWorker, stage: Stage, now: float) -> Pending | None:
        if stage not in worker.spec.stages or not worker.is_free(stage) or worker.works_on_a_suspect:
            return None
        # A suspect of either stage must find the worker empty in the end, so nothing overtakes it.
        stages = sorted(worker.spec.stages)
        wanted = [(task, replica) for each in stages for task, replica in self._wanting(each, now)]
        allowed = [(task, replica) for task, replica in wanted if self._may_take(worker, task)]
        suspects = [(task, replica) for task, replica in allowed if task.is_suspect]
        candidates = [(task, replica) for task, replica in suspects or allowed if _needed_stage(task) is stage]
        if not candidates:
            return None
        task, replica = min(candidates, key=lambda pair: (not pair[0].is_running, urgency(pair[0])))
        if task.is_suspect and worker.pending:
            return None
        if task.is_suspect and not worker.has_just_dropped:
            return worker.send(Drop([]), [], now)  # it may have died unnoticed, and the suspect would be blamed
        replica.scheduler.reserve(task)
        return worker.send(_command_for(task), [task], now)

    def _wanting(self, stage: Stage, now: float) -> Iterator[tuple[Task, Replica]]:
        for replica in self._replicas.values():
            tasks: Iterable[Task]
            if stage is Stage.ENCODE:
                tasks = replica.scheduler.to_encode(now, replica.may_prefetch)
            else:
                tasks = (task for task in replica.scheduler.running.values() if task.can_decode or task.can_preview)
            yield from ((task, replica) for task in tasks)

    def _may_take(self, worker: PoolWorker, task: Task) -> bool:
        has_earlier_attempt = any(task.id in pending.command.ids for pending in worker.pending.values())
        has_loras = _needed_stage(task) is Stage.DECODE or worker.loras.has_all_of(task)
        return has_loras and not has_earlier_attempt and not self._avoids(task, worker)

    def _avoids(self, task: Task, worker: PoolWorker) -> bool:
        """Whether the task last failed on this worker, and another could take it."""
        if task.failed_on != worker.index:
            return False
        others = (other for other in self.workers.values() if other is not worker and other.state == "ready")
        return any(_needed_stage(task) in other.spec.stages for other in others)


def _needed_stage(task: Task) -> Stage:
    return Stage.ENCODE if task.course.stage is Stage.ENCODE else Stage.DECODE


def _command_for(task: Task) -> Command:
    if task.can_encode:
        return Encode([task.job])
    if task.can_decode:
        return Decode([task.id], handoffs=handoffs_of([task]))
    return Preview([task.id], handoffs_of([task]))
