"""Long-lived groups of real ranks, over gloo or NCCL, that run the functions that tests send them."""

import multiprocessing
import os
import signal
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from impasto.worker.device import keep_freed_memory
from tests.support.fork_server import PRELOADED


def _serve(connection, rank, size, backend, store):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    torch.set_num_threads(1)
    keep_freed_memory()
    if hasattr(os, "SCHED_BATCH"):  # as in the workers: it shortens small collectives several times over
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():  # NCCL lets ranks share a card only if it takes them for other hosts'
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        torch.backends.cudnn.allow_tf32 = False  # the tolerances are for true float32
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        function, args, kwargs = connection.recv()
        try:
            with torch.no_grad():
                connection.send((function(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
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
        results = {}
        try:
            while pending := [connection for connection in self._connections if connection not in results]:
                for connection in wait(pending, 400) or pytest.fail("the ranks hang"):
                    results[connection], error = connection.recv()
                    if error:
                        pytest.fail(f"rank {self._connections.index(connection)}: {error}", pytrace=False)
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)  # gloo's threads poll, and the suite's idle ranks would take a third of a core
        return [results[connection] for connection in self._connections]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def _signal(self, number):
        if self.backend == "gloo":  # NCCL's watchdog would take a pause for a hang
            for process in self._processes:
                os.kill(process.pid, number)

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = PRELOADED if self.backend == "gloo" else multiprocessing.get_context("spawn")  # CUDA cannot fork
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.backend, f"{self._folder.name}/store")
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()
