"""Copies the jobs that can still be read from a lost or damaged database into a sound one."""

import json
import sqlite3
from contextlib import suppress
from typing import Any

from impasto.server.stored_jobs.schema import JSON_COLUMNS, LOST

_UNREADABLE = (sqlite3.DatabaseError, ValueError, TypeError)
_DEFAULTS = {"caller": "{}", "attempts": "{}", "inputs_checksum": None, "clip_checksum": None}  # for version 1
_COLUMNS = ("id", "model", "origin", "owner", "request", "record", "expires_at", *_DEFAULTS)
# A scan ends at the first damaged page, so the table is read from both ends, and through the index of its ids.
_SCANS = ("ORDER BY position", "ORDER BY position DESC", "ORDER BY id", "ORDER BY id DESC")


def salvage(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Adds the jobs that the target lacks, and the ends of those that it has as unfinished."""
    with suppress(*_UNREADABLE):
        source.execute("PRAGMA writable_schema = ON")  # or SQLite reads nothing of a file that was cut short
    for position in _positions(source):
        if job := _read_job(source, position):
            _copy_job(job, source, target)


def _positions(source: sqlite3.Connection) -> list[int]:
    found = set()
    for scan in _SCANS:
        with suppress(*_UNREADABLE):
            for (position,) in source.execute(f"SELECT position FROM jobs {scan}"):
                found.add(int(position))
    return sorted(found | {max(found, default=0) + 1})  # Python reads a row ahead, so an error hides the one before it


def _read_job(source: sqlite3.Connection, position: int) -> dict[str, Any] | None:
    with suppress(*_UNREADABLE, KeyError):
        rows = source.execute("SELECT * FROM jobs WHERE position = ?", [position])
        stored = _DEFAULTS | dict(zip([column[0] for column in rows.description], rows.fetchone(), strict=True))
        for column in JSON_COLUMNS:
            json.loads(str(stored[column]))
        return {column: stored[column] for column in _COLUMNS}
    return None


def _copy_job(job: dict[str, Any], source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    values = ", ".join(f":{column}" for column in _COLUMNS)
    is_new = target.execute(f"INSERT OR IGNORE INTO jobs ({', '.join(_COLUMNS)}) VALUES ({values})", job).rowcount > 0
    if job["expires_at"] is not None:
        end = "record = :record, expires_at = :expires_at, clip_checksum = :clip_checksum"
        target.execute(f"UPDATE jobs SET {end} WHERE id = :id AND expires_at IS NULL", job)
    elif is_new:
        try:
            inputs = source.execute("SELECT kind, position, data FROM inputs WHERE job = ?", [job["id"]]).fetchall()
        except _UNREADABLE:
            target.execute("UPDATE jobs SET inputs_checksum = ? WHERE id = ?", (LOST, job["id"]))
        else:
            target.executemany(
                "INSERT OR IGNORE INTO inputs VALUES (?, ?, ?, ?)", [(job["id"], *row) for row in inputs]
            )
