"""A fleet's queues taken together, for the server's admission, which does not yet know a request's model."""

from collections.abc import Callable, Collection
from concurrent.futures import Future

from impasto.config.engine import EngineConfig
from impasto.errors import OverloadedError
from impasto.promise import promise
from impasto.server.fleet.member import Member


class Totals:
    """It has room for every model's requests, so that one's flood refuses none of another's. Bytes are shared."""

    def __init__(self, members: Callable[[], Collection[Member]]) -> None:
        self._members = members
        self.started: Future[None] = promise()
        self.started.set_result(None)  # each model answers for its own loading

    @property
    def config(self) -> EngineConfig:
        configs = [member.engine.config for member in self._members()] or [EngineConfig()]
        bounds = dict(
            max_queued_requests=sum(config.max_queued_requests for config in configs),
            max_queued_bytes=max(config.max_queued_bytes for config in configs),
        )
        return configs[0].model_copy(update=bounds)

    @property
    def open_requests(self) -> int:
        return sum(engine.open_requests for member in self._members() for engine in member.versions)

    def trouble(self) -> str | None:
        return None

    def check_room(self, size: int = 0) -> None:
        most = self.config.max_queued_bytes
        if size + sum(member.status()["queued_bytes"] for member in self._members()) > most:
            raise OverloadedError(f"the queue is full: it holds at most {most:d} bytes (max_queued_bytes)")
