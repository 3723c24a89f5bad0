"""The job database's file: transactions that notice when it is lost, damaged or replaced, and its repair."""

import fcntl
import json
import logging
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary

from impasto.errors import StorageError
from impasto.server.stored_jobs.files import as_storage_error, sync_folder
from impasto.server.stored_jobs.salvage import is_sound, salvage
from impasto.server.stored_jobs.schema import SCHEMA_VERSION, upgrade, version_of

logger = logging.getLogger(__name__)

_SMALL_BYTES = 16 * 2**20  # a routine check reads all of a database up to this size, and of a larger one no inputs
# The first is for a table or a column that is missing. A full, busy or failing disk says nothing about the file.
_DAMAGE_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_ROWS_PER_CHECK = 1000
_REPLACED = "the job database has been replaced"
_UNREADABLE_JOB = "the job database is damaged: a job in it cannot be read"
# SQLite's locks belong to the process, and closing any descriptor of the file drops them all. So the users of one
# file in this process take turns.
_TURNS: "WeakValueDictionary[Path, threading.RLock]" = WeakValueDictionary()
_TURNS_LOCK = threading.Lock()


class DamageError(StorageError):
    """The database is not what was written, and only `Database.reopen` helps."""


class _Stamp(NamedTuple):
    identity: str
    writes: int


class _Opened(NamedTuple):
    """The file that this server has been using."""

    status: os.stat_result
    # It can still read the jobs once the file is deleted or replaced. Closing it drops this process's SQLite locks.
    file: BinaryIO


class Database:
    """Once it has met damage, it refuses all work until it is reopened, so that nothing is written over the rest."""

    def __init__(self, path: Path) -> None:
        self.damage: str | None = None
        self._path = path
        self._opened: _Opened | None = None
        self._stamp = _Stamp("", 0)
        self._checked_up_to = 0
        with _TURNS_LOCK:
            self._turn = _TURNS.setdefault(path.resolve(), threading.RLock())

    @contextmanager
    def reopen(self) -> Iterator[sqlite3.Connection]:
        """A transaction on the file that is there now, once that has been made, upgraded or rebuilt."""
        with as_storage_error("the job database cannot be opened"), _locked(self._path.parent), self._turn:
            if damage := self._find_damage():
                self._rebuild(damage)
            with _transaction(self._path, "IMMEDIATE", create=True) as database:
                upgrade(database)
                if self._opened and not os.path.samestat(self._opened.status, self._path.stat()):
                    self._salvage_lost(self._opened.file, database)
                yield database
                stamp = _read_stamp(database)
            self.close()
            self._opened = _Opened(self._path.stat(), self._path.open("rb"))
            self._stamp = stamp
            self.damage = None

    def close(self) -> None:
        if self._opened:
            with self._turn:
                self._opened.file.close()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._verified("DEFERRED") as database:
            yield database

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._verified("IMMEDIATE") as database:
            yield database
            database.execute("UPDATE stamp SET writes = writes + 1")
            stamp = _read_stamp(database)
        self._stamp = stamp

    def check(self) -> None:
        """Raises unless the file is whole and takes a write."""
        with self.reading() as database:
            self._check_pages(database, in_full=False)
            self._checked_up_to = _check_rows(database, self._checked_up_to, _ROWS_PER_CHECK)
        with self.writing():
            pass

    @contextmanager
    def _verified(self, kind: str) -> Iterator[sqlite3.Connection]:
        """A transaction on the database that this server knows, at least as new as it last saw it."""
        if self.damage:
            raise DamageError(self.damage)
        try:
            with self._turn, as_storage_error("the job database cannot be reached"):
                self._check_file()
                with _transaction(self._path, kind) as database:
                    self._check_stamp(database)
                    yield database
        except DamageError as error:
            self.damage = str(error)
            raise

    def _check_file(self) -> None:
        assert self._opened is not None
        if not self._path.exists():
            raise DamageError("the job database has been deleted")
        if not os.path.samestat(self._opened.status, self._path.stat()):
            raise DamageError(_REPLACED)

    def _check_stamp(self, database: sqlite3.Connection) -> None:
        if version_of(database) != SCHEMA_VERSION:
            raise DamageError("the job database has been emptied or replaced")
        stamp = _read_stamp(database)
        if stamp.identity != self._stamp.identity or stamp.writes < self._stamp.writes:
            raise DamageError(_REPLACED)

    def _check_pages(self, database: sqlite3.Connection, in_full: bool) -> None:
        size, pages, free = (_pragma(database, name) for name in ("page_size", "page_count", "freelist_count"))
        if self._path.stat().st_size < pages * size:  # SQLite itself overlooks a loss of less than a page
            raise DamageError("the job database has been cut short")
        is_small = (pages - free) * size <= _SMALL_BYTES
        check = "integrity_check(1)" if in_full or is_small else "quick_check(jobs)"
        if database.execute(f"PRAGMA {check}").fetchone() != ("ok",):
            raise DamageError("the job database is damaged: it fails SQLite's integrity check")

    def _find_damage(self) -> str | None:
        """What is wrong with the file that is there now. A missing or empty one only needs its tables."""
        if not self._path.exists():
            return None
        try:
            with _transaction(self._path, "DEFERRED") as database:
                version = version_of(database)
                self._check_pages(database, in_full=self.damage is not None)
                _check_tables(database, version)
        except DamageError as error:
            return str(error)
        return None

    def _salvage_lost(self, lost: BinaryIO, database: sqlite3.Connection) -> None:
        """Takes over the jobs of a file that no longer has a name. SQLite opens only one that has."""
        with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=f"{self._path.name}.lost-") as copy:
            lost.seek(0)
            shutil.copyfileobj(lost, copy)
            copy.flush()
            with closing(_open_as_it_is(Path(copy.name))) as reader:
                salvage(reader, database)

    def _rebuild(self, damage: str) -> None:
        """Puts a new database, with what can be read of the damaged one, in its place. That one is kept beside it."""
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.unlink(missing_ok=True)
        with _transaction(draft, "IMMEDIATE", create=True) as database, closing(_open_as_it_is(self._path)) as damaged:
            upgrade(database)
            salvage(damaged, database)
        aside = self._path.with_name(f"{self._path.name}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
        for suffix in ("-journal", ""):  # SQLite would play a journal that stayed into the new file
            with suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(f"{aside}{suffix}")
        draft.rename(self._path)
        sync_folder(self._path.parent)
        logger.warning("Rebuilt the video store, since %s. The damaged file is kept as %s", damage, aside)


def _check_tables(database: sqlite3.Connection, version: int) -> None:
    """Raises unless the database holds what one of that version does."""
    if version < 1:
        if database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise DamageError("the job database is another program's")
        return
    database.execute("SELECT job, kind, position, data FROM inputs LIMIT 0")
    _check_rows(database)
    if version >= 2:
        _read_stamp(database)
    if version >= 3:
        database.execute("SELECT destination, job, model, owner, status, created_at, next_try FROM outbox LIMIT 0")


def _check_rows(database: sqlite3.Connection, after: int = 0, most: int = -1) -> int:
    """Raises unless the rows after that position are jobs. Returns where to go on, which is 0 once all are seen."""
    rows = database.execute("SELECT * FROM jobs WHERE position > ? ORDER BY position LIMIT ?", (after, most))
    columns = [column[0] for column in rows.description]
    seen = 0
    for values in rows:
        row = dict(zip(columns, values, strict=True))
        if not is_sound(row):
            raise DamageError(_UNREADABLE_JOB)
        after = row["position"]
        seen += 1
    return after if seen == most else 0


def _read_stamp(database: sqlite3.Connection) -> _Stamp:
    row = database.execute("SELECT identity, writes FROM stamp WHERE typeof(writes) = 'integer'").fetchone()
    if row is None:
        raise DamageError("the job database is damaged: it has lost its stamp")
    return _Stamp(*row)


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


@contextmanager
def _transaction(path: Path, kind: str, create: bool = False) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    try:
        with closing(sqlite3.connect(address, timeout=30, isolation_level=None, uri=True)) as database:
            database.executescript(f"PRAGMA foreign_keys = ON; BEGIN {kind}")
            yield database
            database.execute("COMMIT")
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise DamageError(_UNREADABLE_JOB) from None
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", None)
        if code is None:  # Python's own error, which quotes the text that it could not decode
            raise DamageError(_UNREADABLE_JOB) from None
        if code & 0xFF in _DAMAGE_CODES:
            raise DamageError(f"the job database is damaged: {error}") from None
        raise StorageError(f"the job database failed: {error}") from None


def _open_as_it_is(path: Path) -> sqlite3.Connection:
    """A reader that takes no lock and ignores any journal, which by then may belong to another file of that name."""
    try:
        return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
    except sqlite3.DatabaseError as error:
        raise StorageError(f"the job database failed: {error}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps the servers that share a folder from repairing it at once."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
