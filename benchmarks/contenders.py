"""What is timed: Impasto through HTTP, and diffusers pipelines in processes of their own."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from benchmarks.workloads import Body
from tests.support.server import Server
from tests.support.stock import Stock, decode_picture


@dataclass(frozen=True)
class Timing:
    seconds: float
    loop_seconds: float  # in the denoising loop; meaningful for a lone request
    pictures: list[np.ndarray]


class Contender(Protocol):
    def __call__(self, bodies: list[Body]) -> Timing: ...


@contextmanager
def impasto(folder: Path, cores: list[int], *flags: str, checkout: Path | None = None) -> Iterator[Contender]:
    """The server, from this checkout or another. All of it, front process included, stays on these cores."""
    env = {"PYTHONPATH": str((checkout / "src").resolve(strict=True))} if checkout else None
    # Not patient, since an older checkout has no --probe-timeout.
    server = Server(folder, "--dtype=float32", *flags, env=env, cores=cores, patient=False)
    with server, ThreadPoolExecutor(64) as pool:

        def run(bodies: list[Body]) -> Timing:
            started = time.perf_counter()
            responses = list(pool.map(lambda body: server.generate(**body), bodies))
            seconds = time.perf_counter() - started
            answers = [response.raise_for_status().json() for response in responses]
            pictures = [decode_picture(answer["data"][0]["b64_json"]) for answer in answers]
            return Timing(seconds, answers[0]["metrics"]["stage_durations"]["denoise"], pictures)

        yield run


@contextmanager
def independent_pair(folder: Path, cores: list[int]) -> Iterator[Contender]:
    """The best that two ranks could do: half the time that two replicas take for the request each."""
    with impasto(folder, cores, "--num-replicas=2") as pair:

        def run(bodies: list[Body]) -> Timing:
            both = pair(bodies * 2)
            return Timing(both.seconds / 2, both.loop_seconds / 2, both.pictures[: len(bodies)])

        yield run


@contextmanager
def diffusers(folder: Path, cores_by_rank: list[list[int]]) -> Iterator[Contender]:
    """The stock pipeline, one request at a time. On several ranks, it runs under cache-dit's Ulysses."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in cores_by_rank]
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            context.Process(target=_serve, args=(theirs, folder, cores_by_rank, rank, scratch), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()

        def run(bodies: list[Body]) -> Timing:
            for ours, _ in pipes:
                ours.send(bodies)
            timings = [ours.recv() for ours, _ in pipes]
            return timings[0]

        try:
            yield run
        finally:
            for process in processes:
                process.kill()


def _serve(pipe: Connection, folder: Path, cores_by_rank: list[list[int]], rank: int, scratch: str) -> None:
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores_by_rank[rank])
    torch.set_num_threads(len(cores_by_rank[rank]))
    stock, marks = Stock(folder), []
    if len(cores_by_rank) > 1:
        _use_cache_dit(stock.pipe, rank, len(cores_by_rank), scratch)
    stock.pipe.transformer.register_forward_pre_hook(lambda *_: marks.append(time.perf_counter()))
    stock.pipe.transformer.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    while True:
        bodies = pipe.recv()
        marks.clear()
        started = time.perf_counter()
        pictures = [stock.pixels(**body) for body in bodies]
        pipe.send(Timing(time.perf_counter() - started, marks[-1] - marks[0], pictures))


def _use_cache_dit(pipeline: Any, rank: int, ranks: int, scratch: str) -> None:
    import cache_dit

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=ranks)
    layout = cache_dit.ParallelismConfig(ulysses_size=ranks, ulysses_anything=True)
    cache_dit.enable_cache(pipeline, parallelism_config=layout)
