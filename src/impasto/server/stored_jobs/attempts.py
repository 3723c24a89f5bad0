"""Tells a stored job that brings the server down from one that was only there when it went down."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

MOST_CRASHES_ALONE = 3


class Phase(IntEnum):
    """What a job is doing, in the order that it does it. The numbers are stored."""

    WAITING = 0  # for its turn or in the engine's queue, where it can do no harm
    DECODING = 1  # its inputs
    RUNNING = 2
    ENCODING = 3  # its MP4


@dataclass(frozen=True)
class Attempts:
    """How far a job's present attempt has come, and the crashes that it has been at work in."""

    phase: Phase = Phase.WAITING
    steps: int = 0
    crashes: int = 0
    crashes_alone: int = 0  # since it last came further than ever before
    furthest: tuple[int, int] = (0, 0)  # the phase and the steps, of any attempt that crashed

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Attempts":
        """Raises KeyError, TypeError or ValueError for anything but its own fields, or none."""
        if saved == {}:
            return cls()
        phase, steps = map(int, saved["furthest"])
        return cls(
            phase=Phase(saved["phase"]),
            steps=int(saved["steps"]),
            crashes=int(saved["crashes"]),
            crashes_alone=int(saved["crashes_alone"]),
            furthest=(phase, steps),
        )

    @property
    def is_at_work(self) -> bool:
        return self.phase is not Phase.WAITING

    @property
    def is_suspect(self) -> bool:
        """Whether it was at work in a crash, so that from now on no other stored job runs beside it."""
        return self.crashes > 0

    @property
    def is_proven_faulty(self) -> bool:
        return self.crashes_alone >= MOST_CRASHES_ALONE

    def at(self, phase: Phase, steps: int = 0) -> "Attempts":
        return replace(self, phase=phase, steps=steps)

    def after_restart(self) -> "Attempts":
        """The stored attempts as a new server judges them. One that is still at work has ended in a crash."""
        if not self.is_at_work:
            return self
        crashed = replace(self.at(Phase.WAITING), crashes=self.crashes + 1)
        reached = (int(self.phase), self.steps)
        if reached > self.furthest:  # as in every first crash, the only one that it can have had in company
            return replace(crashed, furthest=reached, crashes_alone=0)
        return replace(crashed, crashes_alone=self.crashes_alone + 1)
