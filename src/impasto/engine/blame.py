"""Tells a request that breaks its workers from one that was only there when they broke."""

from dataclasses import dataclass

from impasto.errors import ImpastoError, WorkerLostError


@dataclass
class Blame:
    """The failures that one request has been in."""

    failed_on: int | None = None  # the group that it should avoid
    has_overrun: bool = False  # the watchdog has ended a command of its, so the next gets longer
    failures: int = 0
    failures_alone: int = 0
    has_raised_alone: bool = False
    has_raised_in_company: bool = False

    @property
    def is_suspect(self) -> bool:
        """Whether it was in a command that failed, so that from now on its jobs run alone."""
        return self.failures > 0

    def record(self, error: ImpastoError, group: int, was_alone: bool) -> None:
        has_raised = not isinstance(error, WorkerLostError)
        self.failures += 1
        if was_alone:
            self.failures_alone += 1
            self.has_raised_alone |= has_raised
        else:
            self.has_raised_in_company |= has_raised
        if was_alone or has_raised:  # a silent loss in company may be anyone's doing
            self.failed_on = group

    def is_proven_faulty(self) -> bool:
        """Whether the request has failed alone twice, or has raised both in company and alone."""
        if self.failures_alone >= 2:
            return True
        return self.has_raised_in_company and self.has_raised_alone
