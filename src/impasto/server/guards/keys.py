"""Keys guard every route but health and the playground's files. The admin routes exist only behind one."""

import os
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from impasto.server.customers.customer import OPERATOR, Customer
from impasto.server.customers.keys_file import KeysFile, digest_of
from impasto.server.errors import error_response
from impasto.server.picture_urls import PICTURES_PATH
from impasto.server.playground.routes import PAGE_FILES
from impasto.server.routes.docs_page import DOCS_FILES
from impasto.server.routes.health import HEALTH_PATHS
from impasto.tracing.trace import current_trace

_ADMIN_PATHS = ("/admin/", "/v1/omni/", "/start_profile", "/stop_profile")


def is_open(path: str) -> bool:
    """Whether a path needs no key: health, the pages' static files, and pictures, whose address is their key."""
    return path in (*HEALTH_PATHS, *DOCS_FILES, *PAGE_FILES) or path.startswith(PICTURES_PATH)


class KeyCheck:
    """Middleware that refuses a request without a valid key, and notes whose key it is."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], keys_file: KeysFile | None = None) -> None:
        self._app = app
        self._unnamed = {digest_of(os.fsencode(key)): OPERATOR for key in keys}
        self._keys_file = keys_file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope) if scope["type"] == "http" and not is_open(scope["path"]) else None
        await (refusal or self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> Response | None:
        """The answer to a request that may not pass."""
        if not self._unnamed and self._keys_file is None:
            if scope["path"].startswith("/admin/"):
                return error_response(403, "the admin routes need a key, and this server has none; set --api-key")
            return None
        customer = self._holder(dict(scope["headers"]).get(b"authorization", b""))
        if customer is None:
            message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
            return error_response(401, message, {"WWW-Authenticate": "Bearer"})
        scope["state"] = {**scope.get("state", {}), "customer": customer}
        if customer.name and (trace := current_trace()):
            trace.name_customer(customer.name)
        if scope["path"].startswith(_ADMIN_PATHS) and not customer.is_admin:
            return error_response(403, "this route needs an admin's key")
        return None

    def _holder(self, authorization: bytes) -> Customer | None:
        """Who holds the header's key. It is found by its digest, so that the time tells nothing of any key."""
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            return None
        digest = digest_of(key.strip())
        named = self._keys_file.customers if self._keys_file else {}
        return self._unnamed.get(digest) or named.get(digest)
