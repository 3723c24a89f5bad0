"""Which request a log line is about.

The answer is kept in a context variable, which asyncio hands to a request's tasks and to `asyncio.to_thread`. So a line
needs no mention of its request. A worker learns the same from the ids of its jobs.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from logging import LogRecord
from typing import NamedTuple


class Tag(NamedTuple):
    """The names of one request."""

    id: str  # the server's own, which is unique
    request_id: str  # as in the answer's X-Request-Id: the client's if it gave one, which two may share
    trace_id: str | None = None
    customer: str | None = None


CURRENT_TAGS: ContextVar[tuple[Tag, ...]] = ContextVar("tags", default=())  # a worker's batch has several


def tags_of(record: LogRecord) -> tuple[Tag, ...]:
    """The requests that a line is about. Of a batch, those are the ones that it names, or else all."""
    if isinstance(given := getattr(record, "request_tag", None), Tag):
        return (given,)
    current = CURRENT_TAGS.get()
    message = record.getMessage()
    return tuple(tag for tag in current if tag.id in message) or current


def about(tag: Tag) -> Mapping[str, Tag]:
    """The `extra` for a line that is logged outside its request's context."""
    return {"request_tag": tag}


def job_id(own_id: str, index: int) -> str:
    """The id of a job of the current request. It carries the client's id to every worker that the job reaches."""
    for tag in CURRENT_TAGS.get():
        if tag.request_id != own_id:
            return f"{own_id}/{index}@{tag.request_id}"
    return f"{own_id}/{index}"


def tag_of_job(job_id: str) -> Tag:
    own_id, _, rest = job_id.partition("/")
    return Tag(own_id, rest.partition("@")[2] or own_id)
