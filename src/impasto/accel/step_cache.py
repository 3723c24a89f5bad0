"""Skips the network in some steps, and continues each branch's last two predictions in a straight line instead.

Each step that does run shows how wrong that line would have been, and this sets how many steps are skipped next.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from impasto.config.step_cache import StepCacheConfig


@dataclass(frozen=True)
class _Sample:
    """What the network predicted in a step that it ran."""

    step: int
    time: float
    predictions: list[Tensor]  # one for each branch


@dataclass
class StepCache:
    """One request's last two predictions, and how many steps it may skip.

    `networks` names the network that each branch runs: when that list changes, the past is no guide.
    """

    config: StepCacheConfig
    timesteps: list[float]
    skipped: int = 0
    _networks: list[int] = field(default_factory=list)
    _samples: list[_Sample] = field(default_factory=list)
    _next_run: int = 0

    @property
    def last_run(self) -> int:
        return self._samples[-1].step

    def start_afresh(self) -> None:
        """Stops trusting the past predictions, as when a ControlNet begins or ceases to act."""
        self._networks = []

    def guess(self, step: int, networks: list[int]) -> list[Tensor] | None:
        """Each branch's extrapolated prediction, or None if the network must run, as it does in the last step."""
        is_due = step >= min(self._next_run, len(self.timesteps) - 1)
        is_used_up = self.skipped == self.config.max_cached_steps
        if is_due or is_used_up or networks != self._networks:
            return None
        return self._extrapolate(step)

    def learn(
        self, step: int, networks: list[int], predictions: list[Tensor], agree: Callable[[Tensor], Tensor]
    ) -> None:
        """Records a step that ran, and decides when the next one must.

        `agree` gives all ranks the same number, so that they skip the same steps.
        """
        if networks != self._networks:
            self._networks = networks
            self._samples = []
        self._next_run = step + 1
        sample = _Sample(step, self.timesteps[step], predictions)
        if self._samples and self._samples[-1].time == sample.time:
            # Heun predicts twice at each time. Two such predictions nearly agree, which says nothing of the next time.
            self._samples[-1] = sample
            return
        if len(self._samples) == 2 and step + 1 >= self.config.max_warmup_steps:
            pairs = zip(self._extrapolate(step), predictions, strict=True)
            errors = torch.stack([(guess - true).abs().mean() / true.abs().mean() for guess, true in pairs])
            self._next_run += self._skips(step, float(agree(errors.max().float())))
        self._samples = [*self._samples[-1:], sample]

    def _extrapolate(self, step: int) -> list[Tensor]:
        older, newer = self._samples
        stride = (self.timesteps[step] - older.time) / (newer.time - older.time)
        pairs = zip(older.predictions, newer.predictions, strict=True)
        return [torch.lerp(first, second, stride) for first, second in pairs]

    def _skips(self, step: int, error: float) -> int:
        """How many steps can be skipped before the error would reach the threshold.

        A line through two points errs in proportion to the product of the distances from them.
        """
        older, newer = self._samples
        gap = self._times_between(newer.step, step)
        curvature = error / (gap * self._times_between(older.step, step))
        most = min(self.config.max_continuous_cached_steps, len(self.timesteps) - 1 - step)
        skips = 0
        while skips < most:
            ahead = max(1, self._times_between(step, step + skips + 1))
            if not curvature * ahead * (ahead + gap) < self.config.threshold:
                break
            skips += 1
        return skips

    def _times_between(self, earlier: int, later: int) -> int:
        """The distance between two steps: how often the time changes."""
        return len(set(self.timesteps[earlier : later + 1])) - 1
