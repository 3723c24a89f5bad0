"""How long work takes on one replica, or on a team of them: calibrated at warm-up, and corrected while serving."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import log2
from typing import Self

from impasto.engine.fit import Fit
from impasto.messages import Admit, Decode, Job, Preview, Ready, Step

_CPU_FLOPS, _ACCELERATOR_FLOPS = 5e10, 5e13  # modest, since too short a guess is the harmful one
_ATTENTION_TOKENS = 8192  # at about this length, attention costs as much as the linear layers
_SAMPLES = 3  # a shape's first runs may compile or tune kernels
_FORGETTING = 0.9


def _step_terms(jobs: Sequence[Job], degree: int) -> tuple[float, ...]:
    """A forward, its branches, tokens and attention, a team's rounds of messages, and the tokens that they carry."""
    rows = tokens = pairs = 0.0
    for job in jobs:
        rows, tokens, pairs = rows + job.rows, tokens + job.tokens, pairs + job.tokens**2 / job.rows
    sharing = degree // 2 if rows % 2 == 0 and degree > 1 else degree  # branches need no exchange
    return 1, rows / degree, tokens / degree, pairs / degree, log2(degree), tokens / degree * (1 - 1 / sharing)


def _admit_terms(jobs: Sequence[Job], degree: int) -> tuple[float, ...]:
    return len(jobs), sum(job.tokens for job in jobs)


def _decode_terms(jobs: Sequence[Job], degree: int) -> tuple[float, ...]:
    """The ranks of a replica decode several jobs side by side."""
    return 1, max(job.tokens / job.rows for job in jobs) / degree, log2(degree)


_TERMS = {Admit: _admit_terms, Step: _step_terms, Decode: _decode_terms}


class Costs:
    """All replicas are alike, so they share one. `kind` is a command's class, and `degree` the size of its team."""

    def __init__(self, parameters: int) -> None:
        self._parameters = max(parameters, 1)
        self._fits = self._nominal = self._first_guess("cpu")
        self._runs: Counter[tuple[type, int, int]] = Counter()
        self._slowest: dict[tuple[type, int, int], float] = {}
        self._is_calibrated = False

    @classmethod
    def of_rates(cls, rates: Mapping[type, Sequence[float]]) -> Self:
        """For a machine that is only simulated."""
        costs = cls(parameters=0)
        costs._fits = costs._nominal = {kind: Fit(own) for kind, own in rates.items()}
        return costs

    def calibrate(self, ready: Ready) -> None:
        if self._is_calibrated:
            return
        self._fits, self._is_calibrated = self._first_guess(ready.device), True
        for kind, fit in self._fits.items():
            fit.calibrate([(_TERMS[kind]([job], 1), seconds) for own, job, seconds in ready.timings if own is kind])
        self._nominal = deepcopy(self._fits)

    def expected(self, kind: type, jobs: Sequence[Job], degree: int = 1) -> float:
        kind = Decode if kind is Preview else kind
        return self._fits[kind](_TERMS[kind](jobs, degree)) if jobs and kind in _TERMS else 0.0

    @property
    def forward_seconds(self) -> float:
        """What a step costs however little is in it, which is what a batch saves."""
        return self._fits[Step].rates[0]

    def left(self, job: Job, steps: int) -> float:
        """For a job alone, with so many steps and its decoding to go."""
        return steps * self.expected(Step, [job]) + self.expected(Decode, [job])

    def nominal(self, job: Job) -> float:
        """A whole job by the warm-up's rates. Those never change, so equal requests keep their order."""
        counts = {Admit: 1, Step: job.settings.num_inference_steps, Decode: 1}
        return sum(count * self._nominal[kind](_TERMS[kind]([job], 1)) for kind, count in counts.items())

    def record(self, kind: type, jobs: Sequence[Job], degree: int, seconds: float) -> None:
        if jobs and kind in _TERMS:
            self._fits[kind].record(_TERMS[kind](jobs, degree), seconds)

    def is_familiar(self, kind: type, jobs: Sequence[Job]) -> bool:
        return self._runs[_shape(kind, jobs)] >= _SAMPLES

    def at_worst(self, kind: type, jobs: Sequence[Job]) -> float:
        """For the watchdog. An Admit's past times say nothing, since they may be those of cached prompts."""
        if kind is not Admit and self.is_familiar(kind, jobs):
            return self._slowest[_shape(kind, jobs)]
        return self.expected(kind, jobs)

    def count_run(self, kind: type, jobs: Sequence[Job], seconds: float) -> None:
        """A slow time counts at once, and is forgotten gradually."""
        self._runs[shape := _shape(kind, jobs)] += 1
        self._slowest[shape] = max(seconds, _FORGETTING * self._slowest.get(shape, 0.0))

    def _first_guess(self, device: str) -> dict[type, Fit]:
        token = 2 * self._parameters / (_CPU_FLOPS if device == "cpu" else _ACCELERATOR_FLOPS)
        forward = token * (32 if device == "cpu" else 512)  # the time to read the weights, and to launch the kernels
        return {
            Admit: Fit([1024 * token, token / 8]),
            Step: Fit([forward, 32 * token, token, token / _ATTENTION_TOKENS, forward / 8, token / 8]),
            Decode: Fit([forward, token, forward / 8]),
        }


def _shape(kind: type, jobs: Sequence[Job]) -> tuple[type, int, int]:
    """Sizes within a factor of two count as one."""
    tokens = [job.tokens for job in jobs]
    return kind, sum(tokens).bit_length(), max(tokens, default=0).bit_length()
