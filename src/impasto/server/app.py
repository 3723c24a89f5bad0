"""The application, and the routes that describe the server."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from impasto.server import admin, chat, health, images, metrics, videos
from impasto.server.errors import handle_errors
from impasto.server.gate import Gate
from impasto.server.keys import KeyCheck
from impasto.server.service import Service


def build_app(service: Service, api_keys: Sequence[str] = (), client_timeout: float = 60) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        upkeep = service.jobs and asyncio.create_task(service.jobs.maintain())
        yield
        if upkeep:
            upkeep.cancel()

    app = FastAPI(title="Impasto", version=version("impasto"), lifespan=lifespan)
    app.state.service = service
    handle_errors(app)
    app.add_middleware(Gate, lobby=service.lobby, client_timeout=client_timeout)
    app.add_middleware(KeyCheck, keys=api_keys)  # outermost, so that a stranger takes no place
    app.add_middleware(metrics.RequestRecord, registry=service.engine.metrics.registry)
    for routes in (health, metrics, images, chat, videos, admin):
        app.include_router(routes.router)
    created = int(time.time())

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        card = {"object": "model", "created": created, "owned_by": "impasto", "root": service.engine.config.model}
        unused: dict[str, Any] = {"parent": None, "max_model_len": None, "permission": []}
        return {"object": "list", "data": [{"id": name, **card, **unused} for name in service.names]}

    return app
