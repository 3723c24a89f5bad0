"""Holds the front process of a real server to its bound on memory, with each limit at its largest allowed value.

    python -m benchmarks.front_memory [--clients 160] [--only inputs] [--load PNG] [-- more flags for impasto serve]

Every client sends the same heavy request at once. A small request and health checks run beside them. It needs Linux,
whose record of a process's peak misses no moment.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from benchmarks.chaos_gauges import HealthProbe
from benchmarks.front_memory_loads import DEPLOYMENTS, JOBS, MIB, Body, Deployment, Load, largest_file
from tests.support import checkpoints
from tests.support.server import Server

WORKERS = Path(__file__).with_name("front_memory_workers")
SLACK = 256 * MIB  # freed memory that has not gone back to the system yet, and libraries that load late
CONNECTION_BYTES = MIB // 2
HEALTH_SECONDS = 5
_LATE_SECONDS = 5  # for which a late reader waits, and after which a client that leaves does so


def bound(idle: int, deployment: Deployment, connections: int) -> int:
    """The formula of docs/reliability.md, under "Memory"."""
    budgets = deployment.queued + deployment.working + deployment.output + deployment.urls
    return idle + budgets + CONNECTION_BYTES * connections + SLACK


@dataclass
class Outcome:
    bound: int
    peak: int = 0
    seconds: float = 0
    answers: Counter[int | str] = field(default_factory=Counter)
    neighbour: Counter[int | str] = field(default_factory=Counter)
    slowest_health: float = 0
    health_failures: int = 0

    def breaches(self, load: Load) -> list[str]:
        wanted = "left" if load.client in ("leaves", "cuts its upload") else load.status
        checks = {
            "over the bound": self.peak > self.bound,
            f"no client got {wanted}": not self.answers[wanted],
            "a wrong answer or none": self.answers.keys() - {wanted, 429, "left"},
            "the neighbour was lost": self.neighbour.keys() - {200, 429} or not self.neighbour[200],
            "a health check failed": self.health_failures or self.slowest_health > HEALTH_SECONDS,
        }
        return [breach for breach, is_so in checks.items() if is_so]


class Trial:
    """One load on one server."""

    def __init__(self, server: Server, deployment: Deployment, load: Load, body: Body, most_bytes: int) -> None:
        self._server = server
        self._deployment = deployment
        self._load = load
        self._body = body
        self.outcome = Outcome(most_bytes)

    async def run(self, clients: int, seconds: float, enough: int) -> None:
        self._server.reset_peak_memory()
        started = time.monotonic()
        with HealthProbe(self._server.url) as probe:
            beside = [asyncio.create_task(self._enforce_cap()), asyncio.create_task(self._be_neighbour())]
            try:
                async with asyncio.timeout(seconds):
                    await self._send_all(clients, enough)
                    await self._wait_for_jobs()
                    served = self.outcome.neighbour[200]
                    while self.outcome.neighbour[200] == served:  # whatever was refused meanwhile, there is room now
                        await asyncio.sleep(0.1)
            except (TimeoutError, httpx.TransportError):
                self.outcome.answers["unfinished"] += 1
            for task in beside:
                task.cancel()
        self._note_peak()
        self.outcome.seconds = time.monotonic() - started
        self.outcome.slowest_health = max(probe.seconds, default=0)
        self.outcome.health_failures = probe.failures

    async def _send_all(self, clients: int, enough: int) -> None:
        """Once `enough` clients have been served, those that still wait leave."""
        waiting = {asyncio.create_task(self._client()) for _ in range(clients)}
        while waiting and self.outcome.answers[200] < enough:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            self.outcome.answers.update(client.result() for client in done)
        for client in waiting:
            client.cancel()
            self.outcome.answers["left"] += 1

    def _note_peak(self) -> None:
        if self._server.process.poll() is None:
            self.outcome.peak = self._server.memory("VmHWM")

    async def _enforce_cap(self) -> None:
        """Kills a server that is over its bound, as a container's limit would."""
        while self.outcome.peak <= self.outcome.bound:
            await asyncio.sleep(0.05)
            self._note_peak()
        self._server.process.kill()

    async def _be_neighbour(self) -> None:
        path, fields = self._deployment.neighbour
        async with httpx.AsyncClient(base_url=self._server.url, timeout=None) as http:
            while True:
                try:
                    self.outcome.neighbour[(await http.post(path, json=fields)).status_code] += 1
                except httpx.TransportError:
                    self.outcome.neighbour["lost"] += 1
                await asyncio.sleep(0.25)

    async def _wait_for_jobs(self) -> None:
        """Waits for the stored jobs, and then takes all their thumbnails at once."""
        if self._load.path != JOBS:
            return
        async with httpx.AsyncClient(base_url=self._server.url, timeout=None) as http:
            while True:
                jobs = (await http.get(JOBS)).json()["data"]
                if all(job["status"] in ("completed", "failed") for job in jobs):
                    break
                await asyncio.sleep(0.5)
            thumbnails = await asyncio.gather(
                *(http.get(f"{JOBS}/{job['id']}/content?variant=thumbnail") for job in jobs)
            )
        self.outcome.answers.update("no thumbnail" for each in thumbnails if each.status_code != 200)

    async def _client(self) -> int | str:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
            with closing(writer):
                return await self._exchange(reader, writer)
        except (OSError, asyncio.IncompleteReadError):
            return "lost"

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int | str:
        content = memoryview(self._body.content)
        headers = {"Content-Type": self._body.content_type, "Expect": "100-continue", "Connection": "close"}
        writer.write(self._server.head(self._load.path, len(content), **headers))
        if (status := _status(await reader.readuntil(b"\r\n\r\n"))) != 100:
            return status
        is_cut = self._load.client == "cuts its upload"
        content = content[:-1] if is_cut else content
        for start in range(0, len(content), MIB):
            writer.write(content[start : start + MIB])
            await writer.drain()
        if is_cut:
            return "left"
        if self._load.client == "leaves":
            with suppress(TimeoutError):
                if _status(await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _LATE_SECONDS)) == 429:
                    return 429
            return "left"
        head = await reader.readuntil(b"\r\n\r\n")
        if self._load.client == "reads late":
            await asyncio.sleep(_LATE_SECONDS)
        return _status(head) if await _is_whole(head, reader) else "cut short"


def _status(head: bytes) -> int:
    return int(head.split()[1])


async def _is_whole(head: bytes, reader: asyncio.StreamReader) -> bool:
    """Reads an answer's body, and keeps none of it. A stream must end in a picture, and not in an error."""
    size = 0
    tail = b""
    while piece := await reader.read(MIB):
        size += len(piece)
        tail = (tail + piece[-1024:])[-1024:]
    if length := re.search(rb"content-length: (\d+)", head):
        return size == int(length[1])
    return tail.endswith(b"0\r\n\r\n") and b"event: error" not in tail


@contextmanager
def _file_host() -> Iterator[str]:
    """The URL of the largest file that a request may have, on loopback."""
    file = largest_file()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with suppress(ConnectionError):  # the server has refused the request
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                self.wfile.write(file)

    class Host(ThreadingHTTPServer):
        request_queue_size = 1024

    with Host(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/file.png"
        host.shutdown()


def _serve(deployment: Deployment, folder: Path, more_flags: list[str]) -> Server:
    flags = [
        *("--dtype=float32", "--enforce-eager", "--allowed-media-domains=127.0.0.1"),
        f"--video-store={folder / 'videos'}",
        f"--max-queued-bytes={deployment.queued}",
        f"--max-working-bytes={deployment.working}",
        f"--max-output-bytes={deployment.output}",
        f"--image-url-memory={deployment.urls}",
    ]
    environment = {"PYTHONPATH": os.pathsep.join([str(WORKERS), *filter(None, sys.path)]), "OMP_NUM_THREADS": "1"}
    return Server(checkpoints.build(deployment.family, folder), *flags, *more_flags, env=environment, cold=True)


def _counts(counter: Counter[int | str]) -> str:
    return ", ".join(f"{counter[answer]} x {answer}" for answer in sorted(counter, key=str))


def _try_deployment(deployment: Deployment, folder: Path, host: str, options: argparse.Namespace) -> list[str]:
    """Gives one server its loads in turn, so that what one leaves behind counts against the next."""
    if not (loads := [load for load in deployment.loads if re.search(options.load, load.name)]):
        return []
    breaches = []
    with _serve(deployment, folder, options.flags) as server:
        most_bytes = bound(server.memory("VmRSS"), deployment, options.clients + 2)
        for load in loads:
            trial = Trial(server, deployment, load, load.body(host), most_bytes)
            clients = min(options.clients, load.most_clients or options.clients)
            enough = clients if load.path == JOBS else options.enough or clients
            asyncio.run(trial.run(clients, options.seconds, enough))
            outcome = trial.outcome
            cells = [load.name, f"{outcome.peak // MIB:,}", f"{outcome.bound // MIB:,}", _counts(outcome.answers)]
            cells += [_counts(outcome.neighbour), f"{outcome.slowest_health:.2f}", f"{outcome.seconds:.0f}"]
            print("|", " | ".join(cells), "|", flush=True)
            breaches += [f"{load.name}: {breach}" for breach in outcome.breaches(load)]
            if server.process.poll() is not None:
                return [*breaches, f"{load.name}: the server ended"]
        if "Traceback" in server.log:
            breaches.append(f"the server's log has a traceback:\n{server.log.partition('Traceback')[2][:3000]}")
    return breaches


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=160, help="ten times the chaos run's")
    parser.add_argument("--seconds", type=float, default=300, help="the most that one load may take")
    parser.add_argument("--enough", type=int, help="the other clients leave once so many are served, to save time")
    parser.add_argument("--only", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS), help="these servers")
    parser.add_argument("--load", default="", help="only the loads whose name has this regular expression")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args(words)
    print("| Load | Peak, MiB | Bound, MiB | Answers | Neighbour | Slowest health check, s | Seconds |")
    print("|---|--:|--:|---|---|--:|--:|")
    breaches = []
    with tempfile.TemporaryDirectory() as folder, _file_host() as host:
        for name in options.only:
            breaches += _try_deployment(DEPLOYMENTS[name], Path(folder), host, options)
    print(*breaches or ["No breach"], sep="\n")
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
