"""Server-sent events on the wire."""

import json
from typing import Any

from impasto.server.customers.customer import OPERATOR, Customer
from impasto.server.errors import response_for
from impasto.server.json_files import to_json

EVENT_STREAM = "text/event-stream"
KEEP_ALIVE = b": waiting\n\n"


def event(name: str, **fields: Any) -> bytes:
    return to_json({"type": name, **fields}, before=f"event: {name}\ndata: ".encode(), after=b"\n\n")


def error_event(error: BaseException, customer: Customer = OPERATOR) -> bytes:
    """An error as an event, for a stream that has sent its status already. OpenAI's clients raise on it."""
    return event("error", **json.loads(bytes(response_for(error, customer).body)))
