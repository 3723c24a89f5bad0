"""Measures how long the denoiser waits under a full queue: `python -m benchmarks.idle`.

The figure comes from the engine's own events. It is the share of the time from the first step to the last in which no
Step was with the workers.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workloads import requests
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.engine.group_state import GroupState
from impasto.engine.pending import Pending
from impasto.messages import Step
from impasto.request import Request
from tests.support.checkpoints import build

LAYOUTS: dict[str, dict[str, Any]] = {
    "one device": {},
    "decoder on its own device": dict(decoder_devices="1"),
    "encoder and decoder on one more device": dict(encoder_devices="1", decoder_devices="1"),
}


def idle_share(engine: Engine, round_number: int, count: int, steps: int) -> tuple[float, float]:
    """The idle share, and the seconds from the first step to the last, for `count` requests that come at once."""
    spans: list[tuple[float, float]] = []

    def note_step(group: GroupState, pending: Pending, now: float) -> None:
        if pending.kind is Step:
            spans.append((pending.sent, now))

    engine._dispatcher.on_command_done = note_step
    tickets = []
    for index in range(count):
        body = requests("replicas", round_number * count + index)[0] | dict(num_inference_steps=steps)
        tickets.append(engine.submit(Request(body.pop("prompt"), seed=body.pop("seed"), settings=body)))
    for ticket in tickets:
        ticket.result()
    seconds = spans[-1][1] - spans[0][0]
    return 1 - sum(end - start for start, end in spans) / seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':40}{'idle':>8}{'range':>16}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = build("qwen-image-bench", Path(scratch))
        for name, flags in LAYOUTS.items():
            with closing(Engine(build_config(model=folder, dtype="float32", **flags))) as engine:
                engine.started.result()
                runs = [idle_share(engine, each, options.requests, options.steps) for each in range(options.rounds + 1)]
            shares, seconds = zip(*runs[1:], strict=True)  # the first warms up
            spread = f"{min(shares):.1%}-{max(shares):.1%}"
            print(f"{name:40}{median(shares):8.1%}{spread:>16}{median(seconds):9.2f}", flush=True)


if __name__ == "__main__":
    main()
