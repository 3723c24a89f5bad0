"""Pictures in the output store. Each is first written to a spool on this machine, and stays until it is stored."""

import asyncio
import hashlib
import io
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto.errors import ConfigError, StorageError
from impasto.server.guards.budget import Budget, in_mib
from impasto.server.outputs import layout
from impasto.server.outputs.backend import Backend, OutputStoreError, read
from impasto.server.outputs.folder import FolderBackend
from impasto.server.outputs.store import OutputStore
from impasto.server.outputs.threads import Threads

logger = logging.getLogger(__name__)

_UPLOAD_SECONDS = 2  # that an answer waits for its pictures to be stored


class StoredPictures:
    """Servers on one machine may share a spool: any of them uploads what it finds there."""

    def __init__(self, store: OutputStore, spools: Path, most_bytes: int) -> None:
        self._store = store
        self._spool = FolderBackend(spools / hashlib.sha256(store.location.encode()).hexdigest()[:16])
        self._most_bytes = most_bytes
        self._disk = Threads(8)
        self._sizes: dict[str, int] = {}  # of the spooled pictures, by key
        self._in_hand: set[str] = set()  # by a request, which uploads them itself
        self._lock = threading.Lock()
        self._is_stuck = False
        try:
            self._spool.create()
            self._spool.put(layout.PROBE, io.BytesIO())
            self._spool.delete(layout.PROBE)
            self._scan(time.time())
        except OutputStoreError as error:
            raise ConfigError(f"cannot spool pictures in {str(spools)!r} (--output-spool): {error.reason}") from None

    @property
    def backlog(self) -> int:
        return len(self._sizes)

    @property
    def spooled_bytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    @property
    def is_uploading(self) -> bool:
        """Whether pictures wait, and none has failed since the spool was last emptied."""
        return bool(self._sizes) and not self._is_stuck

    def check_room(self) -> None:
        """Refuses new work while the spool is full. A picture that has been made is spooled even then."""
        if (size := self.spooled_bytes) >= self._most_bytes:
            raise StorageError(
                f"{in_mib(size)} of pictures wait for the output store, which is the limit (--output-spool-size);"
                " try later, or with response_format=b64_json"
            )

    async def keep(self, files: list[bytes], suffix: str, lifetime: float) -> list[str]:
        """Returns the pictures' names once they are on disk, and in the store too unless that is down or slow."""
        expires_at = time.time() + lifetime
        names = [layout.new_picture_name(expires_at, suffix) for _ in files]
        keys = list(map(layout.picture_key, names))
        self._in_hand.update(keys)
        try:
            for key, file in zip(keys, files, strict=True):
                await self._write(key, file)
            with suppress(OutputStoreError, TimeoutError):  # then `upload_spooled` takes over
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    for key in keys:
                        if not self._store.trouble and key in self._sizes:
                            await self._store.change(self._upload, key)
        finally:
            self._in_hand.difference_update(keys)
        return names

    async def get(self, name: str, outputs: Budget) -> bytes | None:
        """A picture, from the spool or else the store. It counts as an output while it is read."""
        key = layout.picture_key(name)
        if (layout.expiry_of(key) or 0) <= time.time():
            return None
        with suppress(OutputStoreError):  # a broken spool hides nothing that is stored
            if file := await _read_counted(self._spool, key, self._disk.call, outputs):
                return file
        return await _read_counted(self._store.backend, key, self._store.look_up, outputs)

    def upload_spooled(self, now: float) -> None:
        """Uploads all that waits, up to the first failure. It blocks."""
        try:
            for key in self._scan(now):
                if key not in self._in_hand:
                    with self._store.noting_trouble():
                        self._upload(key)
        except OutputStoreError:
            self._is_stuck = True
            raise
        self._is_stuck = False

    async def _write(self, key: str, file: bytes) -> None:
        try:
            await self._disk.call(self._spool.put, key, io.BytesIO(file))
        except OutputStoreError as error:
            logger.error("A picture cannot be spooled, so it goes straight to the output store: %s", error.reason)
            try:
                await self._store.change(self._store.backend.put, key, io.BytesIO(file))
            except OutputStoreError:
                logger.error("A picture is only in this process's memory, and its URL ends with that")
        else:
            with self._lock:
                self._sizes[key] = len(file)

    def _upload(self, key: str) -> None:
        with self._spool.reading(key) as file:
            if file is not None:  # or another server has been quicker
                self._store.backend.put(key, file)
        self._store.expect_expiry(layout.expiry_of(key) or 0)
        self._remove(key)

    def _scan(self, now: float) -> list[str]:
        """The spooled pictures that have not expired. It counts those of other processes in."""
        with self._lock:
            known = set(self._sizes)
        expiries = {key: expiry for key in self._spool.keys(layout.PICTURES) if (expiry := layout.expiry_of(key))}
        expired = {key for key, expiry in expiries.items() if expiry <= now}
        if expired:
            logger.warning("%d pictures expired before the output store took them", len(expired))
        for key in expired | (known - expiries.keys()):
            self._remove(key)
        waiting = [key for key in expiries if key not in expired]
        found = {key: size for key in waiting if key not in known and (size := self._spool.size(key))}
        with self._lock:
            self._sizes |= found
        return waiting

    def _remove(self, key: str) -> None:
        self._spool.delete(key)
        with self._lock:
            self._sizes.pop(key, None)


async def _read_counted(
    backend: Backend, key: str, call: Callable[..., Awaitable[Any]], outputs: Budget
) -> bytes | None:
    size = await call(backend.size, key)
    if size is None:
        return None
    claim = outputs.take(size)
    try:
        return await call(read, backend, key)
    finally:
        outputs.release(claim)
