"""Runs the ranks of one group as processes on this machine."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import psutil

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError, WorkerLostError
from impasto.executors.allocator import allocator_variables
from impasto.executors.answers import Answers, merged_ready
from impasto.executors.endings import OomKills, ending
from impasto.executors.folder import SharedFolder
from impasto.messages import HEADER, Command, Done, Fatal, Lane, Launch, Ready, frame

logger = logging.getLogger(__name__)

T = TypeVar("T")

_GLANCE_SECONDS = 1.0  # between looks at the processes
_EXIT_SECONDS = 30  # a process that is stuck in the driver of a broken GPU never ends

# Reads process groups until this process ends, however it ends. A worker cannot clean up if it is stopped, or stuck.
_JANITOR = """
while read -r pid; do groups="$groups -$pid"; done
kill -s KILL -- $groups
rm -rf -- "$1"
"""


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class LocalGroup:
    """A `WorkerGroup` of child processes."""

    def __init__(self, config: EngineConfig, model: Model, folder: SharedFolder, index: int) -> None:
        self._config = config
        self._model = model
        self._folder = folder
        self._index = index
        self._spec = config.groups[index]
        self._answered: asyncio.Queue[list[Any]] = asyncio.Queue()
        self._workers: list[_Worker] = []
        self._listeners: list[asyncio.Task[ImpastoError]] = []
        self._watch: asyncio.Task[ImpastoError] | None = None
        self._oom_kills = OomKills()
        self._rendezvous: Path | None = None
        self._janitor: subprocess.Popen[bytes] | None = None

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    @property
    def description(self) -> str:
        return f"devices {','.join(map(str, self._spec.devices))}"

    async def start(self, samples: dict[str, bytes]) -> Ready:
        first = Launch(self._config, self._model, self._index, 0, "", samples)
        await self.launch([replace(first, rank=rank) for rank in range(len(self._spec.devices))])
        return merged_ready(await self._unless_lost(self._answered.get()))

    async def launch(self, launches: list[Launch]) -> None:
        """Starts a worker for each launch, with a new rendezvous. On a cluster, each actor launches one rank."""
        self._rendezvous = self._folder.enter()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "impasto-janitor", self._rendezvous.parent],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        assert self._janitor.stdin is not None
        answers = Answers(len(launches))
        for launch in launches:
            worker = await self._spawn()
            self._workers.append(worker)
            self._janitor.stdin.write(b"%d\n" % worker.process.pid)
            self._listeners.append(asyncio.create_task(self._listen(launch.rank, worker, answers)))
            worker.writer.write(frame(replace(launch, rendezvous=str(self._rendezvous))))
        self._watch = asyncio.create_task(self._watch_processes([launch.rank for launch in launches]))

    def send(self, lane: Lane, command: Command) -> None:
        message = frame((lane, command))
        for worker in self._workers:
            worker.writer.write(message)

    async def receive(self) -> list[Done]:
        return await self._unless_lost(self._answered.get())

    async def _unless_lost(self, awaitable: Awaitable[T]) -> T:
        task = asyncio.ensure_future(awaitable)
        alarms = [*self._listeners, *filter(None, [self._watch])]
        try:
            await asyncio.wait([task, *alarms], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            for worker, listener in zip(self._workers, self._listeners, strict=True):
                if worker.reader.at_eof():  # the cause, where other ranks report that they lost this one
                    raise await listener
            raise next(alarm.result() for alarm in alarms if alarm.done())
        finally:
            task.cancel()

    async def close(self) -> None:
        """Kills the workers, each with any compiler that it started. They hold nothing that needs saving."""
        for worker in self._workers:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a zombie
                os.killpg(worker.process.pid, signal.SIGKILL)
        for listener in self._listeners:
            listener.cancel()
        if self._watch:
            self._watch.cancel()
        workers = self._workers
        self._workers = []
        self._listeners = []
        for worker in workers:
            worker.writer.transport.abort()
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                for worker in workers:
                    await _exit_status(worker.process)
        except TimeoutError:
            stuck = [worker.process.pid for worker in workers if worker.process.poll() is None]
            logger.error("Processes %s of %s outlast SIGKILL; a device may need a reset", stuck, self._spec.name)
        if self._rendezvous:
            self._folder.leave(self._rendezvous)
        if self._janitor:
            with self._janitor:
                self._janitor.kill()

    async def _spawn(self) -> _Worker:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | self._config.env
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "impasto.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=environment | allocator_variables(environment),
                start_new_session=True,  # Ctrl-C is for the engine, which then ends its workers
            )
        return _Worker(process, reader, writer)

    async def _listen(self, rank: int, worker: _Worker, answers: Answers) -> ImpastoError:
        """Passes on a worker's answers, and returns why they ended."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = HEADER.unpack(await worker.reader.readexactly(HEADER.size))
                message = pickle.loads(await worker.reader.readexactly(length))
                if isinstance(message, Fatal):
                    return message.error
                if complete := answers.add(rank, message):
                    self._answered.put_nowait(complete)
                del message, complete  # or a clip would stay until this worker's next answer
        status = await _exit_status(worker.process)
        return ending(self._spec.worker_name(rank), status, self._oom_kills)

    async def _watch_processes(self, ranks: list[int]) -> ImpastoError:
        """Returns once a worker has been stopped for too long. A busy one is not probed, so nothing else would tell.

        It counts its looks and not the time, or a server that is suspended whole would lose its workers on resuming.
        """
        patience = self._config.probe_timeout if self._config.watchdog_timeout else inf
        stopped_seconds = dict.fromkeys(ranks, 0.0)
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            self._oom_kills.read()
            for rank, pid in zip(ranks, self.pids, strict=True):
                stopped_seconds[rank] = stopped_seconds[rank] + _GLANCE_SECONDS if _is_stopped(pid) else 0.0
                if stopped_seconds[rank] > patience:
                    return WorkerLostError(f"{self._spec.worker_name(rank)} has been stopped by a signal")


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:  # its listener tells of its end
        return False


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    """A process's exit status. It polls, because no thread can be started for a wait while the interpreter exits."""
    while (status := process.poll()) is None:
        await asyncio.sleep(0.005)
    return status
