"""`/metrics`, and the count and log line of each request that never reached the engine."""

import logging
import uuid

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto.server.picture_urls import PICTURES_PATH
from impasto.server.service import Served

logger = logging.getLogger(__name__)
router = APIRouter()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: Served) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(service.engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)


class RequestLog:
    """Middleware that counts, logs and gives an id to each POST that is refused before it reaches the engine.

    It also puts an accepted request's warnings on its answer, whichever route made that.
    """

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._refused = Counter("impasto:requests_refused", "Turned away unqueued", ["status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(scope, message)
            await send(message)

        await self._app(scope, receive, send_with_headers if scope.get("method") == "POST" else send)

    def _add_headers(self, scope: Scope, start: Message) -> None:
        state = scope.get("state", {})
        if start["status"] >= 400:
            request_id = state.get("request_id") or self._log_refusal(scope["path"], start["status"])
            MutableHeaders(scope=start)["X-Request-Id"] = request_id
        elif warnings := state.get("warnings"):
            MutableHeaders(scope=start)["X-Warning"] = "; ".join(warnings)

    def _log_refusal(self, path: str, status: int) -> str:
        """Counts and logs a refused request, and returns its new id."""
        request_id = uuid.uuid4().hex
        self._refused.labels(status).inc()
        shown_path = PICTURES_PATH if PICTURES_PATH in path else path  # a picture's name is a secret
        logger.info("Request %s to %.100r was refused with %d", request_id, shown_path, status)
        return request_id
