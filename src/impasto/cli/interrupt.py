"""Ctrl-C while there is nothing to clean up."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130  # the shell's status for it


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Makes Ctrl-C end the process at once.

    KeyboardInterrupt would not do: an import may turn it into a traceback, and a download waits for its threads.
    """
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
