"""The settings that every route takes, and the request that a body's fields make."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from impasto.catalog.settings import Scale
from impasto.errors import RequestError
from impasto.request import IGNORED_FIELDS, Request, merge_settings, parse_size
from impasto.server.bodies.forms import validated
from impasto.server.bodies.uploads import Uploads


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
# OpenAI's fields for GIF and SVG, at the values that ask for neither. A form has them as text.
_STILL: dict[str, tuple[Any, ...]] = {"svg": (False, "false", "False", {}), "frame_count": (1, "1")}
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
    settings = validated(Sampling, merged, sent_as).model_dump(exclude_none=True, exclude=IGNORED_FIELDS)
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


def clients_name(param: str, request: Request, uploads: Uploads) -> str:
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
