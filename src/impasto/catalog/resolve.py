"""Resolves a request, once, into the frozen settings that its jobs carry, and refuses by name what cannot be done."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from impasto.catalog.canvas import (
    accepted_pictures,
    check_steps,
    check_video,
    check_video_mask,
    with_canvas,
    with_scaled_canvas,
)
from impasto.catalog.control import check_control, with_control
from impasto.catalog.inputs import Given, Inputs
from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import Model
from impasto.catalog.pipeline_calls import check_call
from impasto.catalog.samplers import first_rise
from impasto.catalog.settings import SIDES, Settings, check_aspect_ratio
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.engine import EngineConfig
from impasto.errors import RequestError, describe_invalid
from impasto.request import Request

# A request that gives one of these sets aside the defaults for the others, which would beat it or contradict it.
SPELLED_OUT = {
    "num_inference_steps": ("sigmas", "timesteps"),
    "sigmas": ("num_inference_steps", "timesteps"),
    "timesteps": ("num_inference_steps", "sigmas", "flow_shift"),
    "seconds": ("num_frames",),
    "fps": ("model_fps",),
}

Kind = TypeVar("Kind", bound=BaseModel)


def resolve_settings(
    model: Model,
    defaults: Settings,
    request: Request,
    library: LoraLibrary | None = None,
    max_pixels: int | None = None,
) -> Settings:
    """The request's settings, with its inputs, its LoRA and its warnings. Slow for large pictures, which it scales."""
    asked = present(request.settings)
    adapter = asked.pop("lora", None)
    given = replace(
        given_with(model, asked),
        pictures=request.pictures,
        mask=request.mask,
        voices=request.voices,
        control=request.control,
        video=request.video,
        mask_video=request.mask_video,
        max_pixels=max_pixels,
    )
    given = _with_reference_videos(model.family.settings, given, request)
    _check_inputs(model.family.settings, given)
    check_control(model.family.settings, given)
    if model.family.settings.needs_mask and given.mask is None:
        raise RequestError("this model needs a mask", param="mask")
    check_call(given)

    merged = _merged(model, defaults.model_dump(exclude_unset=True), asked | {"prompt": request.prompt})
    merged, given = with_canvas(merged, given)
    settings = _fitted(merged, given)
    check_steps(settings)
    loras = () if adapter is None else (library or LoraLibrary(model, EngineConfig())).requested(adapter)
    if max_pixels is not None:
        settings.check_pixels(max_pixels)  # before any picture is enlarged
    settings = settings.derive(_inputs=_scaled_inputs(settings, given), _loras=loras)
    settings = settings.derive(_inputs=with_control(settings.inputs, settings, given))
    return _with_warnings(settings, asked, given)


def resolve_defaults(model: Model, operator: Mapping[str, Any]) -> Settings:
    """The settings of a request that gives none: the operator's, over the model card's, over the pipeline's."""
    asked = present(operator)
    given = given_with(model, asked)
    settings = _fitted(_merged(model, model.card, asked | {"prompt": ""}), given)
    return _with_warnings(settings, asked, given)


def validated(model: Model, kind: type[Kind], values: dict[str, Any]) -> Kind:
    """The values as a pydantic model. A refusal names the family."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = describe_invalid(error.errors(), _setting_names(model, kind))
        raise RequestError(f"{model.family.name}: {problem}", param=_blamed_field(error, kind, values)) from None


def _setting_names(model: Model, kind: type[BaseModel]) -> list[str]:
    """What a refusal lists. A model's settings stand beside those that every request may have."""
    names = [name for name in kind.model_fields if name != "prompt"]
    if kind is not model.family.settings:
        return names
    return [*names, "lora", "seed", "generator_device", "num_outputs_per_prompt", "priority", "slo_ms"]


def _blamed_field(error: ValidationError, kind: type[BaseModel], values: dict[str, Any]) -> str | None:
    """The field of the first problem, under the name that it was given by."""
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")  # a rule over several fields has no place, and may name one itself
    field = str(problem["loc"][0]) if problem["loc"] else getattr(cause, "param", None)
    aliases = getattr(kind, "aliases", {})
    if "fps" in values:
        aliases = aliases | {"frame_rate": "model_fps"}
    return next((name for name in values if aliases.get(name) == field), field) if field else None


def present(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values less those that are None, which means omitted."""
    return {name: value for name, value in values.items() if value is not None}


def given_with(model: Model, asked: Mapping[str, Any]) -> Given:
    """What the hooks see of a request that has these settings, and no inputs."""
    names = frozenset(model.family.settings.aliases.get(name, name) for name in asked)
    return Given(model.checkpoint, model.token_side, names)


def _with_reference_videos(kind: type[Settings], given: Given, request: Request) -> Given:
    """For a model that reads videos as references, none is started from."""
    videos = [video for video in (request.video, *request.later_videos) if video is not None]
    if max(kind.video_counts) > 0:
        _check_count("reference video", "video", len(videos), kind.video_counts)
        return replace(given, video=None, videos=videos)
    if len(videos) > 1:
        raise RequestError(f"a request may have one video (got {len(videos)})", param="video")
    return given


def _check_inputs(kind: type[Settings], given: Given) -> None:
    check_video(kind, given)
    _check_count("input image", "image", len(given.pictures), accepted_pictures(kind, given.checkpoint))
    _check_count("audio reference", "audio", len(given.voices), kind.voice_counts)
    for picture in given.pictures:
        check_aspect_ratio(picture.size, kind.max_aspect_ratio, "an input image", "image")
    check_video_mask(kind, given)
    if given.mask is None or kind.video_is_control:
        return
    if not kind.takes_mask:
        raise RequestError("this model cannot use a mask", param="mask")
    if not given.pictures:
        raise RequestError("a mask needs an input image", param="mask")
    if (mask := given.mask.size) != (size := given.pictures[0].size):
        raise RequestError(f"the mask is {mask[0]}x{mask[1]}, but the first image is {size[0]}x{size[1]}", param="mask")


def _check_count(what: str, param: str, count: int, allowed: range) -> None:
    if count in allowed:
        return
    least = allowed[0]
    most = allowed[-1]
    if most == 0:
        number = "no"
    elif least == most:
        number = str(most)
    else:
        number = f"{least} to {most}"
    plural = "s" if most > 1 else ""
    raise RequestError(f"this model takes {number} {what}{plural} (got {count})", param=param)


def _merged(model: Model, defaults: dict[str, Any], asked: dict[str, Any]) -> Settings:
    """What is asked for, over the defaults."""
    kind = model.family.settings
    # Alone first: a default must not make a setting that the model lacks look deliberate.
    own = validated(model, kind, asked).model_dump(exclude_unset=True)
    set_aside = {other for name in own for other in SPELLED_OUT.get(name, ())}
    kept = {name: value for name, value in present(defaults).items() if name not in set_aside}
    return validated(model, kind, kept | own)


def _fitted(settings: Settings, given: Given) -> Settings:
    """The settings after the family's rules, which may depend on the checkpoint and on the pictures."""
    settings.check_sampling(given)
    settings = settings.derive(**settings.implied_values())
    if given.pictures and (size := settings.size_from_pictures(given)):
        chosen = settings.chosen_sides(given)
        sides = zip(SIDES, size, strict=True)
        settings = settings.derive(**{name: length for name, length in sides if name not in chosen})
    settings = _with_fitted_size(settings, given)
    settings.check(given)
    return settings.adapt(given)


def _with_fitted_size(settings: Settings, given: Given) -> Settings:
    """The settings with a size that the model can make, and a warning if that changes a side that was asked for."""
    fitted = settings.fit_size(given)
    if all(getattr(fitted, side) == getattr(settings, side) for side in SIDES if side in given.names):
        return fitted
    warning = f"this model makes {fitted.width}x{fitted.height} in place of {settings.width}x{settings.height}"
    return fitted.derive(_warnings=(*fitted.warnings, warning))


def _scaled_inputs(settings: Settings, given: Given) -> Inputs:
    inputs = settings.scale_inputs(given) if given.pictures or given.voices or given.videos else Inputs()
    return with_scaled_canvas(inputs, settings, given)


def _with_warnings(settings: Settings, asked: dict[str, Any], given: Given) -> Settings:
    warnings = (*settings.warnings, *_unused_guidance_name(settings, asked), *settings.find_warnings(given))
    if isinstance(settings, ClipSettings) and "num_frames" in given.names and _misses_its_seconds(settings):
        warnings += (f"seconds has no effect beside num_frames: the clip has {settings.frames_made} frames",)
        settings = settings.derive(seconds=None)
    if rise := first_rise(settings.sigmas or ()):
        warnings += (f"sigmas usually descend, but {rise}, so that step adds noise",)
    return settings.derive(_warnings=warnings)


def _misses_its_seconds(settings: ClipSettings) -> bool:
    """Whether the clip is further from `seconds` than the rounding of its frames explains."""
    return settings.seconds is not None and abs(settings.seconds - settings.frames_made / settings.fps) >= 1


def _unused_guidance_name(settings: Settings, asked: dict[str, Any]) -> Iterator[str]:
    """A warning for the scale that the model lacks, where it stands beside the model's own and asks for another."""
    if (names := settings.guidance_names()) is None:
        return
    own, other = names
    spellings = {str(asked.get(other)), f"{asked.get(other)}.0"}  # a form or a flag gives text
    harmless = (None, 0.0, 1.0, getattr(settings, own))
    if spellings.isdisjoint(map(str, harmless)):
        yield f"{other} has no effect: this model's guidance is set with {own}"
