"""A copy of each completed job's row, beside its clip, so that the clip is not lost with the database."""

import json
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto.server.stored_jobs.salvage import add_job, checked_job, read_job


def label_of(clip: Path) -> Path:
    return clip.with_suffix(".json")


def write_label(clip: Path, database: sqlite3.Connection) -> None:
    """The job is complete without it, so a label that cannot be written is left out."""
    if job := read_job(database, "id", clip.stem):
        with suppress(OSError):
            label_of(clip).write_text(json.dumps(job))


def restore_labelled(folder: Path, database: sqlite3.Connection) -> list[str]:
    """Gives the database every labelled clip's job that it lacks, or has as unfinished. Returns their ids."""
    restored = []
    ended = {job_id for (job_id,) in database.execute("SELECT id FROM jobs WHERE expires_at IS NOT NULL")}
    for clip in sorted(folder.glob("*.mp4")):
        if clip.stem not in ended and (job := _read_label(clip)):
            add_job(job, database)
            restored.append(job["id"])
    return restored


def _read_label(clip: Path) -> dict[str, Any] | None:
    try:
        return checked_job(json.loads(label_of(clip).read_text()))
    except (OSError, ValueError):
        return None
