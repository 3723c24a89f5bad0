"""One model as the routes use it: from a request, through its wait for the engine, to its files."""

import asyncio
import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request as HttpRequest

from impasto.catalog.inputs import Inputs
from impasto.delivery import Context, Delivery, Origin
from impasto.engine.admission import held_bytes
from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import Ticket
from impasto.engine.status import Status
from impasto.errors import RequestError, RequestTimeoutError
from impasto.media.images import ImageFormat, image_encoding_bytes
from impasto.request import Output, Request, Result
from impasto.server.bodies.uploads import REFERENCE_FIELDS, Uploads, take_uploads
from impasto.server.customers.customer import customer_of
from impasto.server.fleet.deployment import Deployment
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.guards.footprint import encoding_bytes, input_bytes, output_bytes
from impasto.server.guards.limits import check_limits
from impasto.server.options import HttpOptions
from impasto.server.preparation import Screened, Screening, decode, forecast
from impasto.server.publisher import Publisher
from impasto.server.sampling import SentRequest, clients_name
from impasto.server.video_jobs import VideoJobs
from impasto.tracing.trace import current_trace

# Some clients cannot name any other model than OpenAI's, and vLLM-Omni's benchmark says "default".
_ANY_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e|sora)-[\w.-]+|default|")


def is_any_model(name: object) -> bool:
    return isinstance(name, str) and bool(_ANY_MODEL.fullmatch(name))


@dataclass(frozen=True)
class Accepted(Screened):
    """A request that is ready to submit, with what it takes to prepare it again if the weights are swapped first."""

    request: Request
    uploads: Uploads


class Made(NamedTuple):
    result: Result
    origin: Origin


class Encoding(NamedTuple):
    """The kind of file that a request's pictures become."""

    kind: ImageFormat = "png"
    quality: int = 100
    flatten: bool = False


@dataclass(frozen=True)
class Service:
    """What a route works with: one model's engine, and the server's own state and options."""

    engine: Engine
    admission: AdmissionControl
    names: list[str]  # of the model; the first is the one that answers carry
    allowed_hosts: frozenset[str]  # that input pictures may be fetched from
    jobs: VideoJobs | None  # for a model that makes video
    options: HttpOptions = field(default_factory=HttpOptions)
    publisher: Publisher = field(default_factory=Publisher)
    delivery: Delivery = field(default_factory=Delivery)
    deployment: Deployment | None = None  # with customers or several models, the queue in front of the engine

    def answers_to(self, name: object) -> bool:
        return name in self.names or is_any_model(name)

    def check_name(self, name: object) -> None:
        if name is not None and not self.answers_to(name):
            raise RequestError(
                f"the model {name!r:.80} is not served here; this server has {self.names[0]!r}", param="model"
            )

    def status(self) -> Status:
        return (self.deployment or self.engine).status()

    def breakdown(self) -> str | None:
        """Why only a restart would help, if that is so."""
        if not self.engine.alive:
            return self.engine.trouble() or "the engine has stopped"
        return self.jobs.trouble() if self.jobs and self.jobs.breakdown else None

    def check_steady(self) -> None:
        """Raises unless the operator may put the model to sleep, resize it or profile it now."""
        self.admission.check_open()
        if self.deployment:
            self.deployment.check_steady()

    def video_jobs(self) -> VideoJobs:
        self.check_kind(video=True)
        assert self.jobs is not None
        return self.jobs

    def check_kind(self, video: bool) -> None:
        """Refuses a video route for a model that makes pictures, and the reverse."""
        if video and not self.engine.makes_video:
            raise RequestError(f"{self.names[0]!r} makes pictures; use /v1/images/generations")
        if not video and self.engine.makes_video:
            raise RequestError(f"{self.names[0]!r} makes video; use /v1/videos")

    async def take_uploads(self, fields: dict[str, Any]) -> Uploads:
        most = self.options.max_input_images
        folder = self.options.allowed_local_media_path
        kind = self.engine.model.family.settings
        most_videos = max(1, *kind.video_counts)
        if kind.task_of_references and any(map(fields.get, REFERENCE_FIELDS)):
            fields.setdefault("task", kind.task_of_references)
        return await take_uploads(
            fields, self.allowed_hosts, most, self.admission.reserve, folder, most_videos, kind.places_keyframes()
        )

    def set_aside_or_raise(self, request: SentRequest, name: str, value: Any, refusal: RequestError) -> SentRequest:
        """For a route's own field that cannot apply: the request with it among the settings, which set it aside."""
        if not self.engine.config.sets_aside:
            raise refusal
        return replace(request, settings=request.settings | {name: value})

    async def prepare(
        self, request: Request, uploads: Uploads, http: HttpRequest, kind: ImageFormat = "png"
    ) -> Accepted:
        """The request, screened, resolved and ready to submit. `kind` is the format of its pictures.

        The limits are checked as given, and again as resolved: `sigmas` sets the steps, and `seconds` the frames.
        No file is decoded before that, nor before its memory is counted.
        """
        if self.deployment:
            self.deployment.admit(customer_of(http.scope), http.state.reservation.task)
        screening = self.screening(http)
        try:
            check_limits(request.settings | {"prompt": request.prompt, "n": request.count}, self.options)
            if uploads == Uploads() and not screening.may_block:
                screened = screening.prepare(self.engine, request)
                self._check(screened.prepared, kind)
            else:
                expected = await forecast(self.engine, self.admission, request, uploads)
                self._check(expected.outlined, kind)
                self.admission.workspace.budget.check(expected.working_bytes, "decoding the inputs")
                self.admission.reserve(input_bytes(expected.outlined.jobs, self.engine.config))
                screened = await decode(self.engine, self.admission, request, uploads, expected, screening)
        except RequestError as error:
            if error.param:
                error.param = clients_name(error.param, request, uploads)
            raise
        http.state.warnings = screened.prepared.jobs[0].warnings
        http.state.set_aside = screened.prepared.jobs[0].set_aside
        return Accepted(screened.prepared, screened.origin, request, uploads)

    def screening(self, http: HttpRequest) -> Screening:
        return Screening(self.delivery, Context(self.names[0], customer_of(http.scope).name))

    def submit(self, accepted: Accepted, http: HttpRequest, **callbacks: Any) -> asyncio.Future[Made]:
        """Queues the request. If the client goes away, the route's task is cancelled, and with it the work."""
        reservation = http.state.reservation
        if self.deployment:
            made = asyncio.ensure_future(self._run_in_turn(self.deployment, accepted, http, callbacks))
        else:
            reservation.output = self.admission.outputs.take(output_bytes(accepted.prepared.jobs))
            ticket = self.engine.submit(accepted.prepared, **callbacks)
            _hand_over(reservation, ticket, accepted.prepared)
            made = asyncio.ensure_future(self._outcome(ticket, accepted.origin, reservation))
        reservation.task.add_done_callback(lambda _: made.cancel())
        return made

    async def encode_stills(
        self, outputs: list[Output], origin: Origin, encoding: Encoding, http: HttpRequest, is_preview: bool = False
    ) -> list[bytes]:
        """The file of each picture or layer. They are made one by one, so a large request holds nobody up for long."""
        files = []
        for output in outputs:
            for pixels in output.stills:
                needed = image_encoding_bytes(pixels.shape[0] * pixels.shape[1], encoding.kind)
                encode = partial(self.delivery.still, pixels, origin, output.seed, *encoding, is_preview)
                files.append(await self.admission.compute(needed, encode, http.state.reservation))
        return files

    def _check(self, prepared: Prepared, kind: ImageFormat) -> None:
        """Raises if its settings are over a limit, or its outputs could never fit."""
        settings = prepared.jobs[0].settings
        check_limits(dict(settings), self.options)
        check_limits({"num_inference_steps": settings.expected_steps}, self.options)  # over all its phases
        self.admission.outputs.check(output_bytes(prepared.jobs), "the outputs")
        self.admission.workspace.budget.check(encoding_bytes(settings, kind), "encoding an output")

    async def _run_in_turn(
        self, deployment: Deployment, accepted: Accepted, http: HttpRequest, callbacks: dict[str, Any]
    ) -> Made:
        reservation = http.state.reservation
        seconds = self.engine.config.request_timeout
        if trace := current_trace():
            trace.begin("queue")
        turn_of_its_own = deployment.turn(customer_of(http.scope).name, accepted.prepared.jobs[0].priority)
        try:
            async with asyncio.timeout(seconds), turn_of_its_own as turn:
                screened = await self._prepared_for(turn.engine, accepted, http)
                reservation.output = await self.admission.outputs.wait_for(output_bytes(screened.prepared.jobs))
                ticket = deployment.submit(turn, screened.prepared, **callbacks)
                _hand_over(reservation, ticket, screened.prepared)
                await asyncio.wrap_future(ticket)
        except TimeoutError:
            raise RequestTimeoutError(f"not finished within {seconds:g} s (request_timeout)") from None
        return await self._outcome(ticket, screened.origin, reservation)

    async def _prepared_for(self, engine: Engine, accepted: Accepted, http: HttpRequest) -> Screened:
        """The request for the engine of its turn. New weights may bring other defaults."""
        if engine is self.engine:
            return accepted
        expected = await forecast(engine, self.admission, accepted.request, accepted.uploads, accepted.prepared.id)
        return await decode(engine, self.admission, accepted.request, accepted.uploads, expected, self.screening(http))

    async def _outcome(self, ticket: Ticket, origin: Origin, reservation: Reservation) -> Made:
        """The ticket's result, with any prompt that the model wrote as the filters leave it."""
        result = await asyncio.wrap_future(ticket)
        if self.delivery.has_filters and any(output.revised_prompt for output in result.outputs):
            result = await self.admission.compute(0, partial(self._with_screened_prompts, result, origin), reservation)
        return Made(result, origin)

    def _with_screened_prompts(self, result: Result, origin: Origin) -> Result:
        screen = self.delivery.revised_prompt
        return replace(result, outputs=[replace(each, revised_prompt=screen(each, origin)) for each in result.outputs])


def _hand_over(reservation: Reservation, ticket: Ticket, prepared: Prepared) -> None:
    """Notes that the engine counts a request now, and ties its work to its task."""
    reservation.submitted = True
    if prepared.jobs[0].settings.inputs != Inputs():  # the engine counts them now; their copies stay here
        reservation.size = max(0, reservation.size - held_bytes(prepared.jobs))
    reservation.task.add_done_callback(lambda _: ticket.cancel())


def metrics(result: Result) -> dict[str, Any]:
    return {"stage_durations": result.stage_durations, "peak_memory_mb": result.peak_memory_mb}
