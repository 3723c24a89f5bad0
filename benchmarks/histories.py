"""Runs the dispatcher and the keeper of stored jobs through simulated histories, and checks their invariants.

python -m benchmarks.histories [--count 100000] [--first 0] [--processes 2]
python -m benchmarks.histories --replay SEED      # prints that history, event by event
"""

import argparse
import logging
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.history import History

_BATCH = 250
_BREACHES_SHOWN = 20


def run_batch(seeds: range) -> tuple[Counter[str], dict[int, str]]:
    """What happened in these histories, and the breaches by seed."""
    logging.disable()
    totals: Counter[str] = Counter()
    breaches = {}
    for seed in seeds:
        history = History(seed)
        try:
            history.run()
        except Exception as breach:
            breaches[seed] = f"{type(breach).__name__}: {breach}"
        totals += history.judge.outcomes
        totals["simulated seconds"] += round(history.timeline.now)
    return totals, breaches


def replay(seed: int) -> None:
    logging.disable()
    history = History(seed)
    try:
        history.run()
    finally:
        print(history.deployment)
        for now, *words in history.timeline.log:
            print(f"{now:10.3f}", *words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        return replay(options.replay)

    started = time.monotonic()
    seeds = range(options.first, options.first + options.count)
    totals: Counter[str] = Counter()
    breaches: dict[int, str] = {}
    with ProcessPoolExecutor(options.processes) as pool:
        for outcomes, found in pool.map(run_batch, [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)]):
            for seed, breach in list(found.items())[: max(0, _BREACHES_SHOWN - len(breaches))]:
                print(f"seed {seed}: {breach:.200}", flush=True)
            totals += outcomes
            breaches |= found
    for name, count in sorted(totals.items()):
        print(f"{count:12,} {name}")
    print(f"{len(seeds):,} histories in {time.monotonic() - started:.0f} s, {len(breaches)} with a breach")
    sys.exit(1 if breaches else 0)


if __name__ == "__main__":
    main()
