"""Takes the first steps of a stock pipeline before any request does: to compile it, and to try the flags on it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from impasto.catalog.model import Model
from impasto.catalog.pipeline_arguments import name_in
from impasto.catalog.resolve import resolve_defaults, resolve_settings
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.errors import ConfigError, GenerationError, ImpastoError, RequestError
from impasto.messages import Command, Done, Drop, Encode, Job, Step
from impasto.request import Noise, Request

logger = logging.getLogger(__name__)

_SMALL = dict(width=320, height=192, num_frames=17)  # on every usual grid
_STEPS = 2  # since the first may fill a cache that the second reads
_TRIED_FLAGS = ("quantization", "enable_cpu_offload", "enable_layerwise_offload")


def needs_trial(config: EngineConfig) -> bool:
    """Whether a flag changes the models in a way that not every pipeline bears."""
    return any(getattr(config, flag) for flag in _TRIED_FLAGS)


def warm_up(
    execute: Callable[[Command], Done], model: Model, config: EngineConfig, device: torch.device, compiles: bool
) -> None:
    """Runs a request of the default size and, failing that, a small one. A CPU begins with the small one."""
    call = model.checkpoint.calls[model.checkpoint.pipeline]
    usual = {name: value for name, value in config.default_sampling_params.items() if name_in(call, name) in call}
    small = usual | {name: value for name, value in _SMALL.items() if name_in(call, name) in call}
    errors = []
    for asked in (small, usual) if device.type == "cpu" else (usual, small):
        if error := _take_steps(execute, model, asked):
            errors.append(error)
            continue
        scale = asked.get("guidance_scale", call.get("guidance_scale", {}).get("default"))
        if compiles and isinstance(scale, int | float):  # a batch of one takes other graphs than a batch of two
            _take_steps(execute, model, asked | {"guidance_scale": 1.0 if scale > 1 else 4.0})
        return
    if needs_trial(config) and all(isinstance(error, GenerationError) for error in errors):
        flags = " and ".join(flag for flag in _TRIED_FLAGS if getattr(config, flag))
        raise ConfigError(f"{model.family.pipeline} cannot take a step with {flags}: {errors[0]}")
    logger.warning("%s took no warm-up request, so it runs eagerly: %s", model.family.pipeline, errors[0])


def _take_steps(execute: Callable[[Command], Done], model: Model, asked: dict[str, Any]) -> ImpastoError | None:
    """Gives what went wrong, if anything."""
    try:
        job = _job(model, asked)
    except RequestError as error:
        return error
    done = execute(Encode([job]))
    for _ in range(_STEPS):
        if done.failures or (job.id in done.courses and done.courses[job.id].stage is Stage.DECODE):
            break
        done = execute(Step([job.id]))
    execute(Drop([job.id]))
    return done.failures.get(job.id)


def _job(model: Model, asked: dict[str, Any]) -> Job:
    call = model.checkpoint.calls[model.checkpoint.pipeline]
    size = _SMALL["width"], _SMALL["height"]
    picture = Image.new("RGB", size, "grey")
    needs_control = "control_image" in call and not model.checkpoint.is_modular
    needs_picture = call.get("image", {}).get("required") or (
        "ControlNet" in model.family.pipeline and not needs_control
    )
    request = Request(
        "a warm-up, with a prompt of a usual length" if "prompt" in call else "",
        asked,
        pictures=[picture] if needs_picture else [],
        mask=Image.new("L", size, "white") if call.get("mask_image", {}).get("required") else None,
        control=picture if needs_control else None,
    )
    settings = resolve_settings(model, resolve_defaults(model, {}), request)
    return Job("warm-up", settings, Noise(seed=0), tokens=0)
