"""How long requests wait, if they arrive at random, all take the same time, and are served in order.

That is the M/D/c queue. Its formulas are long, and cover no pool, so one fixed stream of arrivals is played through it.
"""

from collections.abc import Sequence
from functools import cache
from math import ceil, inf
from typing import NamedTuple

import numpy as np

ON_TIME = 0.95  # the share of requests that must meet a deadline
MOST_BUSY = 0.98  # of the workers' time. Beyond it, a queue takes longer to settle than the stream lasts
_REQUESTS = 100_000


class Station(NamedTuple):
    """Replicas, or a pool's devices, which take their requests from one queue."""

    workers: int
    seconds: float  # for which a request keeps one of them busy


def wait_at(rate: float, stations: Sequence[Station]) -> float:
    """The longest wait of the `ON_TIME` share of requests, at `rate` a second. It is infinite beyond `MOST_BUSY`."""
    if any(rate * station.seconds > MOST_BUSY * station.workers for station in stations):
        return inf
    return float(np.quantile(waits(_arrivals() / rate, stations), ON_TIME))


def waits(arrivals: np.ndarray, stations: Sequence[Station]) -> np.ndarray:
    """The seconds that each request spends in queues, on its way through the stations."""
    waited = np.zeros(len(arrivals))
    for station in stations:
        here = _waits_at(arrivals, station)
        waited += here
        arrivals = arrivals + here + station.seconds
    return waited


def _waits_at(arrivals: np.ndarray, station: Station) -> np.ndarray:
    """With equal requests the workers take turns, so a request starts once that of the round before has ended."""
    rounds = ceil(len(arrivals) / station.workers)
    by_worker = np.resize(arrivals, (rounds, station.workers))  # the last round's filling is cut off below
    less_earlier_work = by_worker - station.seconds * np.arange(rounds)[:, None]
    waited = np.maximum.accumulate(less_earlier_work) - less_earlier_work
    return waited.ravel()[: len(arrivals)]


@cache
def _arrivals() -> np.ndarray:
    """The times of a Poisson stream of one request a second. It never changes, so more workers never wait longer."""
    return np.sort(np.random.default_rng(0).uniform(0, _REQUESTS, _REQUESTS))
