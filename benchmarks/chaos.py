"""Sends mixed requests to a real server while its workers are killed, stopped and made to fail.

    python -m benchmarks.chaos [--requests 5000] [--faults 30] [--seed 0] [--pools] [-- more flags for impasto serve]

The run is in rounds: a share of the requests, one fault in their midst, and then a sample of what the server holds.
"""

import argparse
import asyncio
import gc
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.chaos_clients import POISON, Call, Clients, Variant, draw_call, draw_variant, pictures_in
from benchmarks.chaos_gauges import HealthProbe, Sample, sample, still_growing
from tests.support import checkpoints
from tests.support.faults import Faults
from tests.support.server import Server

FAMILY = "flux2-klein"  # which both draws and edits
FLAGS = ("--dtype=float32", "--enforce-eager", "--num-replicas=2", "--watchdog-timeout=2", "--probe-timeout=5")
POOL_FLAGS = ("--encoder-devices=2", "--decoder-devices=3")
# "kill" is SIGKILL from outside, for a replica or a pool's worker. See `Faults` for the rest, and for what follows "@".
KINDS = ("kill", "stop", "raise", "crowded", "exit", "hang", "raise@encode", "exit@decode")
POOL_KINDS = ("kill@encode", "kill@decode", "stop@encode", "hang@decode")
BAD_OUTCOMES = ("lost", "answered twice", "wrong picture", "failed")
_MOST_VARIANTS = 200


@dataclass
class Report:
    faults_wanted: int
    outcomes: Counter[str]
    errors: Counter[str]
    faults: Counter[str] = field(default_factory=Counter)  # those that struck
    samples: list[Sample] = field(default_factory=list)
    restarts: int = 0
    health_seconds: list[float] = field(default_factory=list)
    health_failures: int = 0
    troubles: list[str] = field(default_factory=list)

    def problems(self, health_limit: float) -> list[str]:
        problems = [f"{self.outcomes[name]} {name}" for name in BAD_OUTCOMES if self.outcomes[name]] + self.troubles
        if self.faults.total() < self.faults_wanted:
            problems.append(f"only {self.faults.total()} of {self.faults_wanted} faults struck")
        if self.health_failures:
            problems.append(f"{self.health_failures} health checks failed")
        if max(self.health_seconds, default=0) > health_limit:
            problems.append(f"a health check took {max(self.health_seconds):.3f} s")
        if len(self.samples) > 1:
            problems += [f"{name} still grows" for name in still_growing(self.samples)]
        return problems


class Chaos:
    def __init__(self, server: Server, faults: Faults, folder: Path, options: argparse.Namespace) -> None:
        self._server = server
        self._faults = faults
        self._folder = folder
        self._options = options
        self._dice = random.Random(options.seed)
        self._clients = Clients(server)
        self.report = Report(options.faults, self._clients.outcomes, self._clients.errors)

    async def run(self) -> None:
        requests, rounds, started = self._options.requests, self._options.faults, time.monotonic()
        deck = self._options.kinds or (KINDS + POOL_KINDS if self._options.pools else KINDS)
        kinds = [kind for _ in range(0, rounds, len(deck)) for kind in self._dice.sample(deck, len(deck))]
        variants = self._references(min(_MOST_VARIANTS, max(4, requests // 8)))
        calls = [draw_call(variants, self._dice) for _ in range(requests)]
        self._faults.arm("nan", POISON)
        gc.freeze()  # a collection of this process's libraries would count as a slow health check
        print(f"{'seconds':>8}{'requests':>10}{'fault':>14}", *(f"{name:>12}" for name in Sample._fields), sep="")
        with HealthProbe(self._server.url) as probe:
            self.report.health_seconds = probe.seconds
            for index, kind in enumerate(kinds[:rounds]):
                await self._round(calls[index::rounds], kind)
                # Now and then the next fault does not wait for the restart, and so takes the last replica.
                if index % 5 != 3 or index == rounds - 1:
                    await self._settle()
                    self.report.samples.append(taken := sample(self._server.process.pid, self._folder))
                else:
                    taken = ()
                progress = f"{time.monotonic() - started:8.0f}{self.report.outcomes.total():10}{kind:>14}"
                print(progress, *(f"{value:12.0f}" for value in taken), sep="", flush=True)
        self.report.health_failures = probe.failures
        self.report.restarts = sum(each["restarts"] for each in _groups(self._server.readiness()))

    def _references(self, count: int) -> list[Variant]:
        """One at a time, before any fault."""
        variants = [draw_variant(index, self._dice) for index in range(count)]
        for variant in variants:
            variant.pictures = pictures_in(
                self._server.http.post(variant.path, json=variant.body).raise_for_status().json()
            )
        if len({variant.pictures[0].tobytes() for variant in variants}) < count:
            self.report.troubles.append("two references are the same picture, so a swap would go unseen")
        return variants

    async def _round(self, calls: list[Call], kind: str) -> None:
        strike_at = self._dice.randint(len(calls) // 8, len(calls) // 3)
        choice = self._dice.random()
        pending = enumerate(calls)
        action, _, stage = kind.partition("@")

        async def client() -> None:
            for index, call in pending:
                if index == strike_at and not (action == "kill" and await asyncio.to_thread(self._kill, stage, choice)):
                    self._faults.arm("exit" if action == "kill" else action, "picture", at=stage or None, times=1)
                await self._clients.send(call)

        await asyncio.gather(*(client() for _ in range(self._options.concurrency)))
        self.report.faults[kind] += self._faults.armed == 1  # only the poison is left
        self._faults.clear()
        self._faults.arm("nan", POISON)

    def _kill(self, stage: str, choice: float) -> bool:
        """Kills a worker of the stage's pool, or of a replica. False if none is below our server, as on a cluster."""
        state = self._server.http.get("/admin/replicas").json()
        groups = [each for each in state["pool_workers"] if stage in each["stages"]] if stage else state["replicas"]
        serving = [pid for each in groups if each["state"] == "ready" for pid in each["pids"]]
        below = psutil.Process(self._server.process.pid).children(recursive=True)
        if ours := [process for process in below if process.pid in serving]:
            with suppress(psutil.NoSuchProcess):
                ours[int(choice * len(ours))].kill()
                return True
        return False

    async def _settle(self) -> None:
        while True:
            await asyncio.sleep(0.2)
            state = self._server.readiness()
            if {each["state"] for each in _groups(state)} == {"ready"} and not state["waiting"] + state["running"]:
                return


def _groups(state: dict) -> list[dict]:
    return state["replicas"] + state["pool_workers"]


def run(model: Path, options: argparse.Namespace) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        faults, folder = Faults(Path(scratch, "faults")), Path(scratch, "server")
        folder.mkdir()
        environment = faults.env | {"TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
        flags = [*FLAGS, *(POOL_FLAGS if options.pools else ()), *options.flags]
        with Server(model, *flags, env=environment, cwd=folder, key=secrets.token_hex()) as server:
            chaos = Chaos(server, faults, folder, options)
            try:
                asyncio.run(asyncio.wait_for(chaos.run(), options.time_limit))
            except TimeoutError:
                chaos.report.troubles.append(f"not done in {options.time_limit:g} s: {server.readiness()}")
            if "Exception in ASGI application" in server.log or "exception was never retrieved" in server.log:
                chaos.report.troubles.append("the server's log has an unhandled exception")
            if options.log:
                options.log.write_text(server.log)
    return chaos.report


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pools", action="store_true", help="give the encoder and the decoder a worker each")
    parser.add_argument("--kinds", nargs="+", choices=KINDS + POOL_KINDS, help="only these faults")
    parser.add_argument("--health-limit", type=float, default=0.25, metavar="SECONDS")
    parser.add_argument("--time-limit", type=float, default=1800, metavar="SECONDS")
    parser.add_argument("--log", type=Path, metavar="FILE", help="keep the server's log here")
    parser.add_argument("flags", nargs="*", help="for impasto serve, after --")
    options = parser.parse_args(words)
    if not 2 <= options.faults <= options.requests or options.concurrency < 1:
        parser.error("--faults must be from 2 to --requests, and --concurrency at least 1")
    return options


def main() -> None:
    options = parse(sys.argv[1:])
    with tempfile.TemporaryDirectory() as root:
        report = run(checkpoints.build(FAMILY, Path(root)), options)
    names = ("right", "rightly an error", "disconnected", *BAD_OUTCOMES)
    print(f"\n{report.outcomes.total()} requests:", ", ".join(f"{report.outcomes[name]} {name}" for name in names))
    for message, count in report.errors.most_common(10):
        print(f"  {count} x {message}")
    struck = ", ".join(f"{count} {kind}" for kind, count in sorted(report.faults.items()))
    print(f"{report.faults.total()} faults: {struck}; {report.restarts} restarts")
    print(
        f"{len(report.health_seconds)} health checks, the slowest {max(report.health_seconds, default=0) * 1000:.0f} ms"
    )
    if problems := report.problems(options.health_limit):
        sys.exit(f"FAILED: {'; '.join(problems)}")
    print("Passed. Memory, descriptors, processes and disk level off.")


if __name__ == "__main__":
    main()
