"""The batch's database. It holds this run's rows, so that memory need not, and what all runs have written."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from impasto.batch.names import folded
from impasto.batch.rows import Row
from impasto.errors import ConfigError

Status = Literal["done", "failed", "pending"]

_VERSION = 1
_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;  -- so the log needs no shared memory, which a network's disk lacks
PRAGMA journal_mode = WAL;
PRAGMA cache_size = -256;
BEGIN;
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, result TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS written (name TEXT, checksum TEXT, PRIMARY KEY (name, checksum)) WITHOUT ROWID;
DROP TABLE IF EXISTS rows;
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, key TEXT UNIQUE, id TEXT, prompt TEXT, status TEXT, message TEXT, recipe TEXT, row TEXT
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class StoredFile(NamedTuple):
    name: str
    seed: int
    checksum: str
    size: int
    modified: int  # nanoseconds


@dataclass(frozen=True)
class Result:
    """What was last made for an id. It is noted before the files are written, so it does not say that they exist."""

    recipe: str
    source: str  # the name of the batch's file
    files: list[StoredFile]
    warning: str


class Entry(NamedTuple):
    """How a row stands."""

    line: int
    id: str
    prompt: str
    status: Status
    message: str


class Journal:
    """Only one thread may use it, and its process must hold the folder's lock."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        try:
            if self._db.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise ConfigError(f"{str(path)!r} is from a later version of Impasto")
            self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def commit(self) -> None:
        self._db.commit()

    def add(self, entry: Entry, holds_id: bool, row: Row | None = None, recipe: str | None = None) -> None:
        """Adds a row of this run. One that failed still holds a valid id, so that mending it displaces no other."""
        texts = [text.encode(errors="backslashreplace").decode() for text in entry[1:]]
        values = (entry.line, folded(entry.id) if holds_id else None, *texts, recipe, row and json.dumps(asdict(row)))
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)

    def settle(self, line: int, status: Status, message: str = "") -> None:
        self._db.execute("UPDATE rows SET status = ?, message = ? WHERE line = ?", (status, message, line))

    def line_with_id(self, row_id: str) -> int | None:
        found = self._db.execute("SELECT line FROM rows WHERE key = ?", (folded(row_id),)).fetchone()
        return found[0] if found else None

    def count(self, status: Status) -> int:
        return self._db.execute("SELECT count(*) FROM rows WHERE status = ?", (status,)).fetchone()[0]

    def count_others(self) -> int:
        """The ids with a result from an earlier run, and no row that is done in this one."""
        query = "SELECT count(*) FROM results WHERE key NOT IN (SELECT key FROM rows WHERE status = 'done')"
        return self._db.execute(query).fetchone()[0]

    def pending(self) -> Iterator[tuple[Row, str]]:
        """The rows that are not settled, each with its recipe. They may be settled meanwhile."""
        query = "SELECT line, row, recipe FROM rows WHERE line > ? AND status = 'pending' ORDER BY line LIMIT 1"
        line = 0
        while found := self._db.execute(query, (line,)).fetchone():
            line, row, recipe = found
            yield Row(**json.loads(row)), recipe

    def entries(self) -> Iterator[Entry]:
        return map(Entry._make, self._db.execute("SELECT line, id, prompt, status, message FROM rows ORDER BY line"))

    def result(self, row_id: str) -> Result | None:
        found = self._db.execute("SELECT result FROM results WHERE key = ?", (folded(row_id),)).fetchone()
        if found is None:
            return None
        members = json.loads(found[0])
        return Result(**members | {"files": list(map(StoredFile._make, members["files"]))})

    def note_result(self, row_id: str, result: Result) -> None:
        self._db.execute("REPLACE INTO results VALUES (?, ?)", (folded(row_id), json.dumps(asdict(result))))

    def note_written(self, name: str, checksum: str) -> None:
        self._db.execute("REPLACE INTO written VALUES (?, ?)", (folded(name), checksum))

    def has_written(self, name: str, checksum: str) -> bool:
        """Whether any run put these bytes under this name."""
        query = "SELECT 1 FROM written WHERE name = ? AND checksum = ?"
        return bool(self._db.execute(query, (folded(name), checksum)).fetchone())
