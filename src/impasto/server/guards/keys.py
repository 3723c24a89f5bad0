"""`--api-key` guards every route but health and the playground's files. The admin routes exist only behind one."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from impasto.server.errors import error_response
from impasto.server.picture_urls import PICTURES_PATH
from impasto.server.playground.routes import PAGE_FILES
from impasto.server.routes.docs_page import DOCS_FILES
from impasto.server.routes.health import HEALTH_PATHS


def is_open(path: str) -> bool:
    """Whether a path needs no key: health, the pages' static files, and pictures, whose address is their key."""
    return path in (*HEALTH_PATHS, *DOCS_FILES, *PAGE_FILES) or path.startswith(PICTURES_PATH)


class KeyCheck:
    """Middleware that refuses a request without a valid API key."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and not is_open(scope["path"]):
            if self._digests and not self._knows(dict(scope["headers"]).get(b"authorization", b"")):
                message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
                answer = error_response(401, message, {"WWW-Authenticate": "Bearer"})
            elif not self._digests and scope["path"].startswith("/admin/"):
                answer = error_response(403, "the admin routes need a key, and this server has none; set --api-key")
        await answer(scope, receive, send)

    def _knows(self, authorization: bytes) -> bool:
        """Whether the header holds one of the keys.

        It compares digests, and all of them, so that the time tells nothing of a key, its length or its place.
        """
        scheme, _, key = authorization.partition(b" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return any(matches) and scheme.lower() == b"bearer"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
