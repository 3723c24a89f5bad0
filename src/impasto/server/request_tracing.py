"""Opens a trace for each HTTP request, and puts its id on the answer."""

import logging
import re
import uuid
from collections.abc import Collection, Sequence
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto.server.picture_urls import PICTURES_PATH
from impasto.tracing.caller import read_caller
from impasto.tracing.summary import Http
from impasto.tracing.trace import Trace, current_trace

SET_ASIDE_HEADER = "X-Settings-Set-Aside"
_MOST_NAMES = 20  # in that header, which so stays within what proxies allow for all headers together
_LONGEST_NAME = 64
_PROBES = ("/health", "/health/live", "/health/ready", "/metrics")
_PICTURE_NAME = re.compile(rf"(?<={PICTURES_PATH})[\w.%-]+")
_QUERY = re.compile(r"\?\S+")


class RequestTracing:
    """The outermost middleware, so that every answer passes through it, even a 500.

    It also counts the POSTs that never reach the engine, and puts an accepted request's warnings on its answer.
    """

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._refused = Counter("impasto:requests_refused", "Turned away unqueued", ["status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        http = Http(scope["method"], without_picture_name(scope["path"])[:200])
        is_probe = http.path in _PROBES and http.method != "POST"
        trace = Trace(uuid.uuid4().hex, read_caller(scope["headers"]), http, is_quiet=is_probe)
        trace.make_current()  # for the rest of the task, so that uvicorn's line about an exception has the id too

        async def receive_and_note() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect":
                trace.cancel("the client disconnected")
            elif not message.get("more_body") and trace.awaits_work:
                trace.begin("prepare")
            return message

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._begin_answer(scope, message, trace, http)
            elif not message.get("more_body"):
                trace.end()  # first, so that a client who has its answer finds the line
            await send(message)

        try:
            await self._app(scope, receive_and_note, send_and_note)
        except Exception:
            trace.fail("an internal error")  # in an answer that had begun
            raise
        finally:
            trace.end()

    def _begin_answer(self, scope: Scope, start: Message, trace: Trace, http: Http) -> None:
        status = http.status = start["status"]
        http.route = getattr(scope.get("route"), "path", None)
        state = scope.get("state", {})
        start.setdefault("headers", [])
        headers = MutableHeaders(scope=start)
        headers["X-Request-Id"] = trace.tag.request_id
        if "content-length" in headers and not trace.awaits_work:  # a stream begins before its work
            trace.begin("send")
        if status >= 400:
            trace.fail(f"the answer has the status {status}")  # where Starlette made it, as for a CORS preflight
            if http.method == "POST" and trace.awaits_work:
                self._refused.labels(status).inc()
            return
        if warnings := state.get("warnings"):
            headers["X-Warning"] = "; ".join(warnings)
        if names := state.get("set_aside"):
            headers[SET_ASIDE_HEADER] = _header_list(names)


def _header_list(names: Sequence[str]) -> str:
    """Names that a client chose, percent-encoded and cut short. A last item such as `+3` counts those left out."""
    items = [quote(name, safe="", errors="replace")[:_LONGEST_NAME] or '""' for name in names[:_MOST_NAMES]]
    left_out = len(names) - len(items)
    return ", ".join([*items, f"+{left_out}"] if left_out else items)


def note_error(message: str, param: str | None) -> None:
    """Gives the current request's line the reason that its client is told."""
    if trace := current_trace():
        trace.fail(without_picture_name(message), param)


def without_picture_name(text: str) -> str:
    """The text without the name in a picture's URL, which is that picture's key."""
    return _PICTURE_NAME.sub("...", text)


def is_logged(unlogged_paths: Collection[str], record: logging.LogRecord) -> bool:
    """A filter for uvicorn's access lines, whose third argument is the URL."""
    arguments = record.args if isinstance(record.args, tuple) else ()
    return len(arguments) < 3 or str(arguments[2]).partition("?")[0] not in unlogged_paths


def hide_secrets(record: logging.LogRecord) -> bool:
    """A filter for uvicorn's lines, which quote each URL whole."""
    record.msg = _QUERY.sub("?...", without_picture_name(record.getMessage()))
    record.args = None
    return True
