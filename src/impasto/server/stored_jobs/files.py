"""What the store's files have in common."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from impasto.errors import StorageError

_ABANDONED_SECONDS = 3600


@contextmanager
def as_storage_error(failure: str) -> Iterator[None]:
    """Reports an OSError without its path, since clients and the health routes show the message."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{failure}: {error.strerror}") from None


def write_whole(path: Path, content: IO[bytes], drafts: Path) -> None:
    """Writes a file durably, by way of a draft, so that no reader sees a part. It clears drafts that a kill left."""
    drafts.mkdir(exist_ok=True)
    for other in drafts.glob("*.draft"):
        with suppress(FileNotFoundError):
            if other.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                other.unlink()
    draft = drafts / f"{secrets.token_hex(16)}.draft"
    try:
        with draft.open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the folder's new names outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
