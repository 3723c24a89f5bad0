"""An HTTP connection that ends when its client stalls. uvicorn's own waits for ever."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

LEAST_PROGRESS = 2**16  # bytes that a transfer must move within the client timeout, so that a trickle is no way round


class Connection(H11Protocol):
    """A connection with timeouts on a request's head and on the answer.

    `AdmissionMiddleware` times the body, where it can still answer 408.
    """

    def __init__(self, *args: Any, client_timeout: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self._client_timeout = client_timeout
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio leaves this out for a listener that we made, and an answer's body then waits 40 ms behind its head.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # So that `pause_writing` hears of any byte that cannot be sent. TLS pauses at the mark itself, not above it.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("sslcontext") else 0, 0)
        self._time_head()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_head()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._stop_timer("head")  # an idle connection has the keep-alive timeout

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_answer(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("answer")

    def connection_lost(self, exc: Exception | None) -> None:
        for name in list(self._timers):
            self._stop_timer(name)
        super().connection_lost(exc)

    def _time_head(self) -> None:
        """Runs the head's timer while no request is being served.

        It also bounds the rest of a body that was refused, which is read and thrown away.
        """
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_timer("head")
        elif "head" not in self._timers:
            self._timers["head"] = self.loop.call_later(self._client_timeout, self.transport.close)

    def _time_answer(self, unsent_before: int | None) -> None:
        """Aborts the connection if the client has read too little since the last check, or else checks again later."""
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent_before - unsent < LEAST_PROGRESS:
            self.transport.abort()
        else:
            self._timers["answer"] = self.loop.call_later(self._client_timeout, self._time_answer, unsent)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
