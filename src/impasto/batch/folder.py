"""The output folder: one run at a time, files that appear whole, and no file replaced that is not the batch's own."""

import errno
import fcntl
import hashlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from impasto.batch.journal import Journal, Result, StoredFile
from impasto.batch.maker import Made, StoppedError
from impasto.batch.recipes import file_checksum
from impasto.errors import ConfigError, RequestError

STATE = ".impasto-batch"  # no id begins with a dot

_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG)  # as some file systems say of `?` or `:`


class Folder:
    """A folder that this process has locked. With `overwrite`, it replaces files that it did not write."""

    def __init__(self, path: Path, journal: Journal, overwrite: bool) -> None:
        self.path = path
        self.journal = journal
        self.overwrite = overwrite
        self.draft = path / STATE / "draft"  # the one file that is being written

    def holds(self, file: StoredFile) -> bool:
        """Whether the file is there as it was written. As in git, it is read only if its time has changed."""
        path = self.path / file.name
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                return False
            return status.st_mtime_ns == file.modified or file_checksum(path) == file.checksum
        except OSError:
            return False

    def check_free(self, name: str) -> None:
        """Raises RequestError if a file of this name would replace something that must stay."""
        path = self.path / name
        try:
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                raise RequestError(f"{name!r} is a folder")
            is_file = stat.S_ISREG(status.st_mode)
            if self.overwrite or (is_file and status.st_size == 0):
                return
            if is_file and self.journal.has_written(name, file_checksum(path)):
                return
        except FileNotFoundError:
            return
        except OSError as error:
            raise RequestError(f"cannot examine {name!r}: {error.strerror}") from None
        what = "was not written by this batch, or has changed since" if is_file else "is a link or a special file"
        raise RequestError(f"{name!r} {what}; move it away, or pass --overwrite")

    def store(self, row_id: str, names: list[str], made: Made, recipe: str, source: str) -> None:
        """Writes a row's files. The journal comes first, so that a kill leaves no file that it does not know."""
        for name in names:
            self.check_free(name)
        self._remove_earlier(row_id, names)
        now = time.time_ns()
        files = [
            StoredFile(name, seed, hashlib.sha256(data).hexdigest(), len(data), now)
            for name, (data, seed) in zip(names, made.files, strict=True)
        ]
        for file in files:
            self.journal.note_written(file.name, file.checksum)
        self.journal.note_result(row_id, Result(recipe, source, files, made.warning))
        self.journal.commit()
        for file, (data, _) in zip(files, made.files, strict=True):
            self.draft.write_bytes(data)
            os.utime(self.draft, ns=(now, now))
            self.publish(file.name)

    def publish(self, name: str) -> None:
        """Gives the draft its name. A link of that name is replaced, and never followed."""
        with self.draft.open("rb") as file:
            os.fsync(file.fileno())
        try:
            self.draft.replace(self.path / name)
        except OSError as error:
            if error.errno in _BAD_NAME:
                raise RequestError(f"the file system refuses the name {name!r}: {error.strerror}") from None
            raise

    def _remove_earlier(self, row_id: str, names: list[str]) -> None:
        """Removes what the row made before under other names, unless someone has changed it or a row now owns it."""
        earlier = self.journal.result(row_id)
        own_line = self.journal.line_with_id(row_id)
        for file in earlier.files if earlier else ():
            owner = self.journal.line_with_id(Path(file.name).stem)
            if file.name not in names and owner in (None, own_line) and self.holds(file):
                (self.path / file.name).unlink()


@contextmanager
def open_folder(path: Path, overwrite: bool = False) -> Iterator[Folder]:
    """Makes and locks the folder. Within it, a failure of the disk or of the journal becomes StoppedError."""
    state = path / STATE
    try:
        with ExitStack() as stack:
            state.mkdir(parents=True, exist_ok=True)
            if any(each.is_symlink() for each in (state, *state.iterdir())):
                raise ConfigError(f"{str(state)!r} must be a folder of the batch's own, with no links")
            lock = stack.enter_context((state / "lock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another batch is writing to {str(path)!r}") from None
            folder = Folder(path, stack.enter_context(closing(Journal(state / "journal.sqlite"))), overwrite)
            stack.callback(folder.draft.unlink, missing_ok=True)
            yield folder
    except (OSError, sqlite3.OperationalError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StoppedError(f"cannot write to {str(path)!r}: {reason}; once it can be, run the same command") from None
    except sqlite3.DatabaseError as error:
        raise StoppedError(f"the journal in {str(state)!r} is damaged ({error}); delete it to start anew") from None
