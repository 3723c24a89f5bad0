"""Requests and video jobs from their arrival to their end, so that the bounds and a drain cover what the engine
does not hold: uploads in flight, and answers that are being encoded. Used on the server's event loop only."""

import asyncio
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from impasto.engine.engine import Engine
from impasto.errors import OverloadedError, UnavailableError

_STOPPING = "the server is shutting down"


@dataclass(eq=False)
class Place:
    task: asyncio.Task[Any]
    size: int  # bytes
    submitted: bool = False  # from then on the engine counts the request


class Lobby:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._places: set[Place] = set()
        self.draining = False

    def trouble(self) -> str | None:
        """Why the server is not ready, or None if it is."""
        return _STOPPING if self.draining else self._engine.trouble()

    def check_open(self) -> None:
        """A restart is no reason to refuse: requests wait for it."""
        if self.draining or not self._engine.started.done():
            raise UnavailableError(_STOPPING if self.draining else "the model is loading")

    def admit(self, size: int) -> Place:
        """A place for as long as the current task runs. Raises if there is none."""
        self.check_open()
        self._check_room(size, more=size)
        most = self._engine.config.max_queued_requests
        if self._engine.open_requests + sum(not place.submitted for place in self._places) >= most:
            raise OverloadedError(f"the queue is full: {most} requests are open (max_queued_requests)")
        return self.enter(None, size)

    def enter(self, task: asyncio.Task[Any] | None, size: int) -> Place:
        """For work that needs no room, or has been accepted already. By default the task is the current one."""
        task = task or asyncio.current_task()
        assert task is not None
        self._places.add(place := Place(task, size))
        task.add_done_callback(lambda _: self._places.remove(place))
        return place

    def grow(self, place: Place, size: int) -> None:
        """For a body that did not state its length."""
        if size > place.size:
            self._check_room(size, more=size - place.size)
            place.size = size

    @property
    def empty(self) -> bool:
        return not self._places

    def dismiss(self) -> None:
        """Open requests get 503. Video jobs stay in the store, for the next start."""
        for place in self._places:
            place.task.cancel()

    def _check_room(self, size: int, more: int) -> None:
        if size > (most := self._engine.config.max_queued_bytes):  # so trying again would not help
            raise HTTPException(413, f"the body is larger than {most:d} bytes (max_queued_bytes)")
        self._engine.check_room(more + sum(place.size for place in self._places))
