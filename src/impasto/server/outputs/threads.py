"""Threads that wait for the output store. Unlike an executor's, they cannot hold up the exit."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from impasto.promise import in_background
from impasto.server.outputs.backend import OutputStoreError

T = TypeVar("T")

_WAIT_SECONDS = 10


class Threads:
    """Runs at most so many calls at once. Used on the server's event loop only."""

    def __init__(self, most: int) -> None:
        self._free = asyncio.Semaphore(most)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        def free(answer: asyncio.Future[T]) -> None:
            self._free.release()
            answer.exception()  # counts as seen, since the caller may have gone

        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                await self._free.acquire()
        except TimeoutError:
            raise OutputStoreError("it is too slow for the calls that wait") from None
        answer = asyncio.wrap_future(in_background(lambda: function(*arguments)))
        answer.add_done_callback(free)
        return await asyncio.shield(answer)
