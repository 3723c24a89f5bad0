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
        if len(self._samples) == 2 and step + 1 >= self.config.max_warmup_steps:
            pairs = zip(self._extrapolate(step), predictions, strict=True)
            errors = torch.stack([(guess - true).abs().mean() / true.abs().mean() for guess, true in pairs])
            self._next_run += self._skips(step, float(agree(errors.max().float())))
        self._samples = [*self._samples[-1:], _Sample(step, self.timesteps[step], predictions)]

    def _extrapolate(self, step: int) -> list[Tensor]:
        older, newer = self._samples
        stride = (self.timesteps[step] - older.time) / (newer.time - older.time) if newer.time != older.time else 1.0
        pairs = zip(older.predictions, newer.predictions, strict=True)
        return [torch.lerp(first, second, stride) for first, second in pairs]

    def _skips(self, step: int, error: float) -> int:
        """How many steps can be skipped before the error would reach the threshold.

        A line through two points errs in proportion to the product of the distances from them.
        """
        older, newer = self._samples
        gap = step - newer.step
        curvature = error / (gap * (step - older.step))
        most = self.config.max_continuous_cached_steps
        skips = 0
        while skips < most and curvature * (skips + 1) * (skips + 1 + gap) < self.config.threshold:
            skips += 1
        return skips
