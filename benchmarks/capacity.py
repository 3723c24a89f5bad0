"""Holds the queueing arithmetic of `impasto plan --rate` against the real dispatcher, on simulated H100s.

Each case runs at the highest rate at which the planner expects 95% of the requests to meet the deadline. A short stream
is luckier or unluckier than the long run, so the arithmetic is also done for the very arrivals that are simulated.
"""

import argparse
from bisect import bisect_left

import numpy as np

from benchmarks.simulator import H100, Policy, simulate
from benchmarks.traffic import Arrival
from impasto.messages import Decode, Encode, Step
from impasto.plan.queueing import Station, wait_at, waits

_SIDE = 1024
_STEPS = 28
# Replicas, the devices of each, and the deadline in times a request's time alone.
CASES = [(1, 1, 2), (1, 1, 5), (4, 1, 1.2), (4, 1, 2), (8, 1, 1.5), (8, 1, 3), (2, 4, 2), (32, 1, 1.5)]


def seconds_alone(degree: int) -> float:
    job = H100.job("", (_SIDE, _STEPS))
    return sum(H100.costs.expected(kind, [job], degree) for kind in (Encode, *[Step] * _STEPS, Decode))


def highest_load(station: Station, longest_wait: float) -> float:
    """The largest share of the replicas' time, in thousandths, that the planner would fill."""
    full_rate = station.workers / station.seconds
    too_high = bisect_left(
        range(1000), True, 1, key=lambda load: wait_at(load / 1000 * full_rate, [station]) > longest_wait
    )
    return (too_high - 1) / 1000


def shares_on_time(replicas: int, degree: int, slack: float, requests: int) -> tuple[float, ...]:
    """The load; and the share on time by the arithmetic, and by the dispatcher without and with `slo_ms`."""
    alone = seconds_alone(degree)
    deadline = slack * alone
    station = Station(replicas, alone)
    load = highest_load(station, deadline - alone)
    times = np.sort(np.random.default_rng(1).uniform(0, requests * alone / replicas / load, requests))
    latencies = [alone + waits(times, [station])]
    for slo_seconds in (None, deadline):
        trace = [Arrival(float(time), (_SIDE, _STEPS), slo_seconds) for time in times]
        latencies.append(np.array(simulate(H100, Policy("fixed", degree), replicas * degree, trace)))
    return load, *(float(np.mean(each <= deadline)) for each in latencies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="in each case (default: %(default)s)")
    requests = parser.parse_args().requests
    print("| Replicas | Deadline, in times a request alone | Busy | Arithmetic | Dispatcher | With `slo_ms` |")
    print("|---|--:|--:|--:|--:|--:|")
    for replicas, degree, slack in CASES:
        load, *shares = shares_on_time(replicas, degree, slack, requests)
        name = f"{replicas} of {degree} devices" if degree > 1 else str(replicas)
        print(f"| {name} | {slack:g} | {load:.0%} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
