"""The outbox: what is owed to webhooks and the output store. A row is added in the transaction that causes it."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from impasto.server.stored_jobs.database import Database

OUTPUT_STORE = "output-store"  # as a destination; any other is the digest of a webhook's URL

_OWN = "model = :model AND owner = :owner"
_UPLOAD_SECONDS = 15  # the longest that an event waits for its clip to reach the output store
_AWAITS_UPLOAD = f"""destination != '{OUTPUT_STORE}' AND created_at > :now - {_UPLOAD_SECONDS} AND job IN
    (SELECT job FROM outbox WHERE destination = '{OUTPUT_STORE}' AND tries = 0)"""


@dataclass(frozen=True)
class Delivery:
    """One change of one job, for one destination."""

    position: int
    job_id: str
    status: str  # completed, failed or deleted
    created_at: int
    tries: int


def add_end(database: sqlite3.Connection, job_id: str, destinations: Iterable[str]) -> None:
    """Owes each destination the end that the job's row has."""
    database.executemany(
        "INSERT INTO outbox (destination, job, model, owner, status, created_at) SELECT ?, id, model, owner,"
        " json_extract(record, '$.status'), json_extract(record, '$.completed_at') FROM jobs WHERE id = ?",
        [(destination, job_id) for destination in destinations],
    )


class Outbox:
    """One server's deliveries. Every method blocks."""

    def __init__(self, database: Database, model: str, owner: str) -> None:
        self._database = database
        self._own = dict(model=model, owner=owner)

    def add_deletion(self, transaction: sqlite3.Connection, job_id: str, now: float) -> None:
        transaction.execute(
            "INSERT INTO outbox (destination, job, model, owner, status, created_at)"
            " VALUES (:destination, :job, :model, :owner, 'deleted', :now)",
            self._own | dict(destination=OUTPUT_STORE, job=job_id, now=int(now)),
        )

    def resume(self, destinations: Sequence[str]) -> int:
        """Makes all that is owed to these due at once, and drops other webhooks' events. Returns how many it drops.

        What the output store is owed stays for a server that has one, or a deleted job would come back from it.
        """
        with self._database.reading() as database:
            rows = database.execute(f"SELECT position, destination FROM outbox WHERE {_OWN}", self._own).fetchall()
        dropped = [[position] for position, destination in rows if destination not in (*destinations, OUTPUT_STORE)]
        if rows:
            with self._database.writing() as database:
                database.executemany("DELETE FROM outbox WHERE position = ?", dropped)
                database.execute(f"UPDATE outbox SET next_try = 0 WHERE {_OWN}", self._own)
        return len(dropped)

    def due(self, destination: str, now: float, most: int) -> tuple[list[Delivery], int]:
        """The deliveries to try now, those that were never tried first; and how many are owed in all."""
        owed = f"FROM outbox WHERE {_OWN} AND destination = :destination"
        values = self._own | dict(destination=destination, now=now, most=most)
        with self._database.reading() as database:
            rows = database.execute(
                f"SELECT position, job, status, created_at, tries {owed}"
                f" AND next_try <= :now AND NOT ({_AWAITS_UPLOAD}) ORDER BY next_try, position LIMIT :most",
                values,
            ).fetchall()
            (count,) = database.execute(f"SELECT count(*) {owed}", values).fetchone()
        return [Delivery(*row) for row in rows], count

    def settle(self, delivery: Delivery, next_try: float | None) -> None:
        """Records a try. With no next one, the delivery is removed."""
        # By its job too, since a rebuilt database gives out the positions anew.
        same = "position = :position AND job = :job"
        values = dict(position=delivery.position, job=delivery.job_id, next_try=next_try)
        with self._database.writing() as database:
            if next_try is None:
                database.execute(f"DELETE FROM outbox WHERE {same}", values)
            else:
                database.execute(f"UPDATE outbox SET tries = tries + 1, next_try = :next_try WHERE {same}", values)

    def is_copy_stale(self, job_id: str) -> bool:
        """Whether the output store has yet to hear of a change to this job, from any server on the folder."""
        with self._database.reading() as database:
            query = "SELECT 1 FROM outbox WHERE destination = ? AND job = ?"
            return database.execute(query, (OUTPUT_STORE, job_id)).fetchone() is not None
