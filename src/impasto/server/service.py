"""What the routes have in common: the settings that they take, and the wait for the engine."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from impasto.engine.engine import Engine
from impasto.errors import RequestError, describe_invalid
from impasto.request import Request, Result, merge_settings, parse_size
from impasto.server.lobby import Lobby
from impasto.server.uploads import Uploads
from impasto.server.video_jobs import VideoJobs

Guidance = Annotated[float, Field(ge=0, le=20)]


class Sampling(BaseModel):
    """The fields that every route takes. Any other goes to the model, which applies it or refuses it by name."""

    model_config = ConfigDict(extra="allow")

    size: str | None = None
    negative_prompt: str | None = None
    num_inference_steps: Annotated[int, Field(ge=1, le=200)] | None = None
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    generator_device: str | None = None
    n: Annotated[int, Field(ge=1, le=10)] | None = None


# Other names of settings, and objects that hold more of them.
_ALIASES = {"cfg_scale": "true_cfg_scale", "num_outputs_per_prompt": "n"}
_CONTAINERS = ("extra_params", "extra_args")
# OpenAI's and vLLM-Omni's fields that have no meaning here.
_ACCEPTED = {
    *("user", "quality", "safety_identifier", "input_fidelity"),
    *("return_stage_metrics", "vae_use_slicing", "vae_use_tiling"),
}


def build_request(prompt: str, fields: dict[str, Any]) -> Request:
    """The limits hold for a setting wherever in the body it was put."""
    sources = [fields, *(fields.pop(name, None) or {} for name in _CONTAINERS)]
    if not all(isinstance(source, dict) for source in sources):
        raise RequestError(f"{' and '.join(_CONTAINERS)} must be JSON objects")
    merged = merge_settings(
        *({_ALIASES.get(name, name): value} for source in sources for name, value in source.items())
    )
    try:
        settings = Sampling.model_validate(merged).model_dump(exclude_none=True, exclude=_ACCEPTED)
    except ValidationError as error:
        raise RequestError(describe_invalid(error.errors())) from None
    count, seed, device = (settings.pop(name, None) for name in ("n", "seed", "generator_device"))
    size = parse_size(settings.pop("size", None))
    if not {"height", "width"} <= settings.keys():  # as in vLLM-Omni, the two together beat `size`
        settings = merge_settings(settings, size)
    return Request(prompt, settings, count, seed, device)


@dataclass(frozen=True)
class Service:
    engine: Engine
    lobby: Lobby
    names: list[str]  # of the model; the first is the one that answers carry
    allowed_hosts: frozenset[str]  # that input pictures may be fetched from
    jobs: VideoJobs | None  # for a model that makes video

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            raise RequestError(f"the model {name!r:.80} is not served here; this server has {self.names[0]!r}")

    def video_jobs(self) -> VideoJobs:
        self.check_kind(video=True)
        assert self.jobs is not None
        return self.jobs

    def check_kind(self, video: bool) -> None:
        if video != self.engine.makes_video:
            made, route = ("pictures", "/v1/images/generations") if video else ("video", "/v1/videos")
            raise RequestError(f"{self.names[0]!r} makes {made}; use {route}")

    async def run(self, request: Request, uploads: Uploads, http: HttpRequest) -> tuple[str, Result]:
        """The request's id and result. If the client goes away, the gate cancels this, and the work stops."""
        if uploads == Uploads():
            ticket = self.engine.submit(request)
        else:
            ticket = self.engine.submit(await asyncio.to_thread(lambda: self.engine.prepare(uploads.added_to(request))))
        http.state.place.submitted, http.state.request_id = True, ticket.id
        return ticket.id, await asyncio.wrap_future(ticket)


async def _service(http: HttpRequest) -> Service:
    return http.app.state.service


Served = Annotated[Service, Depends(_service)]


def metrics(result: Result) -> dict[str, Any]:
    return {"stage_durations": result.stage_durations, "peak_memory_mb": result.peak_memory_mb}
