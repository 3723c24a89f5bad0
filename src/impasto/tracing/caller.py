"""What a request's headers say of its caller, as a plain dict that is safe to log, to send back and to store."""

import re
from collections.abc import Iterable
from urllib.parse import quote_from_bytes

Caller = dict[str, str]

REQUEST_ID = "x-request-id"
TRACEPARENT = "traceparent"
TRACESTATE = "tracestate"
CUSTOMER = "customer"  # the name of its key, which no header can set
MAX_ID_LENGTH = 200
_MAX_STATE_LENGTH = 512  # what W3C Trace Context asks to be passed on
_PRINTABLE = bytes(range(0x20, 0x7F))
_PARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})(?P<trace_id>[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def read_caller(headers: Iterable[tuple[bytes, bytes]]) -> Caller:
    """The caller of a request with these headers. Whatever is empty or malformed is left out."""
    given: dict[str, list[str]] = {REQUEST_ID: [], TRACEPARENT: [], TRACESTATE: []}
    for name, value in headers:
        if (values := given.get(name.decode("latin-1"))) is not None and value.strip():
            values.append(quote_from_bytes(value.strip(), safe=_PRINTABLE))
    caller = {}
    if given[REQUEST_ID]:
        caller[REQUEST_ID] = given[REQUEST_ID][0][:MAX_ID_LENGTH].rstrip()  # a header cannot end in a space
    if len(given[TRACEPARENT]) == 1 and _PARENT.fullmatch(given[TRACEPARENT][0]):
        caller[TRACEPARENT] = given[TRACEPARENT][0]
        if 0 < len(state := ",".join(given[TRACESTATE])) <= _MAX_STATE_LENGTH:
            caller[TRACESTATE] = state
    return caller


def trace_id_of(caller: Caller) -> str | None:
    parent = _PARENT.fullmatch(caller.get(TRACEPARENT, ""))
    return parent["trace_id"] if parent else None
