"""Where a process sends its results. One is made at the start, and serves every model."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from impasto.server.outbound.courier import Courier
from impasto.server.outbound.webhooks import make_webhooks
from impasto.server.outputs.backend import OutputStoreError
from impasto.server.outputs.pictures import StoredPictures
from impasto.server.outputs.store import OutputStore
from impasto.server.stored_jobs.outbox import OUTPUT_STORE

logger = logging.getLogger(__name__)

SPOOL_BYTES = 10 * 2**30
_LONGEST_PAUSE = 30
_REPORT_SECONDS = 60
_WEBHOOK_GRACE_SECONDS = 1  # that a drain waits for a receiver


@dataclass(frozen=True)
class DestinationOptions:
    output_store: str | None = None
    spool: Path = Path("~/.local/state/impasto/spool")
    spool_bytes: int = SPOOL_BYTES
    webhook_urls: Sequence[str] = field(default=(), repr=False)
    webhook_secret: str | None = field(default=None, repr=False)


def store_pause(failures: int) -> float:
    """How long to leave the output store alone after so many failures in a row."""
    return min(2 ** min(failures, 10), _LONGEST_PAUSE)


class Destinations:
    """The webhooks, and the output store with its pictures and its upkeep. By default there is none of them."""

    def __init__(self, options: DestinationOptions | None = None) -> None:
        options = options or DestinationOptions()
        self.webhooks = make_webhooks(options.webhook_urls, options.webhook_secret)
        self.names = [webhook.destination for webhook in self.webhooks]  # as an outbox has them
        self.couriers: set[Courier] = set()  # of every model that is open
        self.store: OutputStore | None = None
        self.pictures: StoredPictures | None = None
        self._closed = threading.Event()
        if options.output_store is not None:
            self.store = OutputStore(options.output_store)
            self.pictures = StoredPictures(self.store, options.spool.expanduser(), options.spool_bytes)
            self.names.append(OUTPUT_STORE)
            arguments = (self.store, self.pictures)
            threading.Thread(target=self._maintain, args=arguments, name="impasto-spool", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self.pictures and self.pictures.backlog + self.backlog(OUTPUT_STORE):
            self._report(self.pictures)

    def backlog(self, destination: str) -> int:
        return sum(courier.backlog for courier in self.couriers.copy() if courier.destination == destination)

    @property
    def is_busy(self) -> bool:
        """Whether a drain should wait: for an output store that works, or a moment for a receiver."""
        busy = [(each.destination, each.busy_since) for each in self.couriers if each.busy_since is not None]
        recent = time.monotonic() - _WEBHOOK_GRACE_SECONDS
        if any(destination != OUTPUT_STORE and since > recent for destination, since in busy):
            return True
        if self.store is None or self.pictures is None or self.store.trouble:
            return False
        return self.pictures.is_uploading or any(destination == OUTPUT_STORE for destination, _ in busy)

    def _maintain(self, store: OutputStore, pictures: StoredPictures) -> None:
        failures = 0
        next_report = 0.0
        while not self._closed.is_set():
            # The sweep goes on when uploads fail, since a store that is full takes deletions.
            duties = (partial(store.sweep, time.time()), partial(pictures.upload_spooled, time.time()), store.recheck)
            outcomes = [_succeeds(duty) for duty in duties]
            failures = 0 if all(outcomes) else failures + 1
            if store.trouble and pictures.backlog + self.backlog(OUTPUT_STORE) and time.monotonic() > next_report:
                next_report = time.monotonic() + _REPORT_SECONDS
                self._report(pictures)
            self._closed.wait(store_pause(failures))

    def _report(self, pictures: StoredPictures) -> None:
        waiting = (pictures.backlog, pictures.spooled_bytes, self.backlog(OUTPUT_STORE))
        logger.warning("Waiting for the output store: %d pictures (%d bytes) and %d video jobs", *waiting)


def _succeeds(duty: Callable[[], None]) -> bool:
    try:
        duty()
        return True
    except OutputStoreError:  # which the store has logged
        return False
    except Exception:
        logger.exception("The upkeep of the output store met an internal error")
        return False
