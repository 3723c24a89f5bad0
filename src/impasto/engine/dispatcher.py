"""Every decision of the engine: queues, routing, retries, blame and deadlines. It does no I/O, and is given its clock.

Its driver reports events, then calls `poll` and carries out the actions, and polls again at `deadline`.
"""

import logging
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from math import inf

from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.engine.actions import Action, Send, Start, Stop
from impasto.engine.blame import Failure, Point
from impasto.engine.costs import Costs
from impasto.engine.elastic import ElasticPlacement
from impasto.engine.group_state import GroupState
from impasto.engine.health import why_hopeless, why_not_ready
from impasto.engine.ledger import Entry, Ledger
from impasto.engine.lora_loading import LoraLoading
from impasto.engine.pending import Pending
from impasto.engine.placement import Placement
from impasto.engine.pools import Pools
from impasto.engine.profiles import Profiles
from impasto.engine.replica import Replica
from impasto.engine.scaling import Scaler
from impasto.engine.sleep import ASLEEP, SleepSwitch
from impasto.engine.task import Task
from impasto.errors import (
    GenerationError,
    ImpastoError,
    NotFiniteError,
    RequestError,
    RequestTimeoutError,
    UnavailableError,
    WorkerFaultError,
    WorkerLostError,
    one_line,
)
from impasto.executors.answers import merged_done
from impasto.messages import Admit, Decode, Done, Encode, Preview, Ready, Save, Step
from impasto.request import Output, Result

logger = logging.getLogger(__name__)

_LATE_SECONDS = 1.0
_SECOND_CHANCE = 4  # times the watchdog's allowance, for a request that may only have been slower than expected


class Dispatcher:
    """The engine's state, changed by events. Only a failure or a resize walks the queue."""

    def __init__(self, config: EngineConfig, clock: Callable[[], float], parameters: int, batches: bool = True) -> None:
        self.ledger = Ledger()
        self.costs = Costs(parameters)
        self.replicas: dict[int, Replica] = {}
        self.pools = Pools(config, self.costs, self.replicas)
        self.loras = LoraLoading(config, self.ledger, self.replicas, self.pools, self._settle)
        self.scaler = Scaler(config)
        self.profiles = Profiles(config.profiler_config)
        self.sleep = SleepSwitch()
        self.ready: Ready | None = None  # what the replicas are like, known once one has started
        self.on_command_done: Callable[[GroupState, Pending, float], None] = lambda group, pending, now: None
        self._config = config
        self._clock = clock
        self._batches = batches
        placement = ElasticPlacement if config.elastic else Placement
        self._placement = placement(config, self.costs, self.ledger, self.replicas)
        self._actions: list[Action] = []

    @property
    def groups(self) -> dict[int, GroupState]:
        """The replicas and the pools' workers, by their places in `config.groups`."""
        return {**self.replicas, **self.pools.workers}

    @property
    def deadline(self) -> float:
        deadlines = [group.deadline for group in self.groups.values() if not self._stays_down(group)]
        return min(self._first_timeout(), self.scaler.deadline, self.loras.deadline, *deadlines)

    @property
    def trouble(self) -> str | None:
        """Why a request cannot run right now, or None if it can."""
        return ASLEEP if self.sleep.is_on else why_not_ready(self.groups.values())

    @property
    def hopeless(self) -> str | None:
        return why_hopeless(self.groups.values())

    def seconds_to_next_finish(self) -> float:
        """How soon a request is next expected to end. Any thread may ask."""
        ends = [replica.next_finish for replica in list(self.replicas.values()) if replica.scheduler.running]
        return min(ends, default=0.0) - self._clock()

    def accept(self, entry: Entry) -> None:
        self.ledger.open(entry, self._clock())
        self.loras.note_request(entry)
        self._placement.assign(entry)
        self._refuse_if_too_costly(entry)  # it may have been prepared before the workers had reported

    def withdraw(self, request_id: str) -> None:
        """Removes a request. This is the one way out of the ledger."""
        if entry := self.ledger.entries.get(request_id):
            self._placement.unassign(entry)
            self.ledger.close(entry)
            for group in self.groups.values():
                group.abandon(self.ledger.by_job, self._clock())

    def fail_all(self, reason: str) -> None:
        for entry in list(self.ledger.entries.values()):
            self._settle(entry, UnavailableError(reason))

    def close(self) -> None:
        """Answers everyone who still waits."""
        self.fail_all("the engine was closed before the request finished")
        self.profiles.close()
        self.sleep.fail(UnavailableError("the engine was closed"))
        self.loras.fail_callers(UnavailableError("the engine was closed"))

    def started(self, index: int, ready: Ready) -> None:
        group = self.groups[index]
        if group.spec.is_replica:
            self.ready = ready
        if group.phase == "starting":
            unchecked = list(self.ledger.entries.values()) if self.costs.awaits_reports else []
            self.costs.calibrate(ready)
            group.started(ready, self._clock())
            for entry in unchecked:
                self._refuse_if_too_costly(entry)
            if group.spec.is_replica:
                self._redistribute()

    def answered(self, index: int, answers: list[Done]) -> None:
        """Takes in every rank's answer to one command."""
        group = self.groups[index]
        if group.phase != "ready":
            return
        if answers[0].read is not None:
            self.loras.answered(group, answers)
            return
        now = self._clock()
        was_unresponsive = group.is_unresponsive
        pending = group.answered(answers, now)
        if was_unresponsive:
            self._redistribute()
        self.ledger.end(pending.command, pending.tasks, now)
        self.profiles.answered(group, pending, answers)
        self.on_command_done(group, pending, now)
        done = merged_done(answers)
        advanced = [task for task in pending.tasks if self.ledger.is_current(task) and task.id not in done.failures]
        for task in advanced:
            self._advance(task, pending, done, now)
        if pending.kind is Step:
            for task in advanced:
                self.ledger.by_job[task.id].report_progress(task)
        self._take_failures(pending.tasks, done.failures, group)

    def lost(self, index: int, error: ImpastoError) -> None:
        """Stops a group that has failed, and queues its work again."""
        group = self.groups[index]
        if group.phase not in ("starting", "ready"):
            return
        team = [group, *self._stuck_with(group)]
        for member in team:
            self._blame_for_loss(member, error, has_company=len(team) > 1 or bool(member.loras.reading))
        self.loras.lost(group)
        self._restart(team, error)

    def stopped(self, index: int) -> None:
        self.groups[index].stopped(self._clock())

    def poll(self) -> list[Action]:
        """What the driver must do now."""
        now = self._clock()
        self._end_what_is_overdue(now)
        self._resize()
        if self.ledger.entries and (reason := self.hopeless):
            self.fail_all(reason)
        if self.loras.has_callers and (reason := ASLEEP if self.sleep.is_on else self.hopeless):
            self.loras.fail_callers(UnavailableError(reason))
        groups = self.groups.values()
        for group in groups:
            if group.phase == "down" and group.deadline <= now and not self._stays_down(group):
                group.start(now)
                self._actions.append(Start(group.index))
        for group, pending in self.profiles.commands(groups, now):
            self._actions.append(Send(group.index, pending.lane, pending.command))
        may_sleep = self._may_sleep
        for group, pending in chain(self._placement.commands(now, may_sleep), self.pools.commands(now, may_sleep)):
            if any(entry.blame.has_overrun for entry in self.ledger.entries_of(pending.tasks)):
                pending.deadline = now + _SECOND_CHANCE * (pending.deadline - now)
            self.ledger.begin(pending.command, pending.tasks, now)
            self._actions.append(Send(group.index, pending.lane, pending.command))
        self._actions += self.loras.commands(now, may_sleep)
        for group in groups:
            if probe := group.probe_if_due(now):
                self._actions.append(Send(group.index, probe.lane, probe.command))
        self.sleep.settle(groups, has_requests=bool(self.ledger.entries))
        oldest = next(iter(self.ledger.unstarted.values()), None)
        self.scaler.update(self.replicas.values(), oldest.submitted if oldest else inf, now)
        actions = self._actions
        self._actions = []
        return actions

    @property
    def _may_sleep(self) -> bool:
        return self.sleep.is_on and not self.ledger.entries

    def _stays_down(self, group: GroupState) -> bool:
        """Whether its start waits for the wake-up: the devices of a sleeping model are another program's to use."""
        return group.phase == "down" and self._may_sleep

    def _refuse_if_too_costly(self, entry: Entry) -> None:
        if refusal := self.costs.refusal(entry.jobs):
            self._settle(entry, refusal)

    def _advance(self, task: Task, pending: Pending, done: Done, now: float) -> None:
        """Records what a command has done for one job."""
        entry = self.ledger.by_job[task.id]
        entry.peak_memory_mb = max(entry.peak_memory_mb, done.peak_memory_mb)
        task.handoff = done.handoffs.get(task.id)
        match pending.command:
            case Encode():
                task.course = replace(task.course, stage=Stage.DENOISE)
            case Admit():
                task.is_admitted = True
                task.course = done.courses[task.id]
                task.seconds = self.costs.nominal(task.course, task.course.steps)
            case Step():
                task.course = done.courses[task.id]
                task.unsaved_seconds += now - pending.sent
            case Save(_, leave):
                task.job = replace(task.job, resume=done.snapshots.get(task.id, task.job.resume))
                task.unsaved_seconds = 0.0
                if leave:
                    self._placement.requeue(task)
            case Preview():
                assert task.course.preview is not None
                entry.report_preview(task.id, task.course.preview, done.previews[task.id])
                task.course = replace(task.course, preview=None)
            case Decode():
                self._finish(entry, task, done.outputs[task.id])

    def _finish(self, entry: Entry, task: Task, output: Output) -> None:
        assert task.replica is not None
        del self.replicas[task.replica].scheduler.running[task.id]
        task.job = replace(task.job, resume=None)
        entry.outputs[task.id] = output
        if len(entry.outputs) == len(entry.jobs):
            outputs = [entry.outputs[job.id] for job in entry.jobs]
            result = Result(outputs, task.replica, entry.stopwatch.durations, entry.peak_memory_mb, task.job.set_aside)
            self._settle(entry, result)

    def _take_failures(self, tasks: list[Task], failures: dict[str, ImpastoError], group: GroupState) -> None:
        """Ends or retries the requests whose jobs raised in workers that go on."""
        failed = [task for task in tasks if task.id in failures]
        for task in failed:
            if (entry := self.ledger.by_job.get(task.id)) is None:
                continue
            error = failures[task.id]
            if isinstance(error, RequestError | NotFiniteError):  # a second try would end alike
                self._settle(entry, error)
            else:
                self._blame(task, group, error, was_alone=True)
        if self.ledger.entries_of(failed):
            self._redistribute()

    def _stuck_with(self, group: GroupState) -> list[Replica]:
        """The replicas that would hang in a collective if this group ended, and those that wait for them."""
        ending = [group.index]
        for ended in ending:  # which grows meanwhile
            ending += [index for index, each in self.replicas.items() if index not in ending and each.waits_for(ended)]
        return [self.replicas[index] for index in ending[1:]]

    def _blame_for_loss(self, group: GroupState, error: ImpastoError, has_company: bool) -> None:
        """Blames the requests in the commands that a lost group will never answer, or its device may not have run.

        With `has_company` the cause may lie elsewhere: in its team, or in an adapter that it was reading.
        """
        at_work = dict.fromkeys(task for work in group.unfinished for task in work.tasks)
        present = {task.id for task in at_work}
        if isinstance(group, Replica):
            present |= group.scheduler.running.keys()
        for task in at_work:
            if task.id in self.ledger.by_job:
                self._blame(task, group, error, was_alone=len(present) == 1 and not has_company)

    def _blame(self, task: Task, group: GroupState, error: ImpastoError, was_alone: bool) -> None:
        """Ends the task's request if that is proven faulty. Any other keeps its finished pictures, and is retried."""
        entry = self.ledger.by_job[task.id]
        is_new_evidence = task.failures_before == entry.blame.failures  # so commands that fail together count once
        if is_new_evidence:
            point = Point(len(entry.outputs), task.course.stage, task.course.steps_done)
            entry.blame.record(Failure(error, group.index, point, was_alone, self._clock()))
        if is_new_evidence and was_alone and (verdict := entry.blame.verdict(error)):
            self._settle(entry, GenerationError(verdict))
            return
        if is_new_evidence:
            logger.warning("Request %s is tried again: %s", entry.ticket.id, one_line(error), extra=entry.ticket.about)
        if not isinstance(group, Replica):
            entry.mark_tasks()  # a pool held nothing that the engine lacks, so every job stays where it is
        elif is_new_evidence or self.ledger.is_current(task):
            self._placement.unassign(entry)

    def _restart(self, groups: list[GroupState], error: ImpastoError) -> None:
        """Stops the groups, and queues their work again."""
        for group in groups:
            for pending in group.pending.values():
                self.ledger.end(pending.command, pending.tasks, self._clock())
            if isinstance(group, Replica):
                for entry in self.ledger.entries_of(group.tasks):
                    self._placement.unassign(entry)
            self._stop(group, error)
        self._redistribute()

    def _first_timeout(self) -> float:
        oldest = next(iter(self.ledger.entries.values()), None)
        return oldest.submitted + (self._config.request_timeout or inf) if oldest else inf

    def _end_what_is_overdue(self, now: float) -> None:
        while self._first_timeout() <= now:
            error = RequestTimeoutError(f"not finished within {self._config.request_timeout:g} s (request_timeout)")
            self._settle(next(iter(self.ledger.entries.values())), error)
        self.loras.end_what_is_overdue(now)
        for group in self.groups.values():
            if group.phase == "down" or (due := group.answer_deadline) > now:
                continue
            if now - due > _LATE_SECONDS:  # this process was itself suspended, and the answer may lie unread
                group.postpone(now + _LATE_SECONDS)
            elif group.probe and not group.is_unresponsive and group.cut_off > now:
                logger.warning("%s answers no probe, and gets no work until it does", group.spec.title)
                group.probe_is_late(now)
                self._redistribute()
            else:
                self._give_up_on(group, now)

    def _give_up_on(self, group: GroupState, now: float) -> None:
        name = group.spec.name
        if group.phase == "starting":
            silence = f"did not start within {self._config.startup_timeout:g} s (startup_timeout)"
            self.lost(group.index, WorkerLostError(f"{name} {silence}"))
        elif group.cut_off <= now:
            reason = WorkerLostError(f"{name} was restarted to end long work whose request had been given up")
            self._restart([group, *self._stuck_with(group)], reason)
        elif group.probe and not group.queued_step:
            self.lost(group.index, WorkerLostError(f"{name} answered no probe for {now - group.probe.sent:.0f} s"))
        else:
            overdue = min(group.pending.values(), key=lambda pending: pending.deadline)
            for entry in self.ledger.entries_of(overdue.tasks):
                entry.blame.has_overrun = True
            silence = f"gave no answer for {now - overdue.sent:.0f} s (watchdog_timeout)"
            self.lost(group.index, WorkerFaultError(f"{name} {silence}"))

    def _resize(self) -> None:
        """Adds replicas or marks some as leaving, to reach the wanted count; and stops those that have drained."""
        staying = [replica for replica in self.replicas.values() if not replica.is_leaving]
        is_draining = any(replica.state == "draining" for replica in self.replicas.values())
        wrong_ones_stay = is_draining and any(replica.phase != "ready" for replica in staying)
        if len(staying) != self.scaler.wanted or wrong_ones_stay:
            self._choose_who_stays()
        for replica in [replica for replica in self.replicas.values() if replica.is_leaving]:
            if replica.phase == "down":
                del self.replicas[replica.index]
            elif replica.phase != "stopping" and self._has_drained(replica):
                self._stop(replica, None)
                self._redistribute()  # a job that avoids the replicas that stay has been waiting for this one

    def _has_drained(self, replica: Replica) -> bool:
        """Whether stopping it loses nothing: no job, no trace, and no collective that another device waits in."""
        return replica.is_idle and not self.profiles.is_recording(replica) and not self._stuck_with(replica)

    def _choose_who_stays(self) -> None:
        """Keeps the replicas that are serving before those that are not."""
        for _ in range(self.scaler.wanted - len(self.replicas)):
            index = next(index for index in count() if index not in self.replicas)
            queue = self._placement.new_queue()
            self.replicas[index] = Replica(index, self._config, self.costs, queue, self._batches, self.pools.encoders)
        ranked = sorted(self.replicas.values(), key=lambda each: (each.phase != "ready", each.index))
        for position, replica in enumerate(ranked):
            replica.is_leaving = position >= self.scaler.wanted
        self._redistribute()

    def _stop(self, group: GroupState, error: ImpastoError | None) -> None:
        self.profiles.lost(group)
        group.stop(error, self._clock())
        self._actions.append(Stop(group.index, error))

    def _redistribute(self) -> None:
        """Shares out afresh, oldest first, every request that is not under way."""
        waiting = [entry for entry in self.ledger.entries.values() if not entry.is_under_way]
        for entry in waiting:
            self._placement.unassign(entry)
        for entry in waiting:
            self._placement.assign(entry)

    def _settle(self, entry: Entry, answer: Result | ImpastoError) -> None:
        self.withdraw(entry.ticket.id)
        with suppress(InvalidStateError):  # cancelled from another thread
            if isinstance(answer, Result):
                entry.ticket.set_result(answer)
            else:
                entry.ticket.set_exception(answer)
