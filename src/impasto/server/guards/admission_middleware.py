"""Middleware that admits a request, reads its body, and runs its route for as long as the client stays."""

import asyncio
from collections import deque

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto.errors import ImpastoError, UnavailableError
from impasto.server.bodies.forms import check_body_size
from impasto.server.errors import response_for
from impasto.server.events import EVENT_STREAM, error_event
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.guards.connection import LEAST_PROGRESS
from impasto.server.options import HttpOptions
from impasto.server.routes import sleep


class AdmissionMiddleware:
    """Guards each POST under /v1/. An answer is held back until its route has ended, unless it is a stream."""

    def __init__(self, app: ASGIApp, admission: AdmissionControl, options: HttpOptions, client_timeout: float) -> None:
        self._app = app
        self._admission = admission
        self._options = options
        self._client_timeout = client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        if not is_post or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        # The route only fills this, so a cancellation cannot cut a message in half, and a slow reader holds no room.
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        work = asyncio.create_task(self._serve(scope, receive, outbox.put))
        work.add_done_callback(lambda _: outbox.put_nowait(None))
        held: list[Message] = []
        streaming = False
        try:
            while message := await outbox.get():
                streaming = streaming or _begins_stream(message)
                is_last = message["type"] != "http.response.start" and not message.get("more_body")
                if streaming and not is_last:
                    await send(message)
                else:
                    held.append(message)
        finally:
            work.cancel()
        if error := _failure(work):
            if not streaming:
                return await response_for(error)(scope, receive, send)
            held = [{"type": "http.response.body", "body": error_event(error)}]
        for message in held:
            await send(message)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = int(Headers(scope=scope).get("content-length", 0))
        check_body_size(size, self._options)
        brings_work = not scope["path"].startswith(sleep.PREFIX)  # a wake-up must get in while all else is refused
        reservation = self._admission.admit(size) if brings_work else self._admission.enter(None, size)
        scope["state"] = {**scope.get("state", {}), "reservation": reservation}
        body = await self._read(receive, reservation)

        async def replay() -> Message:
            await asyncio.sleep(0)  # lets other requests in between the pieces of a large form
            return body.popleft() if body else await receive()

        watch = asyncio.create_task(_cancel_on_disconnection(receive, reservation))
        try:
            await self._app(scope, replay, send)
        finally:
            watch.cancel()

    async def _read(self, receive: Receive, reservation: Reservation) -> deque[Message]:
        """The whole body, within the limits on its size and its speed."""
        body: deque[Message] = deque()
        size = size_when_timed = 0
        try:
            async with asyncio.timeout(self._client_timeout) as limit:
                while not body or body[-1].get("more_body"):
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body.append(message)
                    size += len(message.get("body", b""))
                    check_body_size(size, self._options)
                    self._admission.grow(reservation, size)
                    if size - size_when_timed >= LEAST_PROGRESS:
                        size_when_timed = size
                        limit.reschedule(asyncio.get_running_loop().time() + self._client_timeout)
        except TimeoutError:
            problem = f"the body came too slowly: under {LEAST_PROGRESS // 1024} KB in {self._client_timeout:g} s"
            raise HTTPException(408, f"{problem} (--client-timeout)", {"Connection": "close"}) from None
        return body


def _begins_stream(message: Message) -> bool:
    return Headers(raw=message.get("headers", [])).get("content-type", "").startswith(EVENT_STREAM)


def _failure(work: asyncio.Task[None]) -> Exception | None:
    """The error to answer with, if the route's task failed. An unexpected one is raised, so that it is logged."""
    try:
        work.result()
    except asyncio.CancelledError:  # by the shutdown; or the client has gone, and hears nothing
        return UnavailableError("the server stopped before the request finished")
    except (ImpastoError, HTTPException, ClientDisconnect) as error:
        return error
    return None


async def _cancel_on_disconnection(receive: Receive, reservation: Reservation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reservation.task.cancel()
