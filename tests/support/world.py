"""Long-lived groups of real ranks, over gloo or NCCL, that run the functions that tests send them.

Over gloo a run fails if it breaks one of NCCL's rules: see `nccl_rules.py`.
"""

import multiprocessing
import os
import signal
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from impasto.worker.connections import join_ranks
from impasto.worker.device import keep_freed_memory
from impasto.worker.environment import set_environment
from tests.support.fork_server import PRELOADED
from tests.support.nccl_rules import Journal, find_breach, read_journal

_PATIENCE = 400  # seconds without any rank's answer
_MOST_RANKS = 10  # in each test process, at over 0.3 GB a rank; the quick tests' worlds of 1 to 4 all stay
_GLANCE = 2  # seconds between looks at the journals of ranks that may be hanging


def join_world(rank, size, backend, folder):
    """Starts the default group as a worker does. With `nccl-replicas` each rank stands for an elastic replica."""
    store = dist.FileStore(f"{folder}/store", size)
    if backend == "gloo":
        join_ranks(torch.device("cpu"), store, rank, size)
        return
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if backend == "nccl":
        join_ranks(device, store, rank, size)
    else:  # a replica binds no group to its device, or torch would try to split each team's communicator from that
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size)


def _serve(connection, rank, size, backend, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    set_environment()
    torch.set_num_threads(1)
    keep_freed_memory()
    if hasattr(os, "SCHED_BATCH"):  # as in the workers: it shortens small collectives several times over
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend != "gloo":
        if size > torch.cuda.device_count():  # NCCL lets ranks share a card only if it takes them for other hosts'
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        torch.backends.cudnn.allow_tf32 = False  # the tolerances are for true float32
    join_world(rank, size, backend, folder)
    _journal = Journal(_journal_path(folder, rank)) if backend == "gloo" else None  # which must stay alive
    while True:
        function, args, kwargs = connection.recv()
        try:
            with torch.no_grad():
                connection.send((function(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def _journal_path(folder, rank):
    return Path(folder, f"journal-{rank}")


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self.calls = []  # that each rank made in the last run
        self._processes, self._connections = [], []

    def run(self, function, *args, **kwargs):
        """Every rank's result. After a failure the ranks are out of step, so the next call gets new ones."""
        if not all(process.is_alive() for process in self._processes):
            self.close()
        if not self._processes:
            self._start()
        self._signal(signal.SIGCONT)
        for connection in self._connections:
            connection.send((function, args, kwargs))
        try:
            results = self._results()
            self._check_rules(finished=True)
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)  # gloo's threads poll, and the suite's idle ranks would take a third of a core
        for path in self._journals:
            if path.exists():
                os.truncate(path, 0)
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def _results(self):
        results = {}
        while pending := [connection for connection in self._connections if connection not in results]:
            for connection in self._answering(pending):
                try:
                    results[connection], error = connection.recv()
                except EOFError:
                    error = "its process ended"
                if error:
                    self._check_rules(finished=False)  # a breach is the likelier cause, and the clearer message
                    pytest.fail(f"rank {self._connections.index(connection)}: {error}", pytrace=False)
        return [results[connection] for connection in self._connections]

    def _answering(self, pending):
        for _ in range(_PATIENCE // _GLANCE):
            if ready := wait(pending, _GLANCE):
                return ready
            self._check_rules(finished=False)
        pytest.fail("the ranks hang")

    def _check_rules(self, finished):
        self.calls = [read_journal(path) for path in self._journals]
        if breach := find_breach(self.calls, finished):
            pytest.fail(f"NCCL would not allow this: {breach}", pytrace=False)

    def _signal(self, number):
        if self.backend == "gloo":  # NCCL's watchdog would take a pause for a hang
            for process in self._processes:
                os.kill(process.pid, number)

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._journals = [_journal_path(self._folder.name, rank) for rank in range(self.size)]
        context = PRELOADED if self.backend == "gloo" else multiprocessing.get_context("spawn")  # CUDA cannot fork
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.backend, self._folder.name)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()


class Worlds:
    """Keeps the worlds that were asked for last. One that has been closed gets new ranks when it next runs."""

    def __init__(self):
        self._by_recency = []

    def of(self, size, backend="gloo"):
        known = (each for each in self._by_recency if (each.size, each.backend) == (size, backend))
        asked = next(known, None) or World(size, backend)
        others = [each for each in self._by_recency if each is not asked]
        self._by_recency = [asked, *others]
        ranks = size
        for other in others:
            ranks += other.size
            if ranks > _MOST_RANKS:
                other.close()
        return asked

    def close(self):
        for each in self._by_recency:
            each.close()
