"""A log record as a line of text, or as a JSON object. Either names the request that it is about."""

import io
import json
import logging
import re
from datetime import UTC, datetime
from typing import Any, TextIO

from impasto.errors import printable
from impasto.tracing.tags import Tag, tags_of

_PLAIN_ID = re.compile(r"[\w.:/@+=%-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    """`12:00:03 INFO [X-Request-Id] message`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        message = record.message.rstrip("\n")
        if tags := tags_of(record):
            message = printable(message)  # it may quote a client, who must not begin a line
        # The server's own id needs no repeating.
        ids = [_shown(tag) for tag in tags if tag.request_id != tag.id or tag.id not in message]
        prefix = f"[{' '.join(ids)}] " if ids else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {prefix}{message}"


def _shown(tag: Tag) -> str:
    """A request's id, in quotes if its end could be mistaken."""
    return tag.request_id if _PLAIN_ID.fullmatch(tag.request_id) else json.dumps(tag.request_id)


class JsonFormatter(logging.Formatter):
    """One object on one line. A record's `summary` adds its fields."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().rstrip("\n"),
        }
        match tags_of(record):
            case [tag]:
                line |= {name: value for name, value in tag._asdict().items() if value}
            case [_, *_] as batch:
                line["request_ids"] = [tag.request_id for tag in batch]
        line |= getattr(record, "summary", {})
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class JsonStderr(io.TextIOBase):
    """Stands in for `sys.stderr`, where libraries write past the log: their own handlers, bars and tracebacks."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._unfinished = ""

    def write(self, text: str) -> int:
        whole, _, unfinished = (self._unfinished + text).rpartition("\n")
        self._unfinished = unfinished.rpartition("\r")[2]  # of a progress bar, only the last state counts
        if message := whole.rpartition("\r")[2].rstrip():
            record = logging.LogRecord("stderr", logging.WARNING, "", 0, message, None, None)
            self.stream.write(JsonFormatter().format(record) + "\n")  # a handler would report its failure here again
            self.stream.flush()
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.stream.fileno()
