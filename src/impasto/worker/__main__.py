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

from impasto import logs
from impasto.errors import ConfigError, ImpastoError, as_failure
from impasto.messages import LORA_LANE, MAIN_LANE, Command, Done, Fatal, Lane
from impasto.tracing.tags import CURRENT_TAGS, tag_of_job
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
            command = channel.receive(lane)
            CURRENT_TAGS.set(tuple(dict.fromkeys(map(tag_of_job, command.ids))))
            done = execute(command)
            channel.send(replace(done, lane=lane))


def _start_logging() -> None:
    level = logs.level_from_environment(logging.INFO)
    file = os.environ.get(logs.FILE_VARIABLE)
    try:
        logs.configure_logging(Path(file) if file else None, level)
    except ConfigError as error:  # a log file that has gone is no reason to refuse a restart
        logs.configure_logging(level=level)
        logger.warning("%s", error)
    if logs.LEVEL_VARIABLE not in os.environ:  # a server sets it, and a script's terminal stays quiet
        logs.phase_logger.setLevel(logging.WARNING)


def main() -> None:
    set_environment()
    channel = Channel(int(sys.argv[1]))
    gc.disable()  # until the libraries are imported, which it would slow by a third
    with _reporting_failure(channel):
        _start_logging()
        launch = channel.receive_launch()
        with logs.startup_phase("importing", launch.worker_name):
            from impasto.worker.startup import start  # slow, so the channel is already watching for the engine's end

        runner, lanes, ready = start(launch)
        for stage in lanes.stages:
            lanes.start(stage, partial(_serve, channel, stage, runner.execute))
        runner.loras.start(partial(channel.receive, LORA_LANE), channel.send)
        channel.send(ready)
        _serve(channel, MAIN_LANE, runner.execute)
    channel.wait_for_end()  # leaving now would fail the other ranks too, and hide the cause among their errors


main()
