"""The tables of the job database. A new one is made as an old one is upgraded: by each version's statements in turn."""

import sqlite3

from impasto.errors import StorageError

_VERSION_1 = (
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
        kind TEXT NOT NULL,  -- picture, mask, voice, control or video
        position INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (job, kind, position)
    )""",
)
# It only adds, and with defaults, so a server of version 1 that is running on the same store can go on.
_VERSION_2 = (
    "ALTER TABLE jobs ADD COLUMN caller TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE jobs ADD COLUMN attempts TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE jobs ADD COLUMN inputs_checksum TEXT",
    "ALTER TABLE jobs ADD COLUMN clip_checksum TEXT",
    "CREATE INDEX jobs_by_expiry ON jobs (expires_at)",
    # Its one row tells this database from another, and from an older copy of itself.
    "CREATE TABLE stamp (identity TEXT NOT NULL, writes INTEGER NOT NULL)",
    "INSERT INTO stamp VALUES (hex(randomblob(16)), 0)",
)
_VERSION_3 = (
    "ALTER TABLE jobs ADD COLUMN customer TEXT",
    """CREATE TABLE outbox (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        destination TEXT NOT NULL,
        job TEXT NOT NULL,  -- no foreign key, since a delivery may outlast its job
        model TEXT NOT NULL,
        owner TEXT NOT NULL,
        status TEXT NOT NULL,  -- completed, failed or deleted
        created_at INTEGER NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        next_try REAL NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX outbox_by_job ON outbox (destination, job)",
)
_VERSIONS = (_VERSION_1, _VERSION_2, _VERSION_3)

SCHEMA_VERSION = len(_VERSIONS)
LOST = "lost"  # a checksum that no inputs have


def version_of(database: sqlite3.Connection) -> int:
    """The database's version, which is 0 for an empty one. Raises for one that is later than this code."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION:
        raise StorageError(f"a newer Impasto wrote it, in version {version}; this one reads {SCHEMA_VERSION}")
    return version


def upgrade(database: sqlite3.Connection) -> None:
    """Brings the database to this version. Within the caller's transaction, that happens wholly or not at all."""
    version = version_of(database)
    if version == SCHEMA_VERSION:
        return  # without a write, so that a server can start on a full disk
    for statements in _VERSIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
