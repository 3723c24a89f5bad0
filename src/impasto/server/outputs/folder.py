"""Objects as files in a folder: an output store of that kind, and the spool."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from impasto.server.outputs.backend import OutputStoreError
from impasto.server.stored_jobs.files import write_whole


class FolderBackend:
    """A `Backend`. While the folder itself is missing, as when its mount is, the store counts as down."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def create(self) -> None:
        with _as_store_error():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, key: str, content: IO[bytes]) -> None:
        with self._at(key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content, self._root / "drafts")

    def size(self, key: str) -> int | None:
        with self._at(key) as path, suppress(FileNotFoundError):
            return path.stat().st_size
        return None

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes] | None]:
        with self._at(key) as path, ExitStack() as stack:
            file = None
            with suppress(FileNotFoundError):
                file = stack.enter_context(path.open("rb"))
            yield file

    def delete(self, key: str) -> None:
        with self._at(key) as path:
            path.unlink(missing_ok=True)

    def keys(self, folder: str) -> Iterator[str]:
        with self._at(folder) as path:
            names = sorted(each.name for each in path.iterdir()) if path.exists() else []
        return (f"{folder}/{name}" for name in names)

    @contextmanager
    def _at(self, key: str) -> Iterator[Path]:
        with _as_store_error():
            if not self._root.is_dir():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            yield self._root / key


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_refusal = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR)
        raise OutputStoreError(error.strerror or type(error).__name__, is_refusal) from None
