"""`/docs`: Swagger UI, from an installed copy. Its files hold nothing of this server, so they need no key."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

_SWAGGER = Path(str(files("fastapi_offline") / "static"))
DOCS_FILES = {"/docs": Path(__file__).with_name("docs_page.html")}
DOCS_FILES |= {f"/docs/{name}": _SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
_NOTHING_FROM_ELSEWHERE = {"Content-Security-Policy": "default-src 'self' 'unsafe-inline' data: blob:"}


async def _file(http: HttpRequest) -> FileResponse:
    return FileResponse(DOCS_FILES[http.scope["path"]], headers=_NOTHING_FROM_ELSEWHERE)


for _path in DOCS_FILES:
    router.add_api_route(_path, _file)
