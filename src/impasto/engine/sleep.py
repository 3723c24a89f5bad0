"""Whether the model should be asleep, and the answers to those who asked for that. It does no I/O."""

from collections.abc import Collection
from concurrent.futures import Future

from impasto.engine.group_state import GroupState
from impasto.engine.health import why_hopeless, why_not_ready
from impasto.engine.status import State
from impasto.errors import ImpastoError, OvertakenError, UnavailableError
from impasto.promise import promise

ASLEEP = "the model is asleep; wake it up first"

States = dict[int, State]  # of the replicas, at the moment of an answer


def overtaken(asleep: bool) -> OvertakenError:
    """The error for a sleep, or a wake-up, that its opposite has followed."""
    earlier, later = ("sleep", "wake-up") if asleep else ("wake-up", "sleep")
    return OvertakenError(f"a {later} came before this {earlier} was complete, and stands in its place")


class SleepSwitch:
    """Whether sleep is wanted, and who waits for the weights to move.

    The latest call decides. A call is answered when what it asked for is so, and never before.
    """

    def __init__(self) -> None:
        self.is_on = False  # as wanted; a request that was accepted all the same wakes its replica for a while
        self._callers: list[Future[States]] = []

    @property
    def is_changing(self) -> bool:
        return bool(self._callers)

    def turn(self, asleep: bool) -> Future[States]:
        if asleep != self.is_on:
            self.fail(overtaken(self.is_on))
        self.is_on = asleep
        self._callers.append(promise())
        return self._callers[-1]

    def settle(self, groups: Collection[GroupState], has_requests: bool) -> None:
        """Answers the callers, if the weights have moved or never will."""
        if not self._callers:
            return
        if self.is_on:
            if not has_requests and all(group.has_left_its_devices for group in groups):
                self._answer(groups)
        elif reason := why_hopeless(groups):
            self.fail(UnavailableError(reason))
        elif all(group.is_awake for group in groups) and not why_not_ready(groups):
            self._answer(groups)

    def fail(self, error: ImpastoError) -> None:
        for caller in self._take_callers():
            caller.set_exception(error)

    def _answer(self, groups: Collection[GroupState]) -> None:
        states = {group.index: group.shown_state for group in groups if group.spec.is_replica}
        for caller in self._take_callers():
            caller.set_result(states)

    def _take_callers(self) -> list[Future[States]]:
        callers = self._callers
        self._callers = []
        return callers
