"""The requests that every contender is timed with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from benchmarks.gpu_report.results import Timing
from benchmarks.gpu_report.workloads import LENGTHS, USUAL_LENGTH, Body, Workload, prompt_of

_FEW_STEPS = 2
_UNSKIPPED_STEPS = 4  # the step cache always runs the first three and the last
_SHORT_REPEATS = 3


@dataclass(frozen=True)
class Answer:
    seconds: float
    pixels: np.ndarray
    peak_gib: float


class Generate(Protocol):
    def __call__(self, prompt: str, seed: int, **body: Any) -> Answer: ...


def compared_request(workload: Workload) -> Body:
    """The request that every contender's `at_seen_length` ends on."""
    return _request(workload, USUAL_LENGTH, variant=1)


def _request(workload: Workload, length: int, variant: int) -> Body:
    return dict(workload.body, prompt=prompt_of(length, variant), seed=1000 * length + variant)


class Timer:
    """Fills one contender's timing, and saves it after each request. No two requests share a prompt or a seed."""

    def __init__(self, generate: Generate, workload: Workload, timing: Timing, save: Callable[[], None]) -> None:
        self._generate = generate
        self._workload = workload
        self._timing = timing
        self._save = save

    def warm_up(self) -> float:
        """A short request at the usual length, in place of `at_new_lengths`. Returns its seconds."""
        return self._ask(USUAL_LENGTH, variant=0, steps=_UNSKIPPED_STEPS).seconds

    def at_new_lengths(self) -> np.ndarray:
        """Returns the first picture. No warm-up comes before it, as none does for a server's first user."""
        pictures = []
        for length in LENGTHS[: self._workload.new_lengths]:
            answer = self._ask(length, variant=0, steps=self._workload.steps)
            pictures.append(answer.pixels)
            self._timing.at_new_lengths.append(answer.seconds)
            self._save()
        return pictures[0]

    def at_seen_length(self) -> np.ndarray:
        """Returns the last picture, which contenders are compared by."""
        return self._repeat(self._workload.steps, range(self._workload.repeats, 0, -1))

    def with_few_steps(self) -> None:
        """Short requests, whose difference from longer ones gives the time of a step."""
        counts = (_FEW_STEPS, _UNSKIPPED_STEPS) if self._timing.skips_steps else (_FEW_STEPS,)
        first = self._workload.repeats + 1
        for steps in counts:
            self._repeat(steps, range(first, first + _SHORT_REPEATS))
            first += _SHORT_REPEATS

    def _repeat(self, steps: int, variants: range) -> np.ndarray:
        for variant in variants:
            answer = self._ask(USUAL_LENGTH, variant, steps)
            self._timing.by_steps.setdefault(steps, []).append(answer.seconds)
            self._save()
        return answer.pixels

    def _ask(self, length: int, variant: int, steps: int) -> Answer:
        answer = self._generate(**_request(self._workload, length, variant) | dict(num_inference_steps=steps))
        self._timing.peak_gib = max(self._timing.peak_gib or 0, answer.peak_gib)
        return answer
