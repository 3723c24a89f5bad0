"""The engine's side of `fork_server.py`: its workers are forked there, and it is none the wiser.

As a script, `python -P forked_worker.py FOLDER -m MODULE ...` (or `FOLDER SCRIPT ...`) runs a program in that way.
It imports only the standard library, so that the program's own imports stay as they are.
"""

import os
import runpy
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path


class ForkedWorker:
    """The part of `subprocess.Popen` that the engine uses."""

    def __init__(self, folder, channel, environment):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(f"{folder}/socket")
            socket.send_fds(line, [b"."], [channel, 1, 2])
            self._line = Connection(line.detach())
        self._line.send((os.getpid(), str(Path.cwd()), dict(environment)))
        self.pid = self._line.recv()
        self.returncode = None

    def poll(self):
        if self.returncode is None and self._line.poll():
            self.returncode = self._line.recv()
            self._line.close()
        return self.returncode


def popen_that_forks_workers(find_folder):
    """A replacement for `subprocess.Popen`, which starts everything else as usual."""

    class Popen(subprocess.Popen):
        def __new__(cls, args, *rest, **options):
            if isinstance(args, list) and args[-3:-1] == ["-m", "impasto.worker"]:
                return ForkedWorker(find_folder(), int(args[-1]), options["env"])
            return super().__new__(cls)

    return Popen


def _run(folder, *words):
    subprocess.Popen = popen_that_forks_workers(lambda: folder)
    if words[0] == "-m":
        sys.argv = list(words[1:])
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    _run(*sys.argv[1:])
