"""Says in the log how a shutdown goes."""

import logging
import time

logger = logging.getLogger(__name__)

_SHORTEST_SILENCE = 1.0  # seconds, while requests end
_LONGEST_SILENCE = 10.0  # while none does


class DrainLog:
    """The lines of one drain. Its counts are of requests and video jobs."""

    def __init__(self, count: int, seconds_allowed: float) -> None:
        self._began = time.monotonic()
        self._last_line = self._began
        self._count = count
        _log(logging.INFO, "Draining: %d open, with %.1f s to finish", count, max(0, seconds_allowed))

    def progress(self, count: int) -> None:
        now = time.monotonic()
        silence = _LONGEST_SILENCE if count == self._count else _SHORTEST_SILENCE
        if now - self._last_line >= silence:
            self._last_line = now
            self._count = count
            _log(logging.INFO, "Draining: %d still open after %.1f s", count, now - self._began)

    def close(self, count: int) -> None:
        """Notes that the drain is over, with this many still open."""
        seconds = time.monotonic() - self._began
        if count:
            text = "Cutting off %d still open after %.1f s: requests get 503, and video jobs run at the next start"
            _log(logging.WARNING, text, count, seconds)
        else:
            _log(logging.INFO, "Drained: %d open after %.1f s", count, seconds)

    def stopped(self) -> None:
        seconds = time.monotonic() - self._began
        logger.info("Stopped, %.1f s after the drain began", seconds, extra={"summary": {"seconds": seconds}})


def _log(level: int, text: str, count: int, seconds: float) -> None:
    logger.log(level, text, count, seconds, extra={"summary": {"open": count}})
