"""What the routes have in common: the settings that they take, and the wait for the engine."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
from fastapi import Depends
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from impasto.catalog.inputs import Inputs
from impasto.catalog.settings import Scale
from impasto.engine.admission import held_bytes
from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import Ticket
from impasto.errors import RequestError
from impasto.media.images import ImageFormat, image_encoding_bytes
from impasto.request import Output, Request, Result, merge_settings, parse_size
from impasto.server.bodies.forms import validated
from impasto.server.bodies.uploads import REFERENCE_FIELDS, Uploads, take_uploads
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.footprint import encoding_bytes, input_bytes, output_bytes
from impasto.server.guards.limits import check_limits
from impasto.server.options import HttpOptions
from impasto.server.outbound.destinations import Destinations
from impasto.server.picture_urls import PictureUrls
from impasto.server.preparation import decode, forecast
from impasto.server.video_jobs import VideoJobs


class Sampling(BaseModel):
    """The fields that every route takes. Any other goes to the model, which applies it or refuses it by name."""

    model_config = ConfigDict(extra="allow")

    size: str | None = None
    negative_prompt: str | None = None
    num_inference_steps: Annotated[int, Field(ge=1)] | None = None
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    generator_device: str | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    priority: Annotated[int, Field(ge=-1000, le=1000, description="lower goes first")] | None = None
    slo_ms: Annotated[float, Field(gt=0, description="the time within which the answer is wanted")] | None = None


# Other names of settings, and objects that hold more of them.
_ALIASES = {"cfg_scale": "true_cfg_scale", "num_outputs_per_prompt": "n"}
_CONTAINERS = ("extra_body", "extra_params", "extra_args")
# OpenAI's and vLLM-Omni's fields that have no meaning here.
_IGNORED = {
    *("user", "quality", "style", "moderation", "complexity", "safety_identifier", "input_fidelity"),
    *("return_stage_metrics", "vae_use_slicing", "vae_use_tiling"),
}
# OpenAI's fields for GIF and SVG, at the values that ask for neither. A form has them as text.
_STILL: dict[str, tuple[Any, ...]] = {"svg": (False, "false", "False", {}), "frame_count": (1, "1")}
# Some clients cannot name any other model than OpenAI's, and vLLM-Omni's benchmark says "default".
_ANY_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e|sora)-[\w.-]+|default|")
# Where the client gave the first, it is to blame for a fault in the second.
_DERIVED = {"sigmas": "num_inference_steps", "timesteps": "num_inference_steps", "seconds": "num_frames"}
_MAX_SETTINGS = 2**13  # with the items of their lists; validation makes an error of a kilobyte for each that is wrong


@dataclass(frozen=True)
class SentRequest(Request):
    """A request from a body, which remembers the client's names for the settings that have others here."""

    sent_as: Mapping[str, str] = field(default_factory=dict)


def build_request(prompt: str, fields: dict[str, Any]) -> SentRequest:
    """A request from a body's fields. The limits hold for a setting wherever in the body it was put."""
    containers = {name: fields.pop(name, None) or {} for name in _CONTAINERS}
    for name, container in containers.items():
        if not isinstance(container, dict):
            raise RequestError(f"{', '.join(_CONTAINERS)} must be JSON objects", param=name)
    given = [item for source in (fields, *containers.values()) for item in source.items() if item[0] != "user"]
    if sum(_item_count(value) for _, value in given) > _MAX_SETTINGS:
        largest, _ = max(given, key=lambda item: _item_count(item[1]))
        raise RequestError(f"the settings may hold at most {_MAX_SETTINGS} values, as in {largest:.80}", param=largest)
    merged = merge_settings(*({_ALIASES.get(name, name): value} for name, value in given))
    merged = {name: value for name, value in merged.items() if value not in _STILL.get(name, ())}
    sent_as = _sent_as({name for name, value in given if value is not None})
    settings = validated(Sampling, merged, sent_as).model_dump(exclude_none=True, exclude=_IGNORED)
    count = settings.pop("n", None)
    seed = settings.pop("seed", None)
    device = settings.pop("generator_device", None)
    with blaming("size"):
        size = parse_size(settings.pop("size", None))
        if not {"height", "width"} <= settings.keys():  # as in vLLM-Omni, the two together beat `size`
            settings = merge_settings(settings, size)
    return SentRequest(prompt, settings, count, seed, device, sent_as=sent_as)


def _item_count(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_item_count, value)) if isinstance(value, list) else 1


def _sent_as(names: set[str]) -> dict[str, str]:
    """For each setting that the client gave by another name, that name."""
    others = [*_ALIASES.items(), *_DERIVED.items(), ("size", "width"), ("size", "height")]
    others.append(("n", "num_outputs_per_prompt"))  # which is the engine's name
    return {setting: name for name, setting in others if name in names and setting not in names}


def _clients_name(param: str, request: Request, uploads: Uploads) -> str:
    """The field in which the client sent a setting, or its inputs of one kind."""
    fields = {name for (kind, _), name in uploads.params.items() if kind == param}
    if len(fields) == 1:
        return fields.pop()
    return request.sent_as.get(param, param) if isinstance(request, SentRequest) else param


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Names this field in any refusal."""
    try:
        yield
    except RequestError as error:
        error.param = param
        raise


@dataclass(frozen=True)
class Service:
    """What a route works with: the engine, and the server's own state and options."""

    engine: Engine
    admission: AdmissionControl
    names: list[str]  # of the model; the first is the one that answers carry
    allowed_hosts: frozenset[str]  # that input pictures may be fetched from
    jobs: VideoJobs | None  # for a model that makes video
    options: HttpOptions = field(default_factory=HttpOptions)
    destinations: Destinations = field(default_factory=Destinations)

    @cached_property
    def picture_urls(self) -> PictureUrls:
        return PictureUrls(self.options.image_url_ttl, self.options.image_url_memory)

    def publish(self, files: list[bytes], suffix: str, http: HttpRequest) -> list[str]:
        """Keeps the pictures in memory, and returns their URLs."""
        return self._urls(self.picture_urls.keep(files, suffix), http)

    async def publish_and_store(self, files: list[bytes], suffix: str, http: HttpRequest) -> list[str]:
        """As `publish`, and the output store gets the pictures too, if there is one."""
        if self.destinations.pictures is None:
            return self.publish(files, suffix, http)
        names = await self.destinations.pictures.keep(files, suffix, self.options.image_url_ttl)
        return self._urls(self.picture_urls.keep_as(names, files), http)

    def _urls(self, paths: list[str], http: HttpRequest) -> list[str]:
        base = (self.options.public_url or str(http.base_url)).rstrip("/")
        return [base + path for path in paths]

    def answers_to(self, name: object) -> bool:
        return name in self.names or (isinstance(name, str) and bool(_ANY_MODEL.fullmatch(name)))

    def check_name(self, name: object) -> None:
        if name is not None and not self.answers_to(name):
            raise RequestError(
                f"the model {name!r:.80} is not served here; this server has {self.names[0]!r}", param="model"
            )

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

    async def prepare(self, request: Request, uploads: Uploads, kind: ImageFormat = "png") -> Prepared:
        """The request, resolved and ready to submit. `kind` is the format of its pictures.

        The limits are checked as given, and again as resolved: `sigmas` sets the steps, and `seconds` the frames.
        No file is decoded before that, nor before its memory is counted.
        """
        try:
            check_limits(request.settings | {"prompt": request.prompt, "n": request.count}, self.options)
            if uploads == Uploads():
                return self._checked(self.engine.prepare(request), kind)
            expected = await forecast(self.engine, self.admission, request, uploads)
            jobs = self._checked(expected.outlined, kind).jobs
            self.admission.workspace.budget.check(expected.working_bytes, "decoding the inputs")
            self.admission.reserve(input_bytes(jobs, self.engine.config))
            return await decode(self.engine, self.admission, request, uploads, expected)
        except RequestError as error:
            if error.param:
                error.param = _clients_name(error.param, request, uploads)
            raise

    def _checked(self, prepared: Prepared, kind: ImageFormat) -> Prepared:
        """The same, unless its settings are over a limit or its outputs could never fit."""
        settings = prepared.jobs[0].settings
        check_limits(dict(settings), self.options)
        check_limits({"num_inference_steps": settings.expected_steps}, self.options)  # over all its phases
        self.admission.outputs.check(output_bytes(prepared.jobs), "the outputs")
        self.admission.workspace.budget.check(encoding_bytes(settings, kind), "encoding an output")
        return prepared

    def submit(self, prepared: Prepared, http: HttpRequest, **callbacks: Any) -> Ticket:
        """Queues the request. If the client goes away, the route's task is cancelled, and with it the work."""
        reservation = http.state.reservation
        reservation.output = self.admission.outputs.take(output_bytes(prepared.jobs))
        ticket = self.engine.submit(prepared, **callbacks)
        reservation.submitted = True
        if prepared.jobs[0].settings.inputs != Inputs():  # the engine counts them now; their copies stay here
            reservation.size = max(0, reservation.size - held_bytes(prepared.jobs))
        http.state.request_id = ticket.id
        http.state.warnings = prepared.jobs[0].warnings
        http.state.set_aside = prepared.jobs[0].set_aside
        reservation.task.add_done_callback(lambda _: ticket.cancel())
        return ticket

    async def run(
        self, request: Request, uploads: Uploads, http: HttpRequest, kind: ImageFormat = "png"
    ) -> tuple[str, Result]:
        """The request's id and result."""
        ticket = self.submit(await self.prepare(request, uploads, kind), http)
        return ticket.id, await asyncio.wrap_future(ticket)

    async def encode_stills(
        self, outputs: list[Output], kind: ImageFormat, encode: Callable[[np.ndarray], bytes], http: HttpRequest
    ) -> list[bytes]:
        """The file of each picture or layer. They are made one by one, so a large request holds nobody up for long."""
        files = []
        for pixels in (each for output in outputs for each in output.stills):
            needed = image_encoding_bytes(pixels.shape[0] * pixels.shape[1], kind)
            files.append(await self.admission.compute(needed, partial(encode, pixels), http.state.reservation))
        return files


async def _service(http: HttpRequest) -> Service:
    return http.app.state.service


Served = Annotated[Service, Depends(_service)]


def metrics(result: Result) -> dict[str, Any]:
    return {"stage_durations": result.stage_durations, "peak_memory_mb": result.peak_memory_mb}
