"""A sum of positive terms, fitted to measurements as they come."""

from collections.abc import Sequence
from math import log
from operator import mul

import numpy as np

_NOISE = 0.1  # of one measurement, as a share of it
_COMMON_DRIFT = 0.02  # of all rates together, from one measurement to the next
_OWN_DRIFT = 0.005  # of each rate apart
_LARGEST_ERROR = 0.5  # in the logarithm, so that one stall teaches little
_LARGEST_VARIANCE = 2  # or the rate of a term that is never seen would grow ever less certain
_LARGEST_CHANGE = 1  # in the logarithm of one rate, from one measurement
_CALIBRATION_PASSES = 4  # each starts nearer, where the filter's straight line is truer


class Fit:
    """A Kalman filter over the logarithms of the terms' rates.

    So rates stay positive, errors are relative, and a term that the measurements say nothing about keeps its guess.
    """

    def __init__(self, guesses: Sequence[float]) -> None:
        self.rates = list(guesses)
        self._covariance = 1.0 + np.eye(len(guesses))  # the guesses may be wrong together, and each by itself
        self._drift = _COMMON_DRIFT**2 + _OWN_DRIFT**2 * np.eye(len(guesses))

    def predict(self, terms: Sequence[float]) -> float:
        """The seconds for so many of each term."""
        return sum(map(mul, self.rates, terms))

    def calibrate(self, samples: Sequence[tuple[Sequence[float], float]]) -> None:
        """Fits the rates to the first measurements, from guesses that may be wrong many times over."""
        samples = [(terms, seconds) for terms, seconds in samples if seconds > 0]
        if not samples:
            return
        scale = np.exp(np.mean([log(seconds / self.predict(terms)) for terms, seconds in samples]))
        self.rates = [float(rate * scale) for rate in self.rates]
        prior = self._covariance
        for _ in range(_CALIBRATION_PASSES):
            self._covariance = prior
            for terms, seconds in samples:
                self.record(terms, seconds)

    def record(self, terms: Sequence[float], seconds: float) -> None:
        """Moves the rates towards one measurement."""
        if seconds <= 0:
            return
        parts = np.multiply(self.rates, terms)
        expected = parts.sum()
        gradient = parts / expected  # of the sum's logarithm
        error = min(max(log(seconds / expected), -_LARGEST_ERROR), _LARGEST_ERROR)
        cross_covariance = self._covariance @ gradient
        gain = cross_covariance / (gradient @ cross_covariance + _NOISE**2)
        changes = np.clip(gain * error, -_LARGEST_CHANGE, _LARGEST_CHANGE)
        self.rates = (self.rates * np.exp(changes)).tolist()
        self._covariance = self._covariance - np.outer(gain, cross_covariance)
        self._allow_for_drift()

    def _allow_for_drift(self) -> None:
        """Makes the rates a little less certain, so that they go on following a machine that changes."""
        may_drift = self._covariance.diagonal() < _LARGEST_VARIANCE
        self._covariance += np.where(np.outer(may_drift, may_drift), self._drift, 0)
