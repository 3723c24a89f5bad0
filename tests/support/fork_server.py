"""Forks the engine's workers from a process that has imported the libraries, which saves each about ten seconds.

A forked worker runs `python -m impasto.worker` with the engine's environment, folder and output, in a session of its
own, so it can be stopped and killed like any other. It differs in two ways: it is no child of its engine, and it
misses variables that a library reads as it is imported. A test of either passes `cold=True`.
"""

import importlib.util
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from tests.support import forked_worker

# Its processes fork from one that has made the slow imports once.
PRELOADED = multiprocessing.get_context("forkserver")
PRELOADED.set_forkserver_preload(["tests.support.preload"])


class ForkServer:
    """Off until conftest.py enables it, so that the benchmarks measure ordinary workers."""

    def __init__(self):
        self.enabled = False
        self._process = None
        self._folder = None

    def folder(self):
        """Where it listens. The first call starts it."""
        if self._process is None:
            self._folder = tempfile.mkdtemp(prefix="forks", dir="/tmp")  # a socket's path must be short
            with socket.create_server(f"{self._folder}/socket", family=socket.AF_UNIX) as listener:
                self._process = PRELOADED.Process(target=_serve, args=(listener, self._folder), daemon=True)
                self._process.start()
        return self._folder

    def wrap(self, command):
        """The Python command, changed so that its engine's workers are forked."""
        if not self.enabled:
            return command
        python, *words = command
        return [python, "-P", forked_worker.__file__, self.folder(), *words]

    def workers_of(self, pid):
        """The living workers that were forked for that process."""
        workers = []
        for record in Path(self._folder).glob(f"{pid}-*") if self._folder else ():
            with suppress(psutil.NoSuchProcess):
                workers.append(psutil.Process(int(record.name.partition("-")[2])))
        return workers

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            shutil.rmtree(self._folder, ignore_errors=True)


FORK_SERVER = ForkServer()


def _serve(listener, folder):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so no zombies
    tests_ended = multiprocessing.parent_process().sentinel
    while tests_ended not in wait([listener, tests_ended]):
        line, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _exit_after(_supervise, line, folder)
        line.close()


def _exit_after(function, *arguments):
    """Runs a forked process's work, and never returns to the code that forked it."""
    status = 1
    try:
        function(*arguments)
        status = 0
    except SystemExit as reason:
        print(reason, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _supervise(line, folder):
    """Forks one worker, and tells the engine how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, *_ = socket.recv_fds(line, 1, 4)
    engine = Connection(line.detach())
    engine_pid, command = engine.recv()
    if (pid := os.fork()) == 0:
        os.setsid()  # before the engine hears of it, since the engine kills by group
        Path(folder, f"{engine_pid}-{os.getpid()}").touch()
        engine.send(os.getpid())
        engine.close()
        _exit_after(_run_worker, descriptors, *command)
    for descriptor in descriptors:
        os.close(descriptor)
    _, status = os.waitpid(pid, 0)
    Path(folder, f"{engine_pid}-{pid}").unlink(missing_ok=True)
    with suppress(ConnectionError):
        engine.send(os.waitstatus_to_exitcode(status))


def _run_worker(descriptors, module, words, cwd, environment):
    streams, channels = descriptors[:3], descriptors[3:]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdin = os.fdopen(0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):  # which is how faults.py gets in
        importlib.import_module("sitecustomize")
    sys.argv[1:] = [*words, *map(str, channels)]
    runpy.run_module(module, run_name="__main__")
