"""Chooses the replica for a new request."""

import random
from collections.abc import Container, Mapping

from impasto.config.engine import Policy
from impasto.engine.scheduler import Scheduler


class Router:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._last = -1
        self._dice = random.Random(0)  # so that a history can be replayed

    def choose(self, candidates: Mapping[int, Scheduler], busy: Container[int] = ()) -> int:
        """The index of a candidate. Ties go to one that could start at once, and then to the next in turn."""
        in_turn = sorted(candidates, key=lambda index: (index <= self._last, index))
        free_first = sorted(in_turn, key=lambda index: index in busy)
        match self._policy:
            case "round-robin":
                self._last = in_turn[0]
            case "least-work":
                self._last = min(free_first, key=lambda index: candidates[index].work_left)
            case "least-queue-length":
                self._last = min(free_first, key=lambda index: candidates[index].job_count)
            case "random":
                self._last = self._dice.choice(in_turn)
        return self._last
