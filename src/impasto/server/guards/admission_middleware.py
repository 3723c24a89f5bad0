"""Middleware that admits a request, reads its body, and runs its route for as long as the client stays."""

import asyncio
from collections import deque
from functools import partial

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto.errors import ImpastoError, UnavailableError
from impasto.server.bodies.forms import check_body_size, check_control_size
from impasto.server.customers.customer import customer_of
from impasto.server.errors import response_for
from impasto.server.events import EVENT_STREAM, error_event
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.guards.connection import LEAST_PROGRESS
from impasto.server.options import HttpOptions
from impasto.server.routes import sleep

_PIECE = 2**17  # bytes of an answer that a connection is given at once; it copies whatever it cannot send


class AdmissionMiddleware:
    """Guards each POST under /v1/. An answer is held back until its route has ended, unless it is a stream."""

    def __init__(self, app: ASGIApp, admission: AdmissionControl, options: HttpOptions, client_timeout: float) -> None:
        self._app = app
        self._admission = admission
        self._options = options
        self._client_timeout = client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        send = partial(_send_in_pieces, send)
        if scope["method"] != "POST" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        try:
            await self._answer(scope, receive, send)
        finally:
            # Out of the scope too: that lives as long as its connection, and would keep a failed route's frames.
            if reservation := scope.get("state", {}).pop("reservation", None):
                self._admission.note_unsent(reservation, 0)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The route only fills this, so a cancellation cannot cut a message in half, and a slow reader holds no place.
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()

        async def post(message: Message) -> None:
            if reservation := scope["state"].get("reservation"):  # unless nobody is left to send it
                self._admission.note_unsent(reservation, reservation.unsent + len(message.get("body", b"")))
            outbox.put_nowait(message)

        work = asyncio.create_task(self._serve(scope, receive, post))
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
                return await response_for(error, customer_of(scope))(scope, receive, send)
            held = [{"type": "http.response.body", "body": error_event(error, customer_of(scope))}]
        for message in held:
            await send(message)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = int(Headers(scope=scope).get("content-length", 0))
        self._check_size(scope, size)
        if _brings_work(scope):
            reservation = self._admission.admit(size, customer_of(scope))
        else:
            reservation = self._admission.enter(None, size)
        scope["state"] = {**scope.get("state", {}), "reservation": reservation}
        body = await self._read(scope, receive, reservation)

        async def replay() -> Message:
            await asyncio.sleep(0)  # lets other requests in between the pieces of a large form
            if not body:
                return await receive()
            return {"type": "http.request", "body": bytes(body.popleft()), "more_body": bool(body)}

        watch = asyncio.create_task(_cancel_on_disconnection(receive, reservation))
        try:
            await self._app(scope, replay, send)
        finally:
            watch.cancel()

    async def _read(self, scope: Scope, receive: Receive, reservation: Reservation) -> deque[bytearray]:
        """The whole body, within the limits on its size and its speed. Its pieces are large, however it came."""
        body = deque([bytearray()])
        size = 0
        has_more = True
        try:
            async with asyncio.timeout(self._client_timeout) as limit:
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    has_more = message.get("more_body", False)
                    size += len(message.get("body", b""))
                    self._check_size(scope, size)
                    if _brings_work(scope):
                        self._admission.grow(reservation, size)
                    body[-1] += message.get("body", b"")
                    if has_more and len(body[-1]) >= LEAST_PROGRESS:
                        body.append(bytearray())
                        limit.reschedule(asyncio.get_running_loop().time() + self._client_timeout)
        except TimeoutError:
            problem = f"the body came too slowly: under {LEAST_PROGRESS // 1024} KB in {self._client_timeout:g} s"
            raise HTTPException(408, f"{problem} (--client-timeout)", {"Connection": "close"}) from None
        return body

    def _check_size(self, scope: Scope, size: int) -> None:
        check_body_size(size, self._options)
        if not _brings_work(scope):
            check_control_size(size)


def _brings_work(scope: Scope) -> bool:
    """False for sleep and wake-up: a wake-up must get in while all else is refused."""
    return not scope["path"].startswith(sleep.PREFIX)


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Sends a message. Each piece of a large body waits until the client has taken the one before."""
    body = message.get("body", b"")
    if len(body) <= _PIECE:
        return await send(message)
    for start in range(0, len(body), _PIECE):
        has_more = start + _PIECE < len(body) or message.get("more_body", False)
        await send({"type": "http.response.body", "body": body[start : start + _PIECE], "more_body": has_more})


def _begins_stream(message: Message) -> bool:
    return Headers(raw=message.get("headers", [])).get("content-type", "").startswith(EVENT_STREAM)


def _failure(work: asyncio.Task[None]) -> Exception | None:
    """The error to answer with, if the route's task failed. An unexpected one is raised, so that it is logged."""
    try:
        work.result()
    except asyncio.CancelledError:  # by the shutdown; or the client has gone, and hears nothing
        return UnavailableError("the server stopped before the request finished")
    except (ImpastoError, HTTPException, ClientDisconnect) as error:
        # Its frames hold the body, and the task that holds them: a circle, which only a full collection would free.
        error.__context__ = None
        return error.with_traceback(None)
    return None


async def _cancel_on_disconnection(receive: Receive, reservation: Reservation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reservation.task.cancel()
