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


class RequestRecord:
    """An accepted request's answer has the id of the engine's log line. This gives the others a line and an id.

    It also puts an accepted request's warnings on its answer, whichever route made that.
    """

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._refused = Counter("impasto:requests_refused", "Turned away unqueued", ["status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start" and (status := message["status"]) >= 400:
                if (request_id := scope.get("state", {}).get("request_id")) is None:
                    request_id = uuid.uuid4().hex
                    self._refused.labels(status).inc()
                    path = PICTURES_PATH if PICTURES_PATH in scope["path"] else scope["path"]  # the rest is a secret
                    logger.info("Request %s to %.100r was refused with %d", request_id, path, status)
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            elif message["type"] == "http.response.start" and (warnings := scope.get("state", {}).get("warnings")):
                MutableHeaders(scope=message)["X-Warning"] = "; ".join(warnings)
            await send(message)

        await self._app(scope, receive, noting if scope.get("method") == "POST" else send)
