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
from pathlib import Path
from typing import Any, TypeVar

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError, WorkerLostError
from impasto.executors.answers import Answers, merged_ready
from impasto.executors.folder import SharedFolder
from impasto.messages import HEADER, Command, Done, Fatal, Lane, Launch, Ready, frame

logger = logging.getLogger(__name__)

T = TypeVar("T")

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

    def send(self, lane: Lane, command: Command) -> None:
        message = frame((lane, command))
        for worker in self._workers:
            worker.writer.write(message)

    async def receive(self) -> list[Done]:
        return await self._unless_lost(self._answered.get())

    async def _unless_lost(self, awaitable: Awaitable[T]) -> T:
        task = asyncio.ensure_future(awaitable)
        try:
            await asyncio.wait([task, *self._listeners], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            for worker, listener in zip(self._workers, self._listeners, strict=True):
                if worker.reader.at_eof():  # the cause, where other ranks report that they lost this one
                    raise await listener
            raise next(listener.result() for listener in self._listeners if listener.done())
        finally:
            task.cancel()

    async def close(self) -> None:
        """Kills the workers, each with any compiler that it started. They hold nothing that needs saving."""
        for worker in self._workers:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a zombie
                os.killpg(worker.process.pid, signal.SIGKILL)
        for listener in self._listeners:
            listener.cancel()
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
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "impasto.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | self._config.env,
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
        status = await _exit_status(worker.process)
        cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = ", which is often the system running out of memory" if status == -signal.SIGKILL else ""
        return WorkerLostError(f"{self._spec.worker_name(rank)} {cause}{hint}")


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    """A process's exit status. It polls, because no thread can be started for a wait while the interpreter exits."""
    while (status := process.poll()) is None:
        await asyncio.sleep(0.005)
    return status
