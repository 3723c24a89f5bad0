"""What the routes have in common: the settings that they take, and the wait for the engine."""

import asyncio
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import Ticket
from impasto.errors import RequestError
from impasto.request import Request, Result, merge_settings, parse_size
from impasto.server.bodies.forms import validated
from impasto.server.bodies.uploads import Uploads, take_uploads
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.limits import check_limits
from impasto.server.options import HttpOptions
from impasto.server.picture_urls import PictureUrls
from impasto.server.video_jobs import VideoJobs

Guidance = Annotated[float, Field(ge=0, le=20)]


class Sampling(BaseModel):
    """The fields that every route takes. Any other goes to the model, which applies it or refuses it by name."""

    model_config = ConfigDict(extra="allow")

    size: str | None = None
    negative_prompt: str | None = None
    num_inference_steps: Annotated[int, Field(ge=1)] | None = None
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = None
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


def build_request(prompt: str, fields: dict[str, Any]) -> Request:
    """A request from a body's fields. The limits hold for a setting wherever in the body it was put."""
    sources = [fields, *(fields.pop(name, None) or {} for name in _CONTAINERS)]
    if not all(isinstance(source, dict) for source in sources):
        raise RequestError(f"{', '.join(_CONTAINERS)} must be JSON objects")
    merged = merge_settings(
        *({_ALIASES.get(name, name): value} for source in sources for name, value in source.items())
    )
    merged = {name: value for name, value in merged.items() if value not in _STILL.get(name, ())}
    settings = validated(Sampling, merged).model_dump(exclude_none=True, exclude=_IGNORED)
    count = settings.pop("n", None)
    seed = settings.pop("seed", None)
    device = settings.pop("generator_device", None)
    size = parse_size(settings.pop("size", None))
    if not {"height", "width"} <= settings.keys():  # as in vLLM-Omni, the two together beat `size`
        settings = merge_settings(settings, size)
    return Request(prompt, settings, count, seed, device)


@dataclass(frozen=True)
class Service:
    """What a route works with: the engine, and the server's own state and options."""

    engine: Engine
    admission: AdmissionControl
    names: list[str]  # of the model; the first is the one that answers carry
    allowed_hosts: frozenset[str]  # that input pictures may be fetched from
    jobs: VideoJobs | None  # for a model that makes video
    options: HttpOptions = field(default_factory=HttpOptions)

    @cached_property
    def picture_urls(self) -> PictureUrls:
        return PictureUrls(self.options.image_url_ttl, self.options.image_url_memory)

    def publish(self, files: list[bytes], suffix: str, http: HttpRequest) -> list[str]:
        """Stores the pictures, and returns their URLs."""
        base = (self.options.public_url or str(http.base_url)).rstrip("/")
        return [base + path for path in self.picture_urls.keep(files, suffix)]

    def answers_to(self, name: object) -> bool:
        return name in self.names or (isinstance(name, str) and bool(_ANY_MODEL.fullmatch(name)))

    def check_name(self, name: object) -> None:
        if name is not None and not self.answers_to(name):
            raise RequestError(f"the model {name!r:.80} is not served here; this server has {self.names[0]!r}")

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
        return await take_uploads(fields, self.allowed_hosts, self.options.max_input_images)

    async def prepare(self, request: Request, uploads: Uploads) -> Prepared:
        """The request, resolved and ready to submit.

        The limits are checked as given, and again as resolved: `sigmas` sets the steps, and `seconds` the frames.
        """
        check_limits(request.settings | {"prompt": request.prompt, "n": request.count}, self.options)
        if uploads == Uploads():
            prepared = self.engine.prepare(request)
        else:
            prepared = await asyncio.to_thread(lambda: self.engine.prepare(uploads.added_to(request)))
        check_limits(dict(prepared.jobs[0].settings), self.options)
        return prepared

    def submit(self, prepared: Prepared, http: HttpRequest, **callbacks: Any) -> Ticket:
        """Queues the request. If the client goes away, the route's task is cancelled, and with it the work."""
        ticket = self.engine.submit(prepared, **callbacks)
        http.state.reservation.submitted = True
        http.state.request_id = ticket.id
        http.state.warnings = prepared.jobs[0].warnings
        http.state.reservation.task.add_done_callback(lambda _: ticket.cancel())
        return ticket

    async def run(self, request: Request, uploads: Uploads, http: HttpRequest) -> tuple[str, Result]:
        """The request's id and result."""
        ticket = self.submit(await self.prepare(request, uploads), http)
        return ticket.id, await asyncio.wrap_future(ticket)


async def _service(http: HttpRequest) -> Service:
    return http.app.state.service


Served = Annotated[Service, Depends(_service)]


def metrics(result: Result) -> dict[str, Any]:
    return {"stage_durations": result.stage_durations, "peak_memory_mb": result.peak_memory_mb}
