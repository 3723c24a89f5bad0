"""Pictures that wait in memory for `response_format=url`. The address is the secret, so fetching one needs no key."""

import asyncio
import secrets
from collections import OrderedDict

PICTURES_PATH = "/v1/images/files/"


class PictureUrls:
    """A store of pictures, bounded in bytes and in time. Used on the server's event loop only."""

    def __init__(self, lifetime: float, most_bytes: int) -> None:
        self._lifetime = lifetime
        self._most_bytes = most_bytes
        self._files: OrderedDict[str, tuple[bytes, asyncio.TimerHandle]] = OrderedDict()  # oldest first
        self._bytes = 0

    def keep(self, files: list[bytes], suffix: str) -> list[str]:
        """Stores the files and returns their paths. Older pictures make room, and those of one answer are all kept."""
        return self.keep_as([f"{secrets.token_urlsafe(24)}.{suffix}" for _ in files], files)

    def keep_as(self, names: list[str], files: list[bytes]) -> list[str]:
        """As `keep`, for pictures that have their names."""
        self._bytes += sum(map(len, files))
        while self._files and self._bytes > self._most_bytes:
            self._forget(next(iter(self._files)))
        for name, file in zip(names, files, strict=True):
            self._files[name] = file, asyncio.get_running_loop().call_later(self._lifetime, self._forget, name)
        return [PICTURES_PATH + name for name in names]

    def get(self, name: str) -> bytes | None:
        return self._files[name][0] if name in self._files else None

    def _forget(self, name: str) -> None:
        file, expiry = self._files.pop(name)
        expiry.cancel()
        self._bytes -= len(file)
