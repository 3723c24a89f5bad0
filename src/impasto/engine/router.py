"""Chooses the replica for a new request."""

import random
from collections.abc import Mapping

from impasto.config.engine import Policy
from impasto.engine.scheduler import Scheduler


class Router:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._last = -1

    def choose(self, candidates: Mapping[int, Scheduler]) -> int:
        """Ties go to whichever replica is next in turn."""
        in_turn = sorted(candidates, key=lambda index: (index <= self._last, index))
        match self._policy:
            case "round-robin":
                self._last = in_turn[0]
            case "least-work":
                self._last = min(in_turn, key=lambda index: candidates[index].work_left)
            case "least-queue-length":
                self._last = min(
                    in_turn, key=lambda index: len(candidates[index].waiting) + len(candidates[index].running)
                )
            case "random":
                self._last = random.choice(in_turn)
        return self._last
