"""Why a worker's process ended, as far as the system shows it. Blame rests on that."""

import signal
from collections import deque
from contextlib import suppress
from pathlib import Path

from impasto.errors import ImpastoError, OutOfMemoryError, WorkerFaultError, WorkerLostError

_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_VMSTAT = Path("/proc/vmstat")
_READINGS = 15  # a second apart; a large process takes several to die


class OomKills:
    """Follows the kernel's count of the processes that it has killed for memory. Only Linux has one."""

    def __init__(self) -> None:
        self._readings = deque([_oom_kills()], maxlen=_READINGS)

    def read(self) -> None:
        self._readings.append(_oom_kills())

    def has_just_risen(self) -> bool:
        return _oom_kills() > self._readings[0]


def ending(worker_name: str, status: int, oom_kills: OomKills) -> ImpastoError:
    """The error for a worker that has ended with this exit status, and without a word."""
    if status >= 0:
        return WorkerFaultError(f"{worker_name} exited with status {status}")
    cause = f"{worker_name} was ended by signal {-status}"
    if -status == signal.SIGKILL and oom_kills.has_just_risen():
        return OutOfMemoryError(f"{cause}, since the system ran out of memory")
    return WorkerLostError(cause) if -status in _SENT_BY_OTHERS else WorkerFaultError(cause)


def _oom_kills() -> int:
    with suppress(OSError):
        for line in _VMSTAT.read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
