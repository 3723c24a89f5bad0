"""Gives pictures their URLs, and finds them again: in memory, or in the output store."""

from fastapi import Request as HttpRequest

from impasto.server.guards.budget import Budget
from impasto.server.options import HttpOptions
from impasto.server.outbound.destinations import Destinations
from impasto.server.picture_urls import PictureUrls


class Publisher:
    """One serves all models. Used on the server's event loop only."""

    def __init__(self, options: HttpOptions | None = None, destinations: Destinations | None = None) -> None:
        self.destinations = destinations or Destinations()
        self._options = options or HttpOptions()
        self._in_memory = PictureUrls(self._options.image_url_ttl, self._options.image_url_memory)
        self._stored = self.destinations.pictures

    def check_room(self) -> None:
        """Raises if more pictures could not be kept, so that none is made in vain."""
        if self._stored:
            self._stored.check_room()

    async def publish(self, files: list[bytes], suffix: str, http: HttpRequest) -> list[str]:
        """Keeps the pictures, and returns their URLs."""
        if self._stored:
            names = await self._stored.keep(files, suffix, self._options.image_url_ttl)
            paths = self._in_memory.keep_as(names, files)
        else:
            paths = self._in_memory.keep(files, suffix)
        base = (self._options.public_url or str(http.base_url)).rstrip("/")
        return [base + path for path in paths]

    async def get(self, name: str, budget: Budget) -> bytes | None:
        file = self._in_memory.get(name)
        if file is None and self._stored:
            return await self._stored.get(name, budget)
        return file
