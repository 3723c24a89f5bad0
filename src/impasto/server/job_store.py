"""Video jobs on disk: their records in SQLite, and their files beside it. Several servers may share one folder.

A job is run by its owner, a server's address. A live server holds a lock on its address, so a server that starts
can tell which jobs have lost theirs. Every method blocks, and may be called from any thread.
"""

import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from impasto.errors import ConfigError, StorageError
from impasto.server.bodies.uploads import Uploads

SCHEMA_VERSION = 1
_SCHEMA = (
    """CREATE TABLE jobs (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        model TEXT NOT NULL,
        origin TEXT NOT NULL,  -- the address that accepted it
        owner TEXT NOT NULL,
        request TEXT NOT NULL,  -- JSON: enough to run it again
        record TEXT NOT NULL,  -- JSON: what clients see
        expires_at REAL  -- null until it has finished
    )""",
    """CREATE TABLE inputs (
        job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
        kind TEXT NOT NULL,  -- picture, mask or voice
        position INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (job, kind, position)
    )""",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
_CURRENT = "model = :model AND (expires_at IS NULL OR expires_at > :now)"

Record = dict[str, Any]


class JobStore:
    """One server's view of the folder: the jobs of its model."""

    def __init__(self, folder: Path, model: str, address: str) -> None:
        self.folder = folder
        self._model = model
        self._address = address
        try:
            for each in (folder, folder / "locks"):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._transaction() as database:  # which also keeps other servers from probing our lock meanwhile
                self._create_or_check(database)
                self._lock = self._try_lock(address)
                if self._lock is None:
                    raise ConfigError(f"another server at {address} uses {str(folder)!r}; give each a --video-store")
                self._adopt_orphans(database)
        except (OSError, StorageError) as error:
            raise ConfigError(f"cannot keep video jobs in {str(folder)!r} (--video-store): {error}") from None

    def add(self, record: Record, request: dict[str, Any], uploads: Uploads) -> None:
        files = dict(picture=uploads.pictures, mask=[uploads.mask] if uploads.mask else [], voice=uploads.voices)
        inputs = [(record["id"], kind, *each) for kind, own in files.items() for each in enumerate(own)]
        with self._transaction() as database:
            database.execute(
                "INSERT INTO jobs (id, model, origin, owner, request, record) VALUES (?, ?, ?, ?, ?, ?)",
                (record["id"], self._model, self._address, self._address, json.dumps(request), json.dumps(record)),
            )
            database.executemany("INSERT INTO inputs VALUES (?, ?, ?, ?)", inputs)

    def update(self, record: Record) -> bool:
        """Saves a job's record. Returns False if the job has been deleted."""
        with self._transaction() as database:
            if record["expires_at"] is not None:
                database.execute("DELETE FROM inputs WHERE job = ?", [record["id"]])
            values = (json.dumps(record), record["expires_at"], record["id"])
            return database.execute("UPDATE jobs SET record = ?, expires_at = ? WHERE id = ?", values).rowcount > 0

    def get(self, job_id: str) -> Record | None:
        """A job's record, whichever server of the same model accepted it."""
        rows = self._select("record", "id = :id", id=job_id)
        return json.loads(rows[0][0]) if rows else None

    def listed(self) -> list[Record]:
        """This server's jobs, oldest first."""
        return [json.loads(record) for (record,) in self._select("record", ":address IN (origin, owner)")]

    def unfinished(self) -> list[tuple[Record, dict[str, Any]]]:
        rows = self._select("record, request", "owner = :address AND expires_at IS NULL")
        return [(json.loads(record), json.loads(request)) for record, request in rows]

    def uploads(self, job_id: str) -> Uploads:
        with self._connection() as database:
            files = database.execute(
                "SELECT kind, data FROM inputs WHERE job = ? ORDER BY position", [job_id]
            ).fetchall()
        pictures, masks, voices = (
            [data for own, data in files if own == kind] for kind in ("picture", "mask", "voice")
        )
        return Uploads(pictures, masks[0] if masks else None, voices)

    def file(self, job_id: str) -> Path:
        return self.folder / f"{job_id}.mp4"

    def write_file(self, job_id: str, content: bytes) -> None:
        """Writes a job's video. The job is marked as completed only after this, so nobody reads half a file."""
        try:
            with self.file(job_id).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                self.file(job_id).unlink()
            raise StorageError(f"the video could not be stored: {error.strerror}") from None

    def delete(self, job_id: str) -> None:
        self.file(job_id).unlink(missing_ok=True)  # first, since on a full disk the database needs that room
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", [job_id])

    def delete_expired(self) -> float | None:
        """Deletes the expired jobs of every model, and returns when the next one expires."""
        now = time.time()
        with self._connection() as database:
            expired = database.execute("SELECT id FROM jobs WHERE expires_at <= ?", [now]).fetchall()
            (following,) = database.execute("SELECT min(expires_at) FROM jobs WHERE expires_at > ?", [now]).fetchone()
        for (job_id,) in expired:
            self.delete(job_id)
        return following

    def _select(self, columns: str, condition: str, **values: Any) -> list[Any]:
        query = f"SELECT {columns} FROM jobs WHERE {_CURRENT} AND {condition} ORDER BY position"
        with self._connection() as database:
            return database.execute(
                query, dict(values, model=self._model, address=self._address, now=time.time())
            ).fetchall()

    def _create_or_check(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise StorageError(f"a newer Impasto wrote it, in version {version}; this one reads {SCHEMA_VERSION}")
        if version == 0:
            for statement in _SCHEMA:
                database.execute(statement)

    def _adopt_orphans(self, database: sqlite3.Connection) -> None:
        """Takes over the jobs of servers that have ended."""
        others = "SELECT DISTINCT owner FROM jobs WHERE model = ? AND owner != ?"
        for (owner,) in database.execute(others, (self._model, self._address)).fetchall():
            if lock := self._try_lock(owner):
                lock.close()
                values = (self._address, self._model, owner)
                database.execute("UPDATE jobs SET owner = ? WHERE model = ? AND owner = ?", values)

    def _try_lock(self, address: str) -> IO[bytes] | None:
        """The lock on an address, or None if a live server holds it. It is let go however the process ends."""
        file = (self.folder / "locks" / quote(address, safe="")).open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / "jobs.sqlite", timeout=30, isolation_level=None)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            raise StorageError(f"the job database failed: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as database:
            database.executescript("PRAGMA foreign_keys = ON; BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")
