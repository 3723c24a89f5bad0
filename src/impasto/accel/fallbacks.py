"""Counts the times that a fast path gave way to a slower one, so that none does so in silence."""

import logging
import threading
from collections import Counter
from typing import Literal

logger = logging.getLogger(__name__)

# A label of the metric, so there are few.
Reason = Literal["compile_error", "no_graph", "lora", "cuda_graph", "attention_kernel", "overlap"]


class Fallbacks:
    """One worker's counts, for any thread. Each message is logged once, since a cause recurs in every block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._logged: set[str] = set()

    def note(self, reason: Reason, message: str) -> None:
        with self._lock:
            self._counts[reason] += 1
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new:
            logger.warning("%s", message)

    def take(self) -> dict[str, int]:
        """The counts by reason since the last call."""
        with self._lock:
            counts = dict(self._counts)
            self._counts.clear()
        return counts
