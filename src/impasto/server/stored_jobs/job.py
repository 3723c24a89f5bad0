"""A stored job, and what the keeper needs of the store that holds it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from impasto.server.bodies.uploads import Uploads
from impasto.server.stored_jobs.attempts import Attempts
from impasto.tracing.caller import REQUEST_ID, trace_id_of
from impasto.tracing.tags import Tag, about

Record = dict[str, Any]  # what clients see; the keeper reads only its `id` and `expires_at`
# The customers whose jobs a caller may see. None among them stands for the jobs that have none; None alone, for all.
Visible = Collection[str | None] | None


def is_visible(customer: str | None, visible: Visible) -> bool:
    return visible is None or customer in visible


@dataclass(eq=False)
class StoredJob:
    """A video job, as the server that runs it holds it in memory."""

    record: Record
    request: dict[str, Any]  # enough to run it again
    uploads: Uploads | None = field(default_factory=Uploads, repr=False)  # None while only the store has them
    caller: dict[str, str] = field(default_factory=dict)  # the headers by which the client traces it
    attempts: Attempts = field(default_factory=Attempts)
    clip_checksum: str | None = None
    customer: str | None = None  # whose key asked for it; no part of the record

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def about(self) -> Mapping[str, Tag]:
        """The `extra` of a log line about it."""
        return about(Tag(self.id, self.caller.get(REQUEST_ID, self.id), trace_id_of(self.caller), self.customer))

    @property
    def has_ended(self) -> bool:
        return self.record.get("expires_at") is not None


class Store(Protocol):
    """All of the keeper's I/O. Any method may raise StorageError, and what has returned is durable."""

    def add(
        self, record: Record, request: dict[str, Any], uploads: Uploads, caller: dict[str, str], customer: str | None
    ) -> None: ...

    def load(self) -> list[StoredJob]:
        """This server's unfinished jobs, oldest first, each with its attempts as last saved or released."""

    def uploads(self, job_id: str) -> Uploads | None:
        """A job's input files, or None if they are no longer the ones that were added."""

    def save(self, job: StoredJob) -> bool:
        """Saves a job's record, attempts and checksum. Returns False if the job has been deleted."""

    def release(self, job_id: str) -> None:
        """Puts the job's stored attempt back to waiting. Unlike `save`, this works on a full disk."""

    def delete(self, job_id: str) -> None: ...

    def check(self) -> None:
        """Raises unless the store is whole and can be written."""

    def mend(self, jobs: Sequence[StoredJob]) -> None:
        """Repairs a store that was lost or damaged, and puts these jobs back in. Any other is left as it is."""
