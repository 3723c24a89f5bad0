"""Tells a request that breaks its workers from one that was only there when they broke."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from impasto.config.stages import Stage
from impasto.errors import ImpastoError, WorkerFaultError, WorkerLostError, one_line

# A kill names no cause, but some memory guards send one. Only a request that is always killed at one point shows that.
KILLS_THAT_PIN = 8


class Point(NamedTuple):
    """How far a request had come. Its jobs are alike, so it does not matter which of them was at work."""

    outputs_done: int
    stage: Stage
    steps_done: int


class Failure(NamedTuple):
    """A failure, as one request met it."""

    error: ImpastoError
    group: int
    point: Point
    was_alone: bool  # no other job was on those workers
    time: float

    @property
    def has_raised(self) -> bool:
        return not isinstance(self.error, WorkerLostError)

    @property
    def came_from_outside(self) -> bool:
        """Whether the workers were killed, stopped or cut off, with no sign of a fault of their own."""
        return isinstance(self.error, WorkerLostError) and not isinstance(self.error, WorkerFaultError)


@dataclass
class Blame:
    """The failures that one request has been in."""

    failed_on: int | None = None  # the group that it should avoid
    has_overrun: bool = False  # the watchdog has ended a command of its, so the next gets longer
    sent_back_at: float = -inf  # it waits behind the requests that came before this time
    failures: int = 0
    failures_alone: int = 0
    faults_alone: int = 0  # those of them that did not come from outside
    has_raised_alone: bool = False
    has_raised_in_company: bool = False
    killed_at: Point | None = None
    kills_there: int = 0  # in a row, alone

    @property
    def is_suspect(self) -> bool:
        """Whether it was in a command that failed, so that from now on its jobs run alone."""
        return self.failures > 0

    def record(self, failure: Failure) -> None:
        self.failures += 1
        if failure.was_alone:
            self._record_alone(failure)
        else:
            self.has_raised_in_company |= failure.has_raised
        if failure.was_alone or failure.has_raised:  # a silent loss in company may be anyone's doing
            self.failed_on = failure.group

    def verdict(self, error: ImpastoError) -> str | None:
        """Why the request is given up after this error, or None while the evidence does not pin it."""
        if self.faults_alone >= 2 or (self.has_raised_in_company and self.has_raised_alone):
            return f"the request failed twice: {one_line(error)}"
        if self.kills_there >= KILLS_THAT_PIN:
            return f"the request lost its workers {self.kills_there} times in a row at one point: {one_line(error)}"
        return None

    def _record_alone(self, failure: Failure) -> None:
        self.failures_alone += 1
        self.has_raised_alone |= failure.has_raised
        if self.failures_alone >= 2:  # if it is guilty after all, the others must not wait through all its restarts
            self.sent_back_at = failure.time
        if failure.came_from_outside:
            self.kills_there = self.kills_there + 1 if failure.point == self.killed_at else 1
            self.killed_at = failure.point
        else:
            self.faults_alone += 1
