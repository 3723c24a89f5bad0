"""The application, and the routes that describe the server."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from impasto.server import chat, images, videos
from impasto.server.errors import handle_errors
from impasto.server.service import Service


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        upkeep = service.jobs and asyncio.create_task(service.jobs.maintain())
        yield
        if upkeep:
            upkeep.cancel()

    app = FastAPI(title="Impasto", version=version("impasto"), lifespan=lifespan)
    app.state.service = service
    handle_errors(app)
    app.include_router(images.router)
    app.include_router(chat.router)
    app.include_router(videos.router)
    created = int(time.time())

    @app.get("/health")
    async def health() -> JSONResponse:
        if trouble := service.engine.trouble():
            return JSONResponse({"status": "unhealthy", "reason": trouble}, 503)
        return JSONResponse({"status": "healthy"})

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        card = {"object": "model", "created": created, "owned_by": "impasto", "root": service.engine.config.model}
        unused: dict[str, Any] = {"parent": None, "max_model_len": None, "permission": []}
        return {"object": "list", "data": [{"id": name, **card, **unused} for name in service.names]}

    return app
