"""A generation or an edit as OpenAI's server-sent events: previews, then the pictures."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse

from impasto.delivery import Origin
from impasto.errors import ImpastoError
from impasto.request import Output
from impasto.server.customers.customer import customer_of
from impasto.server.events import EVENT_STREAM, KEEP_ALIVE, error_event, event
from impasto.server.json_files import Base64
from impasto.server.routes.image_fields import ImageFields, size_of
from impasto.server.routes.image_usage import Usage
from impasto.server.service import Accepted, Service

_QUIET_SECONDS = 15  # proxies end a connection that says nothing for long


# A preview as (image index, preview index, output); an event that is ready to send; or None, for the end.
Update = tuple[int, int, Output] | bytes | None


class ImageEvents:
    """One request's stream of events. Making it submits the request.

    The engine's thread only queues updates here, so no reader can hold it up.
    """

    def __init__(self, topic: str, body: ImageFields, accepted: Accepted, http: HttpRequest, service: Service) -> None:
        self._topic = topic
        self._body = body
        self._http = http
        self._service = service
        self._origin = accepted.origin
        self._usage = Usage.of(accepted.prepared.jobs[0].settings, service.engine.model.token_side)
        self._updates: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(update: Update) -> None:
            loop.call_soon_threadsafe(self._updates.put_nowait, update)

        def on_progress(step: int, steps: int) -> None:
            post(event(f"{topic}.progress", step=step, steps=steps))

        self._made = service.submit(
            accepted,
            http,
            on_progress=on_progress if body.progress else None,
            on_preview=lambda *preview: post(preview),
        )
        self._made.add_done_callback(lambda _: self._updates.put_nowait(None))

    def response(self) -> StreamingResponse:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(self._events(), headers=headers, media_type=EVENT_STREAM)

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for each in self._events_until_error():
                yield each
        except ImpastoError as error:  # a filter's comes while the work goes on
            self._made.cancel()
            yield error_event(error, customer_of(self._http.scope))

    async def _events_until_error(self) -> AsyncIterator[bytes]:
        while (update := await self._next_update()) is not None:
            if isinstance(update, bytes):
                yield update
            else:
                index, number, output = update
                place = dict(image_index=index, partial_image_index=number)
                yield await self._pictures("partial_image", output, self._origin, **place)
        if error := self._made.exception():
            yield error_event(error, customer_of(self._http.scope))
            return
        result, origin = self._made.result()
        for index, output in enumerate(result.outputs):
            usage = self._usage.with_outputs(output.stills[:1])  # each layer has an event of its own
            details = dict(image_index=index, revised_prompt=output.revised_prompt, usage=usage)
            yield await self._pictures("completed", output, origin, **details)

    async def _next_update(self) -> Update:
        try:
            return await asyncio.wait_for(self._updates.get(), _QUIET_SECONDS)
        except TimeoutError:
            return KEEP_ALIVE

    async def _pictures(self, name: str, output: Output, origin: Origin, **details: Any) -> bytes:
        """One event, or one for each layer."""
        body = self._body
        pixels = output.stills[0]
        files = await self._service.encode_stills([output], origin, body.encoding, self._http, name != "completed")
        own: list[dict[str, Any]] = [{"layer": layer} if output.data.ndim == 4 else {} for layer in range(len(files))]
        if name == "completed" and body.response_format == "url":
            urls = await self._service.publisher.publish(files, body.kind, self._http)
            for fields, url in zip(own, urls, strict=True):
                fields["url"] = url
        details |= dict(created_at=int(time.time()), size=size_of(pixels), quality="auto", output_format=body.kind)
        is_transparent = pixels.shape[2] == 4 and not body.flattens
        details |= dict(background="transparent" if is_transparent else "opaque", seed=output.seed)
        events = (
            event(f"{self._topic}.{name}", **details, **fields, b64_json=Base64(file))
            for file, fields in zip(files, own, strict=True)
        )
        return await self._service.admission.compute(0, partial(b"".join, events), self._http.state.reservation)
