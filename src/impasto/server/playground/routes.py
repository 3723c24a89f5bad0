"""The page's files, which are public so that it can ask for the key; and its view of the models, which is not."""

import asyncio
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse

from impasto.server.directory import Models, Served
from impasto.server.playground.description import describe_service

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_FILES = MappingProxyType(
    {"/" if file.suffix == ".html" else f"/playground/{file.name}": file for file in _FOLDER.iterdir()}
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:;"
        " media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def _page_file(http: HttpRequest) -> FileResponse:
    file = PAGE_FILES[http.scope["route"].path]
    return FileResponse(file, media_type=_TYPES[file.suffix], headers=_HEADERS)


for _path in PAGE_FILES:
    router.add_api_route(_path, _page_file, methods=["GET", "HEAD"])


@router.get("/playground/model")
async def describe_model(service: Served) -> dict[str, Any]:
    return await asyncio.to_thread(describe_service, service)


@router.get("/playground/models")
async def describe_models(models: Models) -> dict[str, Any]:
    """The page asks for this every few seconds. While the server starts, some models may be yet to come."""
    is_complete = models.started.done()
    return {"complete": is_complete, "models": [await describe_model(service) for service in models.services]}
