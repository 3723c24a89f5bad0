"""What an operator puts around the application: a root path, and middleware of their own."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from urllib.parse import quote

from starlette.middleware.base import BaseHTTPMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from impasto.errors import ConfigError, one_line

Layer = Callable[[ASGIApp], ASGIApp]


def import_middleware(path: str) -> Layer:
    """The ASGI class, or the `async def f(request, call_next)`, that `package.module.name` names."""
    module, _, name = path.rpartition(".")
    if not module:
        raise ConfigError(f"middleware must be written as package.module.name (got {path!r:.80})")
    try:
        found = getattr(import_module(module), name)
    except Exception as error:  # the module is the operator's, and may raise anything
        raise ConfigError(f"the middleware {path!r:.80} cannot be imported: {one_line(error)}") from None
    if inspect.iscoroutinefunction(found):
        return partial(BaseHTTPMiddleware, dispatch=found)
    if not isinstance(found, type):
        raise ConfigError(f"the middleware {path!r:.80} must be an ASGI class or an async function")

    def build(app: ASGIApp) -> ASGIApp:
        try:
            return found(app)
        except Exception as error:
            raise ConfigError(f"the middleware {path!r:.80} cannot be built: {one_line(error)}") from None

    return build


class OuterLayers:
    """The application inside the middleware, of which the last is outermost, as in vLLM.

    A proxy may pass the root path on or take it off. It is taken off here, before anything reads the path, so that
    the middleware, the key's check and the router all see the same one.
    """

    def __init__(self, app: ASGIApp, middleware: Sequence[Layer], root_path: str) -> None:
        self._app = app
        self._root_path = root_path
        self._outermost = app
        for layer in middleware:
            self._outermost = layer(self._outermost)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self._app  # for a middleware's `request.app`
        if self._root_path and scope["type"] == "http":
            scope["app_root_path"] = self._root_path  # for `base_url`; with `root_path`, the router would strip again
            if f"{scope['path']}/".startswith(f"{self._root_path}/"):
                scope["path"] = scope["path"].removeprefix(self._root_path) or "/"
                scope["raw_path"] = quote(scope["path"]).encode()
        await self._outermost(scope, receive, send)
