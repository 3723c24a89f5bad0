"""What a batch needs of a model, whether that runs here or behind a server."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from impasto.batch.rows import Row
from impasto.errors import ImpastoError

PNG_QUALITY = 33  # as `output_compression`: zlib's default level, since these files are kept


class StoppedError(ImpastoError):
    """No further row could succeed, so the run ends. What is missing stays so, for the next."""


@dataclass(frozen=True)
class Made:
    """A row's files, each as its bytes and its seed."""

    files: list[tuple[bytes, int]]
    warning: str = ""


class Maker(Protocol):
    """Makes rows' files. Any ImpastoError but StoppedError is the failure of one row."""

    suffix: str
    concurrency: int  # the open rows that keep its devices full

    def check(self, row: Row) -> Any:
        """Refuses what it can without the model loaded. Returns what decides the row's files, besides the row."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Within this, `make` may be called. Only now is the model loaded."""

    async def make(self, row: Row) -> Made: ...
