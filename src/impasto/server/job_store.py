"""Video jobs on disk: their records in SQLite, and their files beside it. Several servers may share one folder.

A job is run by its owner, a server's address. A live server holds a lock on its address, so a server that starts
can tell which jobs have lost theirs. Every method blocks. They are for one thread at a time, except `write_file`.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from impasto.errors import ConfigError, StorageError
from impasto.server.bodies.uploads import Uploads
from impasto.server.stored_jobs.attempts import Attempts, Phase
from impasto.server.stored_jobs.database import Database
from impasto.server.stored_jobs.files import as_storage_error, sync_folder
from impasto.server.stored_jobs.job import Record, StoredJob, Visible, is_visible
from impasto.server.stored_jobs.labels import label_of, restore_labelled, write_label
from impasto.server.stored_jobs.outbox import OUTPUT_STORE, Outbox, add_end
from impasto.server.stored_jobs.salvage import add_job, read_job
from impasto.server.stored_jobs.schema import LOST, SCHEMA_VERSION

__all__ = ["SCHEMA_VERSION", "JobStore", "Record"]

_CURRENT = "model = :model AND (expires_at IS NULL OR expires_at > :now)"
_LEAST_FREE_BYTES = 4 * 2**20  # with less, the database may still take a write, but hardly any clip fits
_MOST_EXPIRED = 200  # deleted in one go, so that other work need not wait long
_SINGLE_INPUTS = ("mask", "control", "mask_video")
_UNWRITABLE = "the store's folder cannot be written"


class JobStore:
    """One server's view of the folder: the jobs of its model. It is the keeper's `Store`.

    A job's attempt counts as at work only while an empty file in `running` marks it. That can be removed on a full
    disk, where no row can be changed. Each of the `destinations` is owed every job's end, through the outbox.
    """

    def __init__(self, folder: Path, model: str, address: str, destinations: Sequence[str] = ()) -> None:
        self.folder = folder
        self.model = model
        self.destinations = destinations
        self._address = address
        self._database = Database(folder / "jobs.sqlite")
        self.outbox = Outbox(self._database, model, address)
        self._lock: IO[bytes] | None = None
        try:
            self._make_folders()
            with self._database.reopen() as database:  # which also keeps other servers from probing our lock meanwhile
                if not self._hold_lock():
                    raise ConfigError(f"another server at {address} uses {str(folder)!r}; give each a --video-store")
                self._restore_labelled(database)
                self._adopt_orphans(database)
        except StorageError as error:
            raise ConfigError(f"cannot keep video jobs in {str(folder)!r} (--video-store): {error}") from None

    def close(self) -> None:
        """Lets go of the store as the end of the process would, so that another server may take over its jobs."""
        self._database.close()
        if self._lock:
            self._lock.close()

    def add(
        self,
        record: Record,
        request: dict[str, Any],
        uploads: Uploads,
        caller: dict[str, str] | None = None,
        customer: str | None = None,
    ) -> None:
        with self._database.writing() as database:
            self._insert(database, StoredJob(record, request, uploads, caller or {}, customer=customer))

    def save(self, job: StoredJob) -> bool:
        """Saves a job's record, attempts and checksum. Returns False if the job has been deleted."""
        with self._database.writing() as database:
            exists = self._update(database, job)
        if exists and job.attempts.is_at_work:
            self._mark_running(job.id)
        else:
            self.release(job.id)
        if exists and job.clip_checksum:
            self._label(job.id)
        return exists

    def update(self, record: Record) -> bool:
        """Saves a job's record alone. Returns False if the job has been deleted."""
        with self._database.writing() as database:
            return self._update_record(database, record)

    def release(self, job_id: str) -> None:
        with as_storage_error(_UNWRITABLE):
            self._marker(job_id).unlink(missing_ok=True)

    def get(self, job_id: str, visible: Visible = None) -> Record | None:
        """A job's record, whichever server of the same model accepted it."""
        records = self._records("id = :id", visible, id=job_id)
        return records[0] if records else None

    def listed(self, visible: Visible = None) -> list[Record]:
        """This server's jobs, oldest first."""
        return self._records(":address IN (origin, owner)", visible)

    def row(self, job_id: str) -> dict[str, Any] | None:
        """All that is stored of a job but its files."""
        with self._database.reading() as database:
            if self._select(database, "id", "id = :id", id=job_id):
                return read_job(database, "id", job_id)
        return None

    def take_in(self, row: dict[str, Any]) -> None:
        """Adds an ended job from the output store, as this server's. Its end is owed to nobody."""
        with self._database.writing() as database:
            add_job(row | dict(origin=self._address, owner=self._address), database)

    def load(self) -> list[StoredJob]:
        """This server's unfinished jobs, oldest first. Their uploads are left on disk."""
        has_inputs = "EXISTS (SELECT 1 FROM inputs WHERE job = id) OR coalesce(inputs_checksum, :empty) != :empty"
        columns = f"record, request, caller, attempts, customer, {has_inputs}"
        jobs = []
        with self._database.reading() as database:
            rows = self._select(
                database, columns, "owner = :address AND expires_at IS NULL", empty=_checksum(Uploads())
            )
            for *texts, customer, has_uploads in rows:
                record, request, caller, attempts = map(json.loads, texts)
                uploads = None if has_uploads else Uploads()
                attempts = self._attempts(record["id"], attempts)
                jobs.append(StoredJob(record, request, uploads, caller, attempts, customer=customer))
        return jobs

    def unfinished(self) -> list[tuple[Record, dict[str, Any]]]:
        """The record and the request of each job that `load` gives."""
        return [(job.record, job.request) for job in self.load()]

    def uploads(self, job_id: str) -> Uploads | None:
        """A job's input files, or None if they are no longer the ones that were added."""
        with self._database.reading() as database:
            query = "SELECT kind, CAST(data AS BLOB) FROM inputs WHERE job = ? ORDER BY position"
            files = database.execute(query, [job_id]).fetchall()
            expected = _column(database, "inputs_checksum", job_id)
        pictures, voices, videos = ([data for own, data in files if own == k] for k in ("picture", "voice", "video"))
        single = {kind: data for kind, data in files if kind in _SINGLE_INPUTS}
        uploads = Uploads(pictures, voices=voices, video=next(iter(videos), None), later_videos=videos[1:], **single)
        return uploads if expected in (None, _checksum(uploads)) else None

    def file(self, job_id: str) -> Path:
        return self.folder / f"{job_id}.mp4"

    def write_file(self, job_id: str, content: bytes) -> str:
        """Writes a job's video and returns its checksum. The job completes after this, so nobody reads half a file."""
        self._make_folders()
        try:
            with as_storage_error("the video could not be stored"), self.file(job_id).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                sync_folder(self.folder)
        except StorageError:
            with suppress(OSError):
                self.file(job_id).unlink()
            raise
        return hashlib.sha256(content).hexdigest()

    def clip_checksum(self, job_id: str) -> str | None:
        """None for a clip that version 1 wrote, until it is given one."""
        with self._database.reading() as database:
            return _column(database, "clip_checksum", job_id)

    def set_clip_checksum(self, job_id: str, checksum: str) -> None:
        with self._database.writing() as database:
            database.execute("UPDATE jobs SET clip_checksum = ? WHERE id = ?", (checksum, job_id))
        self._label(job_id)

    def unchecked(self) -> list[Record]:
        """This server's completed jobs whose clips have no checksum."""
        ended = self._records("owner = :address AND expires_at IS NOT NULL AND clip_checksum IS NULL")
        return [record for record in ended if record["status"] == "completed"]

    def delete(self, *job_ids: str) -> None:
        self._delete(job_ids, has_copies=OUTPUT_STORE in self.destinations)

    def _delete(self, job_ids: Sequence[str], has_copies: bool) -> None:
        with as_storage_error(_UNWRITABLE):
            for job_id in job_ids:  # first, since on a full disk the database needs that room
                self.file(job_id).unlink(missing_ok=True)
                label_of(self.file(job_id)).unlink(missing_ok=True)
                self.release(job_id)
        with self._database.writing() as database:
            database.executemany("DELETE FROM jobs WHERE id = ?", [[job_id] for job_id in job_ids])
            if has_copies:
                for job_id in job_ids:
                    self.outbox.add_deletion(database, job_id, time.time())

    def delete_expired(self) -> float | None:
        """Deletes expired jobs of every model, and returns when the next one expires."""
        with self._database.reading() as database:
            query = "SELECT id, expires_at FROM jobs WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT ?"
            earliest = dict(database.execute(query, [_MOST_EXPIRED + 1]))
        now = time.time()
        if expired := [job_id for job_id, expiry in earliest.items() if expiry <= now][:_MOST_EXPIRED]:
            self._delete(expired, has_copies=False)  # the output store has its own expiry
        return min((expiry for job_id, expiry in earliest.items() if job_id not in expired), default=None)

    def check(self) -> None:
        """Raises unless the store is whole and can be written."""
        self._database.check()
        with as_storage_error(_UNWRITABLE):
            if not self._has_lock():
                raise StorageError("this server's lock in the store has been deleted")
            probe = self._marker(f"probe-{quote(self._address, safe='')}")
            probe.touch()
            probe.unlink()
            if (free := shutil.disk_usage(self.folder).free) < _LEAST_FREE_BYTES:
                raise StorageError(f"the disk is full: {free // 1024} KB are free")

    def mend(self, jobs: Sequence[StoredJob]) -> None:
        """Repairs a store that was lost or damaged, and puts these jobs back in. Any other is left as it is."""
        self._make_folders()
        if not self._hold_lock():
            raise StorageError("another server holds this one's lock in the store")
        if self._database.damage:
            with self._database.reopen() as database:
                for job in jobs:
                    self._put_back(database, job)
                self._restore_labelled(database)
        for job in jobs:
            if job.attempts.is_at_work:
                self._mark_running(job.id)

    def _insert(self, database: sqlite3.Connection, job: StoredJob) -> None:
        texts = map(json.dumps, (job.request, job.record, job.caller))
        database.execute(
            "INSERT INTO jobs (id, model, origin, owner, request, record, caller, inputs_checksum, customer)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (job.id, self.model, self._address, self._address, *texts, LOST, job.customer),
        )
        _write_inputs(database, job)

    def _put_back(self, database: sqlite3.Connection, job: StoredJob) -> None:
        if database.execute("UPDATE jobs SET owner = ? WHERE id = ?", (self._address, job.id)).rowcount:
            _write_inputs(database, job)
        else:
            self._insert(database, job)
        self._update(database, job)

    def _update(self, database: sqlite3.Connection, job: StoredJob) -> bool:
        values = (json.dumps(asdict(job.attempts)), job.clip_checksum, job.id)
        database.execute("UPDATE jobs SET attempts = ?, clip_checksum = ? WHERE id = ?", values)
        return self._update_record(database, job.record)

    def _update_record(self, database: sqlite3.Connection, record: Record) -> bool:
        job_id = record["id"]
        expires_at = record.get("expires_at")
        ends_now = expires_at is not None and _column(database, "expires_at", job_id) is None
        values = (json.dumps(record), expires_at, job_id)
        exists = database.execute("UPDATE jobs SET record = ?, expires_at = ? WHERE id = ?", values).rowcount > 0
        if expires_at is not None:
            database.execute("DELETE FROM inputs WHERE job = ?", [job_id])
        if ends_now:
            add_end(database, job_id, self.destinations)
        return exists

    def _restore_labelled(self, database: sqlite3.Connection) -> None:
        for job_id in restore_labelled(self.folder, database):
            add_end(database, job_id, self.destinations)  # what was still owed has been lost with the row

    def _label(self, job_id: str) -> None:
        with self._database.reading() as database:
            write_label(self.file(job_id), database)

    def _records(self, condition: str, visible: Visible = None, **values: Any) -> list[Record]:
        with self._database.reading() as database:
            rows = self._select(database, "record, customer", condition, **values)
            return [json.loads(record) for record, customer in rows if is_visible(customer, visible)]

    def _select(self, database: sqlite3.Connection, columns: str, condition: str, **values: Any) -> list[Any]:
        query = f"SELECT {columns} FROM jobs WHERE {_CURRENT} AND {condition} ORDER BY position"
        known = dict(model=self.model, address=self._address, now=time.time())
        return database.execute(query, values | known).fetchall()

    def _attempts(self, job_id: str, saved: dict[str, Any]) -> Attempts:
        attempts = Attempts.from_json(saved)
        return attempts if self._marker(job_id).exists() else attempts.at(Phase.WAITING)

    def _marker(self, job_id: str) -> Path:
        return self.folder / "running" / job_id

    def _mark_running(self, job_id: str) -> None:
        marker = self._marker(job_id)
        with as_storage_error(_UNWRITABLE):
            if not marker.exists():
                marker.touch()
                sync_folder(marker.parent)

    def _make_folders(self) -> None:
        with as_storage_error("the store's folder cannot be made"):
            for each in (self.folder, self.folder / "locks", self.folder / "running"):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _adopt_orphans(self, database: sqlite3.Connection) -> None:
        """Takes over the jobs and the deliveries of servers that have ended."""
        owners = "SELECT model, owner FROM jobs UNION SELECT model, owner FROM outbox"
        others = f"SELECT owner FROM ({owners}) WHERE model = ? AND owner != ?"
        for (owner,) in database.execute(others, (self.model, self._address)).fetchall():
            if lock := self._try_lock(owner):
                lock.close()
                values = (self._address, self.model, owner)
                for table in ("jobs", "outbox"):
                    database.execute(f"UPDATE {table} SET owner = ? WHERE model = ? AND owner = ?", values)

    def _hold_lock(self) -> bool:
        """Takes this server's lock unless it has it. Returns False if another server does."""
        with as_storage_error(_UNWRITABLE):
            if not self._has_lock():
                if self._lock:
                    self._lock.close()
                self._lock = self._try_lock(self._address)
        return self._lock is not None

    def _has_lock(self) -> bool:
        path = self._lock_file(self._address)
        if self._lock is None or not path.exists():
            return False
        return os.path.samestat(os.fstat(self._lock.fileno()), path.stat())

    def _lock_file(self, address: str) -> Path:
        return self.folder / "locks" / quote(address, safe="")

    def _try_lock(self, address: str) -> IO[bytes] | None:
        """The lock on an address, or None if a live server holds it. It is let go however the process ends."""
        file = self._lock_file(address).open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file


def _column(database: sqlite3.Connection, name: str, job_id: str) -> str | None:
    row = database.execute(f"SELECT {name} FROM jobs WHERE id = ?", [job_id]).fetchone()
    return row[0] if row else None


def _write_inputs(database: sqlite3.Connection, job: StoredJob) -> None:
    """Stores the job's uploads in place of any others, if they are in memory."""
    if job.uploads is not None:
        database.execute("DELETE FROM inputs WHERE job = ?", [job.id])
        database.executemany("INSERT INTO inputs VALUES (?, ?, ?, ?)", [(job.id, *row) for row in _rows(job.uploads)])
        database.execute("UPDATE jobs SET inputs_checksum = ? WHERE id = ?", (_checksum(job.uploads), job.id))


def _rows(uploads: Uploads) -> list[tuple[str, int, bytes]]:
    """Each file's kind, position and bytes. Stored checksums depend on this order."""
    files: dict[str, Sequence[bytes | None]] = dict(
        picture=uploads.pictures,
        mask=[uploads.mask],
        voice=uploads.voices,
        control=[uploads.control],
        video=uploads.videos,
        mask_video=[uploads.mask_video],
    )
    return [(kind, position, data) for kind, own in files.items() for position, data in enumerate(own) if data]


def _checksum(uploads: Uploads) -> str:
    digest = hashlib.sha256()
    for kind, _, data in _rows(uploads):
        digest.update(f"{kind} {len(data)} ".encode())
        digest.update(data)
    return digest.hexdigest()
