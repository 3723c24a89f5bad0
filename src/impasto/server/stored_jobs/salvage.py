"""Copies the jobs that can still be read from a lost or damaged database into a sound one."""

import json
import sqlite3
from contextlib import suppress
from typing import Any

from impasto.server.stored_jobs.attempts import Attempts
from impasto.server.stored_jobs.schema import LOST

_UNREADABLE = (sqlite3.DatabaseError, ValueError, TypeError)
_ENDS = ("completed", "failed")
# For the rows of earlier versions.
_DEFAULTS = {"caller": "{}", "attempts": "{}", "inputs_checksum": None, "clip_checksum": None, "customer": None}
_COLUMNS = ("id", "model", "origin", "owner", "request", "record", "expires_at", *_DEFAULTS)
# A scan ends at the first damaged page, so the table is read from both ends, and through the index of its ids.
_SCANS = ("ORDER BY position", "ORDER BY position DESC", "ORDER BY id", "ORDER BY id DESC")


def salvage(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Adds the jobs that the target lacks, and the ends of those that it has as unfinished; and the outbox."""
    with suppress(*_UNREADABLE):
        source.execute("PRAGMA writable_schema = ON")  # or SQLite reads nothing of a file that was cut short
    for position in _positions(source):
        job = read_job(source, "position", position)
        if job and add_job(job, target):
            _copy_inputs(job["id"], source, target)
    _copy_outbox(source, target)


def read_job(source: sqlite3.Connection, key: str, value: str | int) -> dict[str, Any] | None:
    """The row with that value in that column, or None if it cannot be read."""
    with suppress(*_UNREADABLE):
        rows = source.execute(f"SELECT * FROM jobs WHERE {key} = ?", [value])
        return checked_job(dict(zip([column[0] for column in rows.description], rows.fetchone(), strict=True)))
    return None


def checked_job(row: dict[str, Any]) -> dict[str, Any] | None:
    """The row with this version's columns, or None if it is not a job's. Damaged attempts are only forgotten."""
    with suppress(*_UNREADABLE, KeyError):
        job = {column: (_DEFAULTS | row)[column] for column in _COLUMNS}
        if not _are_attempts(job["attempts"]):
            job["attempts"] = _DEFAULTS["attempts"]
        record, request, caller = (json.loads(str(job[column])) for column in ("record", "request", "caller"))
        has_its_end = job["expires_at"] is None or record["status"] in _ENDS
        is_record = record["id"] == job["id"] and has_its_end
        has_its_types = isinstance(request, dict) and isinstance(caller, dict)
        if is_record and has_its_types and isinstance(job["customer"], str | None):
            return job
    return None


def is_sound(row: dict[str, Any]) -> bool:
    """Whether the server can work with the row as it is."""
    job = checked_job(row)
    return job is not None and job["attempts"] == (_DEFAULTS | row)["attempts"]


def _are_attempts(text: object) -> bool:
    with suppress(*_UNREADABLE, KeyError):
        Attempts.from_json(json.loads(str(text)))
        return True
    return False


def add_job(job: dict[str, Any], target: sqlite3.Connection) -> bool:
    """Adds a row, or its end to one that is unfinished. Returns whether the job is new and needs its inputs."""
    values = ", ".join(f":{column}" for column in _COLUMNS)
    is_new = target.execute(f"INSERT OR IGNORE INTO jobs ({', '.join(_COLUMNS)}) VALUES ({values})", job).rowcount > 0
    if job["expires_at"] is None:
        return is_new
    end = "record = :record, expires_at = :expires_at, clip_checksum = :clip_checksum"
    target.execute(f"UPDATE jobs SET {end} WHERE id = :id AND expires_at IS NULL", job)
    return False


def _positions(source: sqlite3.Connection) -> list[int]:
    found = set()
    for scan in _SCANS:
        with suppress(*_UNREADABLE):
            for (position,) in source.execute(f"SELECT position FROM jobs {scan}"):
                found.add(int(position))
    return sorted(found | {max(found, default=0) + 1})  # Python reads a row ahead, so an error hides the one before it


def _copy_outbox(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    columns = "destination, job, status, model, owner, created_at"
    rows: list[Any] = []
    for scan in _SCANS[:2]:
        with suppress(*_UNREADABLE):  # as it is before version 3
            rows.extend(source.execute(f"SELECT {columns} FROM outbox {scan}"))
    target.executemany(
        f"INSERT OR IGNORE INTO outbox ({columns}) SELECT ?, ?, ?, ?, ?, ?"
        " WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE destination = ? AND job = ? AND status = ?)",
        [(*row, *row[:3]) for row in rows],
    )


def _copy_inputs(job_id: str, source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    try:
        inputs = source.execute("SELECT kind, position, data FROM inputs WHERE job = ?", [job_id]).fetchall()
    except _UNREADABLE:
        target.execute("UPDATE jobs SET inputs_checksum = ? WHERE id = ?", (LOST, job_id))
    else:
        target.executemany("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?, ?)", [(job_id, *row) for row in inputs])
