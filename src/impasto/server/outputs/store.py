"""The output store of a process: its backend, whether that answers, and the expiry of its objects."""

import asyncio
import io
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from impasto.errors import ConfigError
from impasto.server.outputs import layout
from impasto.server.outputs.backend import Backend, OutputStoreError, read
from impasto.server.outputs.folder import FolderBackend
from impasto.server.outputs.threads import Threads

T = TypeVar("T")

logger = logging.getLogger(__name__)

_DOUBTFUL_SECONDS = 2
_SWEEP_SECONDS = 60  # at the most, for the objects of other servers, which may be gone


class OutputStore:
    """Raises ConfigError for a store that is wrongly set up. One that is merely down starts with its `trouble`."""

    def __init__(self, location: str) -> None:
        self.backend, self.location = _open(location)
        self.trouble: str | None = None  # why the last call failed
        self._readers = Threads(16)
        self._writers = Threads(16)  # apart, so that strangers who ask for pictures cannot delay an upload
        self._next_sweep = 0.0
        self._probe_expiry = inf  # a write that timed out may land after its deletion, so a sweep deletes it again
        self._sweep_lock = threading.Lock()
        try:
            self._probe()
        except OutputStoreError as error:
            if error.is_refusal:
                raise ConfigError(f"cannot keep results in {location!r} (--output-store): {error.reason}") from None
            self._note(error.reason)

    async def fetch(self, function: Callable[..., T], *arguments: Any) -> T:
        """The result of a call that reads from the backend."""
        return await self._readers.call(function, *arguments)

    async def look_up(self, function: Callable[..., T], *arguments: Any) -> T:
        """As `fetch`, for a short call. A store that is in trouble may still answer reads, but is not waited for."""
        try:
            async with asyncio.timeout(_DOUBTFUL_SECONDS if self.trouble else None):
                return await self.fetch(function, *arguments)
        except TimeoutError:
            raise OutputStoreError("it does not answer") from None

    async def change(self, function: Callable[..., T], *arguments: Any) -> T:
        """The result of a call that writes to the backend."""
        with self.noting_trouble():
            return await self._writers.call(function, *arguments)

    @contextmanager
    def noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except OutputStoreError as error:
            self._note(error.reason)
            raise
        self._note(None)

    def expect_expiry(self, when: float) -> None:
        with self._sweep_lock:
            self._next_sweep = min(self._next_sweep, when)

    def sweep(self, now: float) -> None:
        """Deletes the expired objects, whichever server stored them, if any may be due. It blocks."""
        with self._sweep_lock:
            if now < self._next_sweep:
                return
            self._next_sweep = now + _SWEEP_SECONDS
        try:
            for folder in (layout.PICTURES, layout.EXPIRIES):
                self._sweep_folder(folder, now)
            if now >= self._probe_expiry:
                self.backend.delete(layout.PROBE)
                self._probe_expiry = inf
        except OutputStoreError as error:
            self._note(error.reason)
            self.expect_expiry(now)
            raise

    def recheck(self) -> None:
        """Finds out whether the trouble is over, by a write: a store that is full still answers reads. It blocks."""
        if self.trouble:
            with self.noting_trouble():
                self._probe()

    def _sweep_folder(self, folder: str, now: float) -> None:
        for key in self.backend.keys(folder):
            expiry = layout.expiry_of(key)
            if expiry is None:
                continue  # not ours
            if expiry > now:
                self.expect_expiry(expiry)
                return
            for each in layout.expiring_with(key):
                self.backend.delete(each)

    def _probe(self) -> None:
        """Does each thing once, so that a missing permission shows at the start."""
        next(self.backend.keys(layout.PICTURES), None)  # before any write, for which some servers make the bucket
        self.backend.put(layout.PROBE, io.BytesIO(b"probe"))
        read(self.backend, layout.PROBE)
        self.backend.delete(layout.PROBE)
        self._probe_expiry = time.time() + _SWEEP_SECONDS

    def _note(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            logger.warning("The output store is down, so results wait on this machine: %s", trouble)
        elif self.trouble and not trouble:
            logger.info("The output store works again")
        self.trouble = trouble


def _open(location: str) -> tuple[Backend, str]:
    """The backend, and its location in one spelling."""
    if location.startswith("s3://"):
        from impasto.server.outputs.s3 import S3Backend

        return S3Backend(location), location.rstrip("/")
    if not location.strip() or ":/" in location or location.lower().startswith("s3:"):
        raise ConfigError("--output-store must be s3://BUCKET/PREFIX or a folder")
    folder = Path(location).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot keep results in {location!r} (--output-store): {error.strerror}") from None
    return FolderBackend(folder), str(folder)
