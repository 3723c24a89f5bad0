"""Runs a command for a limited time, and ends everything that it started."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu_report import ROOT

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 10  # for a killed process to give back its card's memory


def run_limited(command: Sequence[str], log: Path, seconds: float, environment: Mapping[str, str]) -> int | None:
    """The command's exit status, or None if its time ran out. Its output is added to the log.

    A server's workers have sessions of their own and may outlive their parent, so descendants are noted as they appear.
    """
    deadline = time.monotonic() + seconds
    with log.open("a") as output:
        streams = dict(stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, **streams)
    started = {psutil.Process(process.pid)}
    try:
        while process.poll() is None and (left := deadline - time.monotonic()) > 0:
            started |= _descendants(started)
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(left, _POLL_SECONDS))
        return process.poll()
    finally:
        _kill(started | _descendants(started))
        process.poll()


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    """Each search reads the whole process table, so a process that one has found gets none of its own."""
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=psutil.Process.create_time):
        if process not in found and process.is_running():
            with suppress(psutil.NoSuchProcess):
                found.update(process.children(recursive=True))
    return found


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # also if another process has its id by now
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
