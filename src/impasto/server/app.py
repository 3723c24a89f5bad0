"""The application, and the routes that describe the server."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from impasto.server.customers.customer import customer_of
from impasto.server.customers.keys_file import KeysFile
from impasto.server.directory import Directory, OneModel
from impasto.server.errors import handle_errors
from impasto.server.fleet.fleet import Fleet
from impasto.server.guards.admission_middleware import AdmissionMiddleware
from impasto.server.guards.keys import KeyCheck
from impasto.server.playground import routes as playground
from impasto.server.request_tracing import SET_ASIDE_HEADER, RequestTracing
from impasto.server.routes import (
    admin,
    admin_models,
    chat,
    docs_page,
    health,
    images,
    loras,
    metrics,
    profile,
    sleep,
    videos,
)
from impasto.server.routes.openapi import describe_api
from impasto.server.service import Service


class _TracedApp(FastAPI):
    """An application whose tracing stands outside Starlette's handler of 500s, where `add_middleware` cannot put it."""

    def build_middleware_stack(self) -> ASGIApp:
        return RequestTracing(super().build_middleware_stack(), self.state.models.registry)


def build_app(
    served: Service | Directory,
    api_keys: Sequence[str] = (),
    client_timeout: float = 60,
    has_stats: bool = True,
    keys_file: KeysFile | None = None,
) -> FastAPI:
    models = OneModel(served) if isinstance(served, Service) else served
    options = models.options

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        upkeep = asyncio.create_task(models.maintain())
        yield
        upkeep.cancel()

    has_docs = not options.disable_fastapi_docs
    pages: dict[str, Any] = dict(docs_url=None, redoc_url=None, openapi_url="/openapi.json" if has_docs else None)
    app = _TracedApp(title="Impasto", version=version("impasto"), lifespan=lifespan, **pages)
    describe = partial(describe_api, app, models, keyed=bool(api_keys or keys_file))
    app.openapi = describe if isinstance(models, Fleet) else cache(describe)  # type: ignore[method-assign]
    app.state.models = models
    app.state.has_stats = has_stats
    handle_errors(app)
    app.add_middleware(AdmissionMiddleware, admission=models.admission, options=options, client_timeout=client_timeout)
    app.add_middleware(KeyCheck, keys=api_keys, keys_file=keys_file)  # before admission: a stranger takes no room
    if options.allowed_origins:  # before the key, which a browser's preflight never has
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=[
                "X-Request-Id",
                "X-Seed",
                "X-Warning",
                "Retry-After",
                "Content-Disposition",
                SET_ASIDE_HEADER,
            ],
        )
    for routes in (health, metrics, docs_page, images, chat, videos, loras, sleep, admin, playground):
        if has_docs or routes is not docs_page:
            app.include_router(routes.router)
    app.include_router(admin_models.router, include_in_schema=isinstance(models, Fleet))
    if models.may_profile:
        app.include_router(profile.router)
    created = int(time.time())

    def model_card(name: str, service: Service, http: Request) -> dict[str, Any]:
        root = service.engine.config.model if customer_of(http.scope).is_admin else service.names[0]  # may be a path
        known = {"object": "model", "created": created, "owned_by": "impasto", "root": root}
        known["output_modalities"] = ["video" if service.engine.makes_video else "image"]
        return {"id": name, **known, "parent": None, "max_model_len": None, "permission": []}

    @app.get("/v1/models")
    async def list_models(http: Request) -> dict[str, Any]:
        return {
            "object": "list",
            "data": [model_card(name, each, http) for each in models.services for name in each.names],
        }

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, http: Request) -> dict[str, Any]:
        if isinstance(models, Fleet) and (slot := models.find(name)):
            return model_card(name, slot.current(), http)  # 503 while it loads
        if not (found := [service for service in models.services if service.answers_to(name)]):
            raise HTTPException(404, f"the model {name!r:.80} is not served here")
        return model_card(name, found[0], http)

    return app
