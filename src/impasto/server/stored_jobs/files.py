"""What the store's files have in common."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from impasto.errors import StorageError


@contextmanager
def as_storage_error(failure: str) -> Iterator[None]:
    """Reports an OSError without its path, since clients and the health routes show the message."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{failure}: {error.strerror}") from None


def sync_folder(folder: Path) -> None:
    """Makes the folder's new names outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
