"""Ways for the event loop to wait: for a condition, and for an engine."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine
from impasto.promise import in_background

_POLL_SECONDS = 0.1


class Changes:
    """Wakes the tasks that wait for a condition, whenever it may have changed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


async def poll_until(condition: Callable[[], object]) -> None:
    """For a state of which nothing gives notice, such as a replica's."""
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)


async def start_engine(config: EngineConfig) -> Engine:
    """An engine whose workers are warm. If it cannot start, its devices are free again before this raises."""
    making = in_background(lambda: Engine(config))
    try:
        engine = await asyncio.wrap_future(making)
        await asyncio.wrap_future(engine.started)
    except BaseException:
        with suppress(Exception):
            await asyncio.wrap_future(in_background(lambda: making.result().close()))
        raise
    return engine


async def close_engine(engine: Engine) -> None:
    await asyncio.wrap_future(in_background(engine.close))
