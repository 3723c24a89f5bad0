"""Decides which adapters each group of workers reads, keeps and frees. It does no I/O, and is given the time.

A read runs beside the lanes, and only the jobs that need it wait. They stay in their queue, where others pass them.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from math import inf

from impasto.catalog.lora import Lora, LoraFiles
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.engine.actions import Send
from impasto.engine.group_state import GroupState
from impasto.engine.ledger import Entry, Ledger
from impasto.engine.pools import Pools
from impasto.engine.replica import Replica
from impasto.engine.task import Task
from impasto.errors import GenerationError, ImpastoError, RequestError, RequestTimeoutError
from impasto.messages import LORA_LANE, Done, FreeLora, ReadLora
from impasto.promise import promise

logger = logging.getLogger(__name__)

_READS_AT_ONCE = 4  # in one group. Each has a whole adapter in the host's memory, on every rank
_READ_TIMEOUTS = 10  # times `watchdog_timeout` that a read may take
_FATAL_LOSSES = 3  # of workers that were reading one adapter, after which it is taken to be the cause

Settle = Callable[[Entry, ImpastoError], None]


class LoraLoading:
    """Brings each group's `LoraCache` in line with its next jobs, the pinned adapters and those being added."""

    def __init__(
        self, config: EngineConfig, ledger: Ledger, replicas: dict[int, Replica], pools: Pools, settle: Settle
    ) -> None:
        self.pinned: dict[LoraFiles, Lora] = {}
        self._config = config
        self._ledger = ledger
        self._replicas = replicas
        self._encoders = pools.encoders
        self._settle = settle
        self._read_seconds = _READ_TIMEOUTS * config.watchdog_timeout or config.startup_timeout
        self._callers: dict[Future[None], Lora] = {}  # who wait until every group holds an adapter
        self._removed: set[LoraFiles] = set()  # freed as soon as no job needs them
        self._losses: Counter[LoraFiles] = Counter()
        self._frees: list[Send] = []
        self._is_in_use = False  # so that an engine without adapters pays nothing

    @property
    def deadline(self) -> float:
        return min([group.loras.deadline for group in self._groups], default=inf) if self._is_in_use else inf

    @property
    def has_callers(self) -> bool:
        return bool(self._callers)

    @property
    def loaded(self) -> set[LoraFiles]:
        """The adapters that some group holds."""
        return {files for group in self._groups for files in group.loras.held}

    def note_request(self, entry: Entry) -> None:
        for lora in entry.jobs[0].settings.loras:
            self._removed.discard(lora.files)
            self._is_in_use = True

    def load(self, lora: Lora) -> Future[None]:
        """A future that is done when every ready group holds the adapter, and fails if one cannot read it."""
        loaded: Future[None] = promise()
        self._callers[loaded] = lora
        self._removed.discard(lora.files)
        self._is_in_use = True
        return loaded

    def pin(self, loras: Iterable[Lora]) -> None:
        """Keeps these, and no others, in every group that is awake."""
        self.pinned = {lora.files: lora for lora in loras}
        self._is_in_use |= bool(self.pinned)

    def remove(self, lora: Lora) -> None:
        self._removed.add(lora.files)

    def is_removed(self, lora: Lora) -> bool:
        """Whether it has been removed since it was last asked for."""
        return lora.files in self._removed

    def fail_callers(self, error: ImpastoError) -> None:
        for caller in self._take_callers(lambda lora: True):
            caller.set_exception(error)

    def answered(self, group: GroupState, answers: list[Done]) -> None:
        """Takes in every rank's answer to a ReadLora."""
        assert answers[0].read is not None
        if (lora := group.loras.lora_of(answers[0].read)) is None:
            return
        self._losses.pop(lora.files, None)
        if problem := next((answer.read_error for answer in answers if answer.read_error), None):
            self._give_up(group, lora, RequestError, problem)
        else:
            group.loras.note_read(lora.files)

    def lost(self, group: GroupState) -> None:
        """Blames the reads of a group that has failed. An adapter that ends its reader must not do so for ever."""
        for files, reading in list(group.loras.reading.items()):
            self._losses[files] += 1
            if self._losses[files] >= _FATAL_LOSSES:
                problem = f"cannot be read: the workers were lost {_FATAL_LOSSES} times while they read it"
                self._fail(group, reading.command.lora, GenerationError, problem)

    def end_what_is_overdue(self, now: float) -> None:
        """Fails those who wait for a read that hangs. Its thread holds up nothing else, so the workers go on."""
        for group in self._groups if self._is_in_use else ():
            for reading in list(group.loras.reading.values()):
                if reading.deadline <= now:
                    problem = f"was not read within {self._read_seconds:g} s"
                    self._give_up(group, reading.command.lora, RequestTimeoutError, problem)

    def commands(self, now: float, may_sleep: bool) -> list[Send]:
        """What to send. Call it after the schedulers have chosen, so that nothing is freed under a job."""
        if not self._is_in_use:
            return []
        ready = [group for group in self._groups if group.phase == "ready"]
        sends = [send for send in self._frees if any(group.index == send.group for group in ready)]
        self._frees = []
        for group in ready:
            commands: Iterator[ReadLora | FreeLora]
            if may_sleep or not group.is_awake:
                commands = map(group.loras.free, [*group.loras.held, *group.loras.reading])
            else:
                commands = self._commands_for(group, now)
            sends += [Send(group.index, LORA_LANE, command) for command in commands]
        self._answer_callers([group for group in ready if group.state == "ready"])
        if self._removed and not self._ledger.entries:
            self._removed &= self.loaded
        return sends

    @property
    def _groups(self) -> list[GroupState]:
        """The groups that use adapters. A decoder does not."""
        return [*self._replicas.values(), *self._encoders]

    def _commands_for(self, group: GroupState, now: float) -> Iterator[ReadLora | FreeLora]:
        cache = group.loras
        tasks = [task for task in self._tasks_for(group) if task.loras and not task.is_denoised]
        awaited = [task.loras for task in tasks if not self._is_left_to_a_peer(task, group)]
        awaited += [{lora.files: lora} for lora in self._callers.values()]
        offered = [self.pinned, *(task.loras for task in self._tasks_to_help_with(group))]
        used = {files: None for loras in (*awaited, *offered, *(task.loras for task in tasks)) for files in loras}
        cache.note_used(used)
        cache.failed.intersection_update(used)
        yield from map(cache.free, self._to_free(group, used))
        if _runs_a_suspect(group):  # a crash would be laid at its door
            return
        harmless = ({key: lora for key, lora in loras.items() if self._is_promising(key, group)} for loras in offered)
        for loras in (*awaited, *harmless):
            # One at a time for each, so that a job whose reads hang leaves room for others.
            missing = [lora for files, lora in loras.items() if files not in cache.held]
            is_under_way = any(lora.files in cache.reading for lora in missing)
            if missing and not is_under_way and len(cache.reading) < _READS_AT_ONCE:
                yield cache.read(missing[0], now + self._read_seconds)

    def _is_promising(self, files: LoraFiles, group: GroupState) -> bool:
        return files not in group.loras.failed and self._losses[files] < _FATAL_LOSSES

    def _to_free(self, group: GroupState, used: dict[LoraFiles, None]) -> list[LoraFiles]:
        """Of the adapters that nobody uses: those that were removed, and the oldest of those that are too many."""
        cache = group.loras
        removed = [files for files in self._removed - used.keys() if files in cache.held or files in cache.reading]
        counted = [files for files in cache.held if files not in self.pinned and files not in removed]
        excess = max(0, len(counted) - self._config.kept_loras)
        return removed + [files for files in counted if files not in used][:excess]

    def _tasks_for(self, group: GroupState) -> Iterator[Task]:
        """The jobs that the group works on, or will soon; the most urgent first."""
        for pending in group.pending.values():
            yield from (pending.leader or pending).tasks
        if isinstance(group, Replica):
            yield from group.scheduler.running.values()
            yield from group.scheduler.prefetched.values()
            yield from group.scheduler.upcoming(_READS_AT_ONCE)
            return
        for replica in self._replicas.values():
            yield from (task for task in self._tasks_for(replica) if task.course.stage is Stage.ENCODE)

    def _tasks_to_help_with(self, group: GroupState) -> Iterator[Task]:
        """The jobs whose teams an idle elastic replica could join, if it had their adapters."""
        if self._config.elastic and isinstance(group, Replica) and not group.scheduler.running:
            for replica in self._replicas.values():
                yield from (task for task in replica.scheduler.running.values() if not task.is_denoised)

    def _is_left_to_a_peer(self, task: Task, group: GroupState) -> bool:
        """Whether the group has failed to read the task's adapters, and another that may take the task holds them."""
        if group.loras.failed.isdisjoint(task.loras):
            return False
        peers: Iterable[GroupState] = self._encoders
        if isinstance(group, Replica):
            peers = [each for each in self._replicas.values() if task.replica in (None, each.index)]
        others = (peer for peer in peers if peer.state == "ready" and peer.index != task.failed_on)
        return any(peer.loras.has_all_of(task) for peer in others)

    def _give_up(self, group: GroupState, lora: Lora, kind: type[ImpastoError], problem: str) -> None:
        self._frees.append(Send(group.index, LORA_LANE, group.loras.free(lora.files)))  # some rank may have it
        self._fail(group, lora, kind, problem)

    def _fail(self, group: GroupState, lora: Lora, kind: type[ImpastoError], problem: str) -> None:
        """Answers all who wait for this group to read the adapter, each under the name that they gave it."""
        logger.warning("%s: the LoRA %.200r %s", group.spec.title, lora.name, problem)
        group.loras.failed.add(lora.files)
        for entry in list(self._ledger.entries.values()):
            if task := next((task for task in entry.unfinished if self._waits_for(task, group, lora)), None):
                self._settle(entry, _error(kind, task.loras[lora.files], problem))
        for caller, asked in self._take_callers(lambda asked: asked.files == lora.files).items():
            caller.set_exception(_error(kind, asked, problem))

    def _waits_for(self, task: Task, group: GroupState, lora: Lora) -> bool:
        if lora.files not in task.loras or not task.can_encode or self._is_left_to_a_peer(task, group):
            return False
        return not isinstance(group, Replica) or group.scheduler.may_have(task)

    def _answer_callers(self, ready: list[GroupState]) -> None:
        stages = {stage for group in ready for stage in group.spec.stages}
        if self._callers and stages >= {Stage.ENCODE, Stage.DENOISE}:
            for caller in self._take_callers(lambda lora: all(lora.files in group.loras.held for group in ready)):
                caller.set_result(None)

    def _take_callers(self, is_due: Callable[[Lora], bool]) -> dict[Future[None], Lora]:
        due = {caller: lora for caller, lora in self._callers.items() if is_due(lora)}
        self._callers = {caller: lora for caller, lora in self._callers.items() if caller not in due}
        return due


def _runs_a_suspect(group: GroupState) -> bool:
    """Whether a request that may bring the workers down has them to itself, or is about to."""
    if isinstance(group, Replica):
        return group.scheduler.is_kept_for_a_suspect
    return group.works_on_a_suspect


def _error(kind: type[ImpastoError], lora: Lora, problem: str) -> ImpastoError:
    message = f"the LoRA {lora.name!r:.200} {problem}"
    return RequestError(message, param="lora") if kind is RequestError else kind(message)
