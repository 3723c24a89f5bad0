"""Holds a real worker still in the middle of reading an adapter."""

import os
from contextlib import contextmanager, suppress

from tests.support.server import wait_until


@contextmanager
def held_read(adapter):
    """Gives a function that waits for a worker to be held. Workers look for a config beside the file: it is a pipe."""
    pipe = adapter.with_name("adapter_config.json")
    os.mkfifo(pipe)
    writers = []

    def has_a_reader():
        with suppress(OSError):
            writers.append(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        return writers

    try:
        yield lambda: wait_until(has_a_reader)
    finally:
        writers.append(os.open(pipe, os.O_RDWR))  # for a worker that is still waiting to open it
        pipe.unlink()
        for writer in writers:
            os.close(writer)
