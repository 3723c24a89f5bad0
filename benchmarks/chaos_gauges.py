"""What the chaos run watches from outside: the time of health checks, and what the server holds."""

import statistics
import threading
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, Self

import httpx
import psutil

from tests.support.fork_server import FORK_SERVER


class Sample(NamedTuple):
    server_mb: float
    worker_mb: float  # of the largest process below the server
    descriptors: float
    processes: float
    disk_kb: float  # in the server's folders, and in the shared memory that its processes map


# The growth from the middle third of a run to the last that still counts as level.
SLACK = Sample(server_mb=5, worker_mb=50, descriptors=4, processes=0, disk_kb=64)


def sample(pid: int, folder: Path) -> Sample:
    server = psutil.Process(pid)
    children = server.children(recursive=True) + FORK_SERVER.workers_of(server.pid)
    largest, files = 0, {*folder.rglob("*")}
    for process in (server, *children):
        with suppress(psutil.NoSuchProcess):
            largest = max(largest, 0 if process is server else process.memory_info().rss)
            files |= {Path(each.path) for each in process.memory_maps() if each.path.startswith("/dev/shm/")}
    disk = 0
    for file in files:
        with suppress(FileNotFoundError):
            disk += max(file.lstat().st_size, 4096)  # so that empty files and folders show
    return Sample(server.memory_info().rss / 1e6, largest / 1e6, server.num_fds(), len(children), disk / 1e3)


def still_growing(samples: list[Sample]) -> list[str]:
    """The first third is left out, since caches and the allocator fill during it."""
    third = max(1, len(samples) // 3)
    middle, last = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[-2 * third : -third], samples[-third:])
    )
    rows = zip(Sample._fields, middle, last, SLACK, strict=True)
    return [name for name, before, after, slack in rows if after - before > slack]


class HealthProbe:
    """Asks every 50 ms, from a thread, so that the clients' event loop does not add to the times."""

    def __init__(self, url: str) -> None:
        self.seconds: list[float] = []
        self.failures = 0  # no answer, or liveness denied
        self._url = url
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _poll(self) -> None:
        paths = cycle(["/health/live", "/health/ready", "/health"])
        with httpx.Client(base_url=self._url, timeout=10) as client:
            while not self._done.wait(0.05):
                path, started = next(paths), time.perf_counter()
                try:
                    self.failures += client.get(path).status_code != 200 and path == "/health/live"
                except httpx.TransportError:
                    self.failures += 1
                self.seconds.append(time.perf_counter() - started)
