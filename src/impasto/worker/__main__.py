"""`python -m impasto.worker FD`, where FD is this worker's end of a socket pair to the engine."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from impasto.errors import ImpastoError, as_failure
from impasto.logs import configure_logging
from impasto.messages import MAIN_LANE, Command, Done, Fatal, Lane
from impasto.worker.channel import Channel

logger = logging.getLogger("impasto.worker")


def _set_environment() -> None:
    """Defaults that the libraries read as they are imported."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "impasto"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "compiled"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a handful of kernels does not repay a pool of processes
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # OpenMP's threads spin for milliseconds at each barrier, which starves any that must share a core.
        **({} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "10000"}),
        "TOKENIZERS_PARALLELISM": "false",
        "DIFFUSERS_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@contextmanager
def _reporting_failure(channel: Channel) -> Iterator[None]:
    try:
        yield
    except ImpastoError as error:
        channel.send(Fatal(error))
    except Exception as error:
        logger.exception("A worker failed")
        channel.send(Fatal(as_failure(error)))


def _serve(channel: Channel, lane: Lane, execute: Callable[[Command], Done]) -> None:
    """Answers one lane's commands, until one of them fails the worker."""
    with _reporting_failure(channel):
        while True:
            done = execute(channel.receive(lane))
            channel.send(replace(done, lane=lane))


def main() -> None:
    configure_logging()
    _set_environment()
    channel = Channel(int(sys.argv[1]))
    gc.disable()  # until the libraries are imported, which it would slow by a third
    with _reporting_failure(channel):
        from impasto.worker.startup import start  # slow, so the channel is already watching for the engine's end

        runner, lanes, ready = start(channel.receive_launch())
        for stage in lanes.stages:
            lanes.start(stage, partial(_serve, channel, stage, runner.execute))
        channel.send(ready)
        _serve(channel, MAIN_LANE, runner.execute)
    channel.wait_for_end()  # leaving now would fail the other ranks too, and hide the cause among their errors


main()
