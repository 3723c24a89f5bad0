"""Groups of workers on a Ray cluster, as the engine sees them. Ray itself runs in another process, the bridge."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError, WorkerLostError
from impasto.executors.ray_connection import cluster_to_join
from impasto.executors.ray_head import LOST, HeadWatch, patience
from impasto.executors.ray_link import Link
from impasto.executors.ray_messages import Close, Closed, Forward, GroupNews, Join, Open, Placed
from impasto.messages import Command, Done, Lane, Ready

logger = logging.getLogger(__name__)

_REJOIN_SECONDS = 10  # that a start waits for a lost head. Failed starts are what ends the requests' wait
_CLOSE_SECONDS = 7  # a little longer than the bridge waits for a lost node


class RayBackend:
    """A `Backend` with one bridge at a time. After a loss, the next group to start makes another."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        address, runtime_env = cluster_to_join(config.ray_address)
        self._join = Join(config, model, address, runtime_env, sys.argv[0])
        self._keys = count()
        self._link: Link | None = None
        self._resource: str | None = None

    def __call__(self, index: int) -> "BridgedGroup":
        return BridgedGroup(self._connect, next(self._keys), index)

    def trouble(self) -> str | None:
        return self._link.watch.trouble() if self._link else None

    def close(self) -> None:
        if self._link:
            self._link.close()

    async def _connect(self) -> tuple[Link, str]:
        """A link that has joined the cluster, and the resource that serves as a device."""
        if self._link is None or self._link.has_ended:
            self._link = Link(self._join, HeadWatch(patience(), is_rejoining=self._link is not None))
        link = self._link
        if self._resource is None:
            # Chosen once: a replica that has lost every GPU node must wait for another, and not settle for CPUs.
            self._resource = await asyncio.wrap_future(link.joined)
            return link, self._resource
        try:
            await asyncio.wait_for(asyncio.wrap_future(link.joined), _REJOIN_SECONDS)
        except TimeoutError:
            raise WorkerLostError(f"{LOST}, and it does not answer a new one") from None
        except ImpastoError as error:
            raise WorkerLostError(f"cannot reach the Ray head again: {error}") from None
        return link, self._resource


class BridgedGroup:
    """A `WorkerGroup` that stands for a `RayGroup` in the bridge."""

    def __init__(self, connect: Callable[[], Awaitable[tuple[Link, str]]], key: int, index: int) -> None:
        self.pids: list[int] = []  # each on its own node
        self.description = "a Ray cluster"
        self._connect = connect
        self._key = key
        self._index = index
        self._link: Link | None = None
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._is_over = asyncio.Event()  # the bridge has closed the group, or has itself ended

    async def start(self, samples: dict[str, bytes]) -> Ready:
        link, resource = await self._connect()
        link.listen(self._key, partial(_call_soon, asyncio.get_running_loop(), self._take))
        self._link = link
        link.send(Open(self._key, self._index, resource, samples))
        return await self._next_answer()

    def send(self, lane: Lane, command: Command) -> None:
        assert self._link is not None
        self._link.send(Forward(self._key, lane, command))

    async def receive(self) -> list[Done]:
        return await self._next_answer()

    async def close(self) -> None:
        if self._link is None:
            return
        self._link.send(Close(self._key))
        try:
            await asyncio.wait_for(self._is_over.wait(), _CLOSE_SECONDS)
        except TimeoutError:  # the order stands, and is carried out if the head comes back
            logger.warning("Ray did not confirm that the workers on %s ended", self.description)
        finally:
            self._link.forget(self._key)
            self.pids = []

    async def _next_answer(self) -> Any:
        answer = await self._answers.get()
        if isinstance(answer, ImpastoError):
            raise answer
        return answer

    def _take(self, news: GroupNews) -> None:
        if isinstance(news, Placed):
            self.description = news.description
            self.pids = news.pids
        elif not isinstance(news, Closed):
            self._answers.put_nowait(news)
        if isinstance(news, Closed) or (self._link and self._link.has_ended):
            self._is_over.set()


def _call_soon(loop: asyncio.AbstractEventLoop, take: Callable[[GroupNews], None], news: GroupNews) -> None:
    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(take, news)
