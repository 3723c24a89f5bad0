"""The front's side of `fork_server.py`: the processes that it starts from `impasto.worker` are forked there.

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

_HELPERS = ("impasto.worker.census", "impasto.worker.signature")  # which answer one question through a pipe


class ForkedProcess:
    """`python -m MODULE WORDS... CHANNELS...`, with the part of `subprocess.Popen` that the engine uses."""

    def __init__(self, folder, module, environment, words=(), channels=()):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(f"{folder}/socket")
            socket.send_fds(line, [b"."], [0, 1, 2, *channels])
            self._line = Connection(line.detach())
        self._line.send((os.getpid(), (module, words, str(Path.cwd()), dict(environment))))
        self.pid = self._line.recv()
        self.returncode = None

    def poll(self):
        return self.wait() if self.returncode is not None or self._line.poll() else None

    def wait(self):
        if self.returncode is None:
            with self._line:
                self.returncode = self._line.recv()
        return self.returncode


def popen_that_forks_workers(find_folder):
    """A replacement for `subprocess.Popen`, which starts everything else as usual."""

    class Popen(subprocess.Popen):
        def __new__(cls, args, *rest, **options):
            if _module_of(args) == "impasto.worker":
                return ForkedProcess(find_folder(), "impasto.worker", options["env"], channels=options["pass_fds"])
            return super().__new__(cls)

        def __init__(self, args, *rest, **options):
            if _module_of(args) in _HELPERS:  # this script lends the helper its pipes
                args = [sys.executable, "-P", __file__, find_folder(), *args[2:]]
            super().__init__(args, *rest, **options)

    return Popen


def _module_of(command):
    return command[3] if isinstance(command, list) and command[1:3] == ["-P", "-m"] else None


def _run(folder, *words):
    subprocess.Popen = popen_that_forks_workers(lambda: folder)
    if words[0] != "-m":
        sys.argv = list(words)
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")
    elif words[1] in _HELPERS:
        sys.exit(ForkedProcess(folder, words[1], os.environ, words[2:]).wait())
    else:
        sys.argv = list(words[1:])
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(*sys.argv[1:])
