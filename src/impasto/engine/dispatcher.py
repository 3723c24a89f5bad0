"""Every decision of the engine: queues, routing, retries, blame and deadlines. It does no I/O, and is given its clock.

Its driver reports events, then calls `poll` and carries out the actions, and polls again at `deadline`.
"""

from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.engine.elastic import ElasticPlacement
from impasto.engine.ledger import Entry, Ledger
from impasto.engine.placement import Placement
from impasto.engine.replica import Flight, Replica
from impasto.engine.scaling import Scaler
from impasto.errors import (
    GenerationError,
    ImpastoError,
    NotFiniteError,
    RequestError,
    RequestTimeoutError,
    UnavailableError,
    WorkerLostError,
    one_line,
)
from impasto.messages import Command, Done, Drop, Ready, Save
from impasto.request import Result

_STRIKES = 2
_LATE_SECONDS = 1.0
_SECOND_CHANCE = 4  # times the watchdog's allowance, for a request that may only have been slower than expected


@dataclass(frozen=True)
class Start:
    """Answered by `started` or `lost`."""

    replica: int


@dataclass(frozen=True)
class Send:
    """Answered by `answered` or `lost`."""

    replica: int
    command: Command


@dataclass(frozen=True)
class Stop:
    """Answered by `stopped`, once the devices are free."""

    replica: int
    error: ImpastoError | None


Action = Start | Send | Stop


class Dispatcher:
    """An arrival, a step and an answer cost the same however long the queue is. Only a failure or a resize walks it."""

    def __init__(self, config: EngineConfig, clock: Callable[[], float], parameters: int, batches: bool = True) -> None:
        self.ledger = Ledger()
        self.replicas: dict[int, Replica] = {}
        self.scaler = Scaler(config)
        self.asleep = False  # as wanted; a request that was accepted all the same wakes its replica for a while
        self.on_command_done: Callable[[int, Flight, float], None] = lambda replica, flight, seconds: None
        self._config = config
        self._clock = clock
        self.ready: Ready | None = None  # what the workers are like, known once a replica has started
        self.costs = Costs(parameters)
        self._placement = (ElasticPlacement if config.elastic else Placement)(config, self.costs, self.replicas)
        self._new_replica = lambda index: Replica(index, config, self.costs, self._placement.new_queue(), batches)
        self._actions: list[Action] = []

    @property
    def deadline(self) -> float:
        return min(self._first_timeout(), self.scaler.deadline, *(each.deadline for each in self.replicas.values()))

    @property
    def hopeless(self) -> str | None:
        """Why no request should wait for a replica, if that is so."""
        staying = [replica for replica in self.replicas.values() if not replica.leaving]
        if staying and all(replica.hopeless for replica in staying):
            return f"the workers could not be restarted: {staying[0].last_error}"
        return None

    @property
    def weights_have_moved(self) -> bool:
        if self.asleep:
            return all(each.asleep or each.phase == "down" for each in self.replicas.values())
        return not any(each.asleep for each in self.replicas.values())

    def seconds_until_room(self) -> float:
        """Until a request is next expected to end. Any thread may ask."""
        ends = [replica.next_finish for replica in list(self.replicas.values()) if replica.requests]
        return min(ends, default=0.0) - self._clock()

    def accept(self, entry: Entry) -> None:
        entry.submitted = self._clock()
        self.ledger.open(entry)
        self._placement.assign(entry)

    def withdraw(self, request_id: str) -> None:
        """The one way out of the ledger."""
        if entry := self.ledger.entries.get(request_id):
            self._placement.unassign(entry)
            self.ledger.close(entry)

    def fail_all(self, reason: str) -> None:
        for entry in list(self.ledger.entries.values()):
            self._settle(entry, UnavailableError(reason))

    def started(self, index: int, ready: Ready) -> None:
        self.ready = ready
        if self.replicas[index].phase == "starting":
            self.costs.calibrate(ready)
            self.replicas[index].started(ready, self._clock())
            self._deal()

    def answered(self, index: int, answers: list[Done]) -> None:
        replica, now = self.replicas[index], self._clock()
        if replica.phase != "ready":
            return
        flight = replica.answered(answers, now)
        self.ledger.record(flight.command, now - flight.sent, answers[0].unready)
        self.on_command_done(index, flight, now - flight.sent)
        self._take_work_in_progress(replica, flight.command, answers)
        failures = {job_id: error for answer in answers for job_id, error in answer.failures.items()}
        outputs = {job_id: output for answer in answers for job_id, output in answer.outputs.items()}
        for job_id in [each for each in outputs if each not in failures]:  # no rank's success hides another's failure
            if replica.scheduler.running.pop(job_id, None):  # or else it has been cancelled, or queued again
                entry = self.ledger.by_job[job_id]
                entry.outputs[job_id] = outputs[job_id]
                entry.snapshots.pop(job_id, None)
                self._placement.job_left(entry, replica)
                if len(entry.outputs) == len(entry.jobs):
                    ordered = [entry.outputs[job.id] for job in entry.jobs]
                    peak_memory_mb = max(answer.peak_memory_mb for answer in answers)
                    self._settle(entry, Result(ordered, index, dict(entry.durations), peak_memory_mb))
        failed = {self.ledger.by_job[each]: error for each, error in failures.items() if each in self.ledger.by_job}
        for entry, error in failed.items():
            if isinstance(error, RequestError | NotFiniteError):  # a second try would end alike
                self._settle(entry, error)
            else:
                self._blame(entry, index, error, alone=True)
        if any(entry.ticket.id in self.ledger.entries for entry in failed):
            self._deal()

    def lost(self, index: int, error: ImpastoError) -> None:
        replica = self.replicas[index]
        if replica.phase not in ("starting", "ready"):
            return
        stuck = [self.replicas[each] for each in sorted(replica.unanswered - {index})] if replica.flight else []
        for member in (replica, *stuck):  # the rest of its team waits for it inside a collective
            command = member.flight.command if member.flight else Drop([])
            alone = not stuck and len({*command.ids, *member.scheduler.running}) == 1
            for entry in [] if isinstance(command, Drop) else self.ledger.entries_of(command.ids):
                self._blame(entry, member.index, error, alone)
            for request_id in list(member.requests):
                self._requeue(self.ledger.entries[request_id])
            self._stop(member, error)
        self._deal()

    def stopped(self, index: int) -> None:
        self.replicas[index].stopped(self._clock())

    def poll(self) -> list[Action]:
        now = self._clock()
        while self._first_timeout() <= now:
            error = RequestTimeoutError(f"not finished within {self._config.request_timeout:g} s (request_timeout)")
            self._settle(next(iter(self.ledger.entries.values())), error)
        for replica in self.replicas.values():
            if replica.phase != "down" and replica.deadline <= now:
                self._overdue(replica, now)
        self._resize()
        for replica in self.replicas.values():
            if replica.phase == "down" and replica.deadline <= now:
                replica.start(now)
                self._actions.append(Start(replica.index))
        for replica, command in self._placement.commands(now, may_sleep=self.asleep and not self.ledger.entries):
            for entry in [] if isinstance(command, Drop) else self.ledger.entries_of(command.ids):
                self._placement.bind(entry, replica)
            if any(entry.overran for entry in self.ledger.entries_of(command.ids)):
                replica.deadline = now + _SECOND_CHANCE * (replica.deadline - now)
            self.ledger.begin(command, now)
            self._actions.append(Send(replica.index, command))
        if self.ledger.entries and (reason := self.hopeless):
            self.fail_all(reason)
        oldest = next(iter(self.ledger.unstarted.values()), None)
        self.scaler.update(self.replicas.values(), oldest.submitted if oldest else inf, now)
        actions, self._actions = self._actions, []
        return actions

    def _take_work_in_progress(self, replica: Replica, command: Command, answers: list[Done]) -> None:
        held = replica.scheduler.running
        for answer in answers:
            for job_id in answer.previews.keys() & held:
                self.ledger.by_job[job_id].report_preview(job_id, held[job_id].steps_done, answer.previews[job_id])
            for job_id in answer.snapshots.keys() & held:
                self.ledger.by_job[job_id].snapshots[job_id] = answer.snapshots[job_id]
        if isinstance(command, Save) and command.leave:
            for job_id in held.keys() & command.ids:
                self._placement.job_left(self.ledger.by_job[job_id], replica, held.pop(job_id))

    def _first_timeout(self) -> float:
        oldest = next(iter(self.ledger.entries.values()), None)
        return oldest.submitted + (self._config.request_timeout or inf) if oldest else inf

    def _overdue(self, replica: Replica, now: float) -> None:
        if now - replica.deadline > _LATE_SECONDS:  # this process was itself suspended, and the answer may lie unread
            replica.deadline = now + _LATE_SECONDS
            return
        if replica.flight:
            for entry in self.ledger.entries_of(replica.flight.command.ids):
                entry.overran = True
            silence = f"gave no answer for {now - replica.flight.sent:.0f} s (watchdog_timeout)"
        else:
            silence = f"did not start within {self._config.startup_timeout:g} s (startup_timeout)"
        self.lost(replica.index, WorkerLostError(f"replica {replica.index} {silence}"))

    def _blame(self, entry: Entry, replica: int, error: ImpastoError, alone: bool) -> None:
        """Only a failure that a request has to itself can end it. A silent loss in company may be anyone's doing."""
        entry.suspect = True
        raised = not isinstance(error, WorkerLostError)
        entry.strikes += alone
        entry.raised_in_company |= raised and not alone
        if alone or raised:
            entry.struck_on = replica
        if alone and entry.strikes + (raised and entry.raised_in_company) >= _STRIKES:
            self._settle(entry, GenerationError(f"the request failed twice: {one_line(error)}"))
        else:
            self._requeue(entry)

    def _resize(self) -> None:
        """Replicas that are not serving are the first to leave, and those that are leaving the first to be kept."""
        staying = [replica for replica in self.replicas.values() if not replica.leaving]
        draining = any(replica.state == "draining" for replica in self.replicas.values())
        if len(staying) != self.scaler.wanted or (draining and any(each.phase != "ready" for each in staying)):
            for _ in range(self.scaler.wanted - len(self.replicas)):
                index = next(index for index in count() if index not in self.replicas)
                self.replicas[index] = self._new_replica(index)
            ranked = sorted(self.replicas.values(), key=lambda each: (each.phase != "ready", each.index))
            for position, replica in enumerate(ranked):
                replica.leaving = position >= self.scaler.wanted
            self._deal()
        for replica in [replica for replica in self.replicas.values() if replica.leaving]:
            if replica.phase == "down":
                del self.replicas[replica.index]
            elif replica.phase != "stopping" and replica.idle:
                self._stop(replica, None)
                self._deal()  # a job that shuns the replicas that stay has been waiting for this one

    def _stop(self, replica: Replica, error: ImpastoError | None) -> None:
        replica.stop(error, self._clock())
        self._actions.append(Stop(replica.index, error))

    def _deal(self) -> None:
        """Shares out afresh, oldest first, every request that is not under way."""
        running = [job_id for replica in self.replicas.values() for job_id in replica.scheduler.running]
        under_way = set(self.ledger.entries_of(running))
        waiting = [entry for entry in self.ledger.entries.values() if entry not in under_way]
        for entry in waiting:
            self._placement.unassign(entry)
        for entry in waiting:
            self._placement.assign(entry)

    def _requeue(self, entry: Entry) -> None:
        """Its finished pictures are kept. At the next deal the others go on from a snapshot, or from their noise."""
        self._placement.unassign(entry)
        saved = sum(snapshot.steps_done for snapshot in entry.snapshots.values())
        entry.steps_done = len(entry.outputs) * entry.jobs[0].settings.num_inference_steps + saved

    def _settle(self, entry: Entry, answer: Result | ImpastoError) -> None:
        self.withdraw(entry.ticket.id)
        with suppress(InvalidStateError):  # cancelled from another thread
            if isinstance(answer, Result):
                entry.ticket.set_result(answer)
            else:
                entry.ticket.set_exception(answer)
