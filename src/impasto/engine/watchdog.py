"""How long a group of workers is waited for: with work, with a probe, and with work that nobody wants any more."""

from collections.abc import Sequence
from math import inf

from impasto.config.engine import EngineConfig
from impasto.engine.costs import Costs
from impasto.messages import Course, StartProfile, Step, StopProfile

_PROBE_INTERVAL = 2.0
_SHORTEST_RESTART = 10.0  # seconds that a restart is taken to cost, however quick the start was
_SLOWDOWN = 10  # times its expected duration that a command may take, besides `watchdog_timeout`
_WRITTEN_TOKENS = 256  # for which an encoder gets `watchdog_timeout` once more
_FIRST_TIME = 3  # times `watchdog_timeout` for a new shape, whose kernels may have to be compiled or tuned


class Watchdog:
    """One group's allowances, in seconds. While `watchdog_timeout` is 0, no probe is due and no work is given up.

    `queued` is the step that a device may not have finished, though it has answered it.
    """

    def __init__(self, config: EngineConfig, costs: Costs) -> None:
        self.start_seconds = 0.0  # of the group's latest start, which is what a restart would cost
        self.probe_interval = _PROBE_INTERVAL if config.watchdog_timeout else inf
        self._config = config
        self._costs = costs

    def allowance(self, kind: type, loads: Sequence[Course], queued: Sequence[Course]) -> float:
        """For a command's answer."""
        if not (grace := self._config.watchdog_timeout):
            return inf
        if kind in (StartProfile, StopProfile):  # a long trace takes many minutes to write
            return max(grace, self._config.startup_timeout)
        if not self._costs.is_familiar(kind, loads):
            grace *= _FIRST_TIME
        return grace + _SLOWDOWN * (self._costs.at_worst(kind, loads) + self._at_worst(queued))

    def writing_allowance(self, tokens: int) -> float:
        """More, for an encoder that may write so much text. No estimate knows how long a token takes."""
        return self._config.watchdog_timeout * tokens / _WRITTEN_TOKENS

    def probe_allowance(self, queued: Sequence[Course]) -> float:
        """For a probe's answer. After that the group is unresponsive."""
        return self._config.probe_timeout + _SLOWDOWN * self._at_worst(queued)

    @property
    def recovery_allowance(self) -> float:
        """For an unresponsive group to answer after all. It gets more where a restart costs more."""
        return max(self._config.probe_timeout, min(self.start_seconds, self._config.watchdog_timeout))

    def abandoned_allowance(self, seconds_left: float) -> float:
        """For work that nobody wants: as long as a restart takes, and as long again if it should end in that time."""
        if not self._config.watchdog_timeout:
            return inf
        return self._restart_seconds if self.outlasts_a_restart(seconds_left) else 2 * self._restart_seconds

    def outlasts_a_restart(self, seconds: float) -> bool:
        """Whether so much work would still go on when the wait and the restart after it are over."""
        return seconds > 2 * self._restart_seconds

    @property
    def _restart_seconds(self) -> float:
        return max(self.start_seconds, _SHORTEST_RESTART)

    def _at_worst(self, queued: Sequence[Course]) -> float:
        return self._costs.at_worst(Step, queued) if queued else 0.0
