"""Turns a request and its files into jobs, with their memory counted before anything is decoded."""

import asyncio
from dataclasses import dataclass, replace
from math import prod

from impasto.delivery import Context, Delivery, Origin
from impasto.engine.admission import held_bytes
from impasto.engine.engine import Engine, Prepared
from impasto.media.deferred_pictures import PIXEL_BYTES, Shelf
from impasto.request import Request
from impasto.server.bodies.uploads import Uploads
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.footprint import input_bytes, output_bytes
from impasto.server.stored_jobs.job import Record
from impasto.server.stored_jobs.records import announced_settings


@dataclass(frozen=True)
class Forecast:
    """A request as it will be once its files are decoded. Its jobs have the right settings, and cannot run."""

    outlined: Prepared
    working_bytes: int  # that decoding and scaling take


@dataclass(frozen=True)
class Screened:
    """A request's jobs as the filters have left them, and what its files will say of their making."""

    prepared: Prepared
    origin: Origin


@dataclass(frozen=True)
class Screening:
    """The operator's filters and embedding, for one request."""

    delivery: Delivery
    context: Context

    @property
    def may_block(self) -> bool:
        return self.delivery.has_filters or self.delivery.embeds_settings

    def prepare(self, engine: Engine, request: Request, request_id: str | None = None) -> Screened:
        request = self.delivery.screen(request, self.context)
        prepared = engine.prepare(request, request_id)
        return Screened(prepared, self.delivery.origin(engine, request, prepared, self.context))


async def forecast(
    engine: Engine, admission: AdmissionControl, request: Request, uploads: Uploads, request_id: str | None = None
) -> Forecast:
    """Resolves the request from its files' headers. It refuses all that `Engine.prepare` would, but damaged pixels."""

    def resolve() -> Forecast:
        scratch: list[int] = []
        outlined, reading_bytes = uploads.outlined_in(request, scratch)
        prepared = engine.prepare(outlined, request_id)
        # A family may hold each picture once more while it scales the rest.
        return Forecast(prepared, reading_bytes + max(scratch, default=0) + 2 * held_bytes(prepared.jobs))

    opening_bytes = await admission.compute(0, uploads.opening_bytes)  # it searches the files
    kind = "image" if uploads.video is None else "video"
    admission.workspace.budget.check(opening_bytes, f"opening an input {kind}", param=kind)
    return await admission.compute(opening_bytes + _page_bytes(engine, request, uploads), resolve)


def _page_bytes(engine: Engine, request: Request, uploads: Uploads) -> int:
    """The most that outlines take in a family which pastes each picture on a page of the output's size."""
    defaults = engine.intake.defaults
    try:
        pixels = prod(int(request.settings.get(side) or getattr(defaults, side)) for side in ("width", "height"))
    except (TypeError, ValueError, OverflowError):  # the request is about to be refused
        return 0
    pages = len(uploads.pictures) + 3 if uploads.pictures else 0  # and the copies of the one in hand
    return PIXEL_BYTES * pages * min(abs(pixels), engine.config.max_generated_image_size)


async def decode(
    engine: Engine,
    admission: AdmissionControl,
    request: Request,
    uploads: Uploads,
    expected: Forecast,
    screening: Screening,
) -> Screened:
    """The request's jobs, with its files decoded and scaled once there is room for that."""
    request_id = expected.outlined.id
    shelf = Shelf()
    try:
        return await admission.compute(
            expected.working_bytes, lambda: screening.prepare(engine, uploads.added_to(request, shelf), request_id)
        )
    except asyncio.CancelledError:  # its thread goes on, but only to the end of the picture in hand
        shelf.is_wanted = False
        raise


async def prepare_stored(
    engine: Engine,
    admission: AdmissionControl,
    request: Request,
    uploads: Uploads,
    record: Record,
    screening: Screening,
) -> Screened:
    """The jobs of a stored request, in the task that runs it. It has been accepted, so it waits for its memory."""
    reservation = admission.current()
    assert reservation is not None
    reservation.size = max(reservation.size, uploads.size)  # after a restart, its files were not counted yet
    expected = await forecast(engine, admission, request, uploads, record["id"])
    if announced := announced_settings(record, expected.outlined.jobs[0]):
        request = replace(request, settings={**request.settings, **announced})
        expected = await forecast(engine, admission, request, uploads, record["id"])
    jobs = expected.outlined.jobs
    if reservation.output is None:  # the queue's own budget cannot be waited for, so this one holds the inputs too
        reservation.output = await admission.outputs.wait_for(output_bytes(jobs) + input_bytes(jobs, engine.config))
    if uploads == Uploads() and not screening.may_block:
        return Screened(expected.outlined, Origin(screening.context))
    return await decode(engine, admission, request, uploads, expected, screening)
