"""A sum of positive terms, fitted to measurements as they come."""

from collections.abc import Sequence
from math import log
from operator import mul

import numpy as np

_NOISE = 0.1  # of one measurement, as a share of it
_COMMON_DRIFT, _OWN_DRIFT = 0.02, 0.005  # of the rates, from one measurement to the next
_LARGEST_SURPRISE = 0.5  # so that one stall teaches little


class Fit:
    """A Kalman filter over the rates' logarithms. So rates stay positive, errors are relative, and a term that the
    measurements say nothing about keeps its first guess."""

    def __init__(self, guesses: Sequence[float]) -> None:
        self.rates = list(guesses)
        self._doubt = 1.0 + np.eye(len(guesses))  # covariance
        self._drift = _COMMON_DRIFT**2 + _OWN_DRIFT**2 * np.eye(len(guesses))

    def __call__(self, terms: Sequence[float]) -> float:
        return sum(map(mul, self.rates, terms))

    def calibrate(self, samples: Sequence[tuple[Sequence[float], float]]) -> None:
        """From a first guess that may be wrong many times over."""
        samples = [(terms, seconds) for terms, seconds in samples if seconds > 0]
        if samples:
            scale = np.exp(np.mean([log(seconds / self(terms)) for terms, seconds in samples]))
            self.rates = [float(rate * scale) for rate in self.rates]
        doubt = self._doubt
        for _ in range(4):  # each pass starts nearer, where the filter's straight line is truer
            self._doubt = doubt
            for terms, seconds in samples:
                self.record(terms, seconds)

    def record(self, terms: Sequence[float], seconds: float) -> None:
        if seconds <= 0:
            return
        parts = np.multiply(self.rates, terms)
        shares = parts / (expected := parts.sum())
        surprise = min(max(log(seconds / expected), -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        spread = self._doubt @ shares
        gain = spread / (shares @ spread + _NOISE**2)
        self.rates = (self.rates * np.exp(np.clip(gain * surprise, -1, 1))).tolist()
        self._doubt = self._doubt - np.outer(gain, spread)
        doubtless = self._doubt.diagonal() < 2  # or a term that is never seen would grow ever wilder
        self._doubt += self._drift * np.outer(doubtless, doubtless)
