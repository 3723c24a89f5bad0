"""`python -m impasto.worker FD`, where FD is this worker's end of a socket pair to the engine."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from impasto.errors import ImpastoError, as_failure
from impasto.logs import configure_logging
from impasto.messages import MAIN_LANE, Command, Done, Fatal, Lane
from impasto.worker.channel import Channel
from impasto.worker.environment import set_environment

logger = logging.getLogger("impasto.worker")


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
    set_environment()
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
