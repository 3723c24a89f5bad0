"""Turns a request into jobs: one for each output, with the resolved settings, its noise and its urgency."""

import logging
import random
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image
from pydantic import BaseModel, Field

from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import Model
from impasto.catalog.resolve import given_with, present, resolve_defaults, resolve_settings, validated
from impasto.catalog.set_aside import check_values, dropped_settings, lacks_its_input, vllm_omni_values
from impasto.config.ceilings import MAX_OUTPUTS
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError
from impasto.messages import Job
from impasto.request import Noise, Request
from impasto.tracing.tags import job_id

logger = logging.getLogger(__name__)


class _Draw(BaseModel):
    """How many outputs, and from which noise."""

    num_outputs_per_prompt: int = Field(default=1, ge=1, le=MAX_OUTPUTS)
    seed: int | None = Field(default=None, ge=-(2**63), le=2**64 - MAX_OUTPUTS)  # what a torch generator takes
    generator_device: str = Field(default="cpu", pattern=r"^(cpu|cuda|xpu|mps)(:\d+)?$")

    def noise(self, random_bits: Callable[[int], int]) -> list[Noise]:
        seed = random_bits(31) if self.seed is None else self.seed
        on_device = not self.generator_device.startswith("cpu")
        return [Noise(seed + index, on_device) for index in range(self.num_outputs_per_prompt)]


class _Urgency(BaseModel):
    """How soon the request is wanted."""

    priority: int = Field(default=0, ge=-1000, le=1000)
    slo_ms: float | None = Field(default=None, gt=0, allow_inf_nan=False)


def _without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _mask_at_the_pictures_size(request: Request) -> Image.Image | None:
    """The request's mask, scaled to its first picture as vLLM-Omni scales it."""
    if request.mask is None or request.video or not request.pictures or request.mask.size == request.pictures[0].size:
        return request.mask
    return request.mask.resize(request.pictures[0].size, Image.Resampling.LANCZOS)


class Intake:
    """The way in to one model's engine, with the operator's defaults and limits."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self.library = LoraLibrary(model, config)
        self._keeps_order = config.scheduling_policy == "fifo"
        self._max_pixels = config.max_generated_image_size
        self._sets_aside = config.sets_aside
        self._mode_is_open = config.strict_settings is None  # so a request's own form may decide
        self._random_bits = secrets.randbits if config.seed is None else random.Random(config.seed).getrandbits
        try:
            operator = present(config.default_sampling_params)
            self._draw_defaults = {key: operator.pop(key) for key in _Draw.model_fields if key in operator}
            validated(model, _Draw, self._draw_defaults)
            self.defaults = resolve_defaults(model, self._applicable_defaults(operator))
        except RequestError as error:
            raise ConfigError(f"default_sampling_params: {error}") from None
        for warning in self.defaults.warnings:
            logger.warning("default_sampling_params: %s", warning)

    def jobs(self, request_id: str, request: Request) -> list[Job]:
        """The jobs of a request. Slow for one with large pictures, which it scales."""
        droppable = self._droppable(request)
        set_aside = self._dropped(request).intersection(droppable) if droppable else set()
        applied = replace(request, settings=_without(request.settings, set_aside))
        adjusted: dict[str, Any] = {}
        if self._sets_aside:
            asked = present(applied.settings)
            adjusted = vllm_omni_values(self._model, self.defaults, asked, given_with(self._model, asked))
            applied = replace(applied, settings=applied.settings | adjusted, mask=_mask_at_the_pictures_size(request))
        try:
            jobs = self._jobs(request_id, applied)
        except RequestError as error:
            self._mention_the_choice(error, request)
            raise
        if not set_aside and not adjusted:
            return jobs
        notes = tuple(f"{name} is taken as {value}, for vLLM-Omni's result" for name, value in sorted(adjusted.items()))
        names = tuple(sorted(set_aside))
        return [replace(job, set_aside=names, adjusted=adjusted, warnings=job.warnings + notes) for job in jobs]

    def _droppable(self, request: Request) -> Collection[str]:
        """The settings of the request that are set aside if vLLM-Omni would drop them."""
        if self._sets_aside:
            return request.settings.keys()
        return request.droppable if self._mode_is_open else ()

    def _dropped(self, request: Request) -> set[str]:
        """The settings of the request that cannot apply, and that vLLM-Omni would drop."""
        asked = present(request.settings)
        own = _without(asked, _Urgency.model_fields)
        given = given_with(self._model, own)
        given = replace(given, pictures=request.pictures, control=request.control, video=request.video)
        dropped = lacks_its_input(self._model, own, given)
        if self._keeps_order and validated(self._model, _Urgency, asked) != _Urgency():
            dropped |= asked.keys() & _Urgency.model_fields.keys()
        check_values(self._model, asked, dropped)
        return dropped | dropped_settings(self._model, self.defaults, _without(own, dropped), given)

    def _applicable_defaults(self, operator: dict[str, Any]) -> dict[str, Any]:
        if not self._sets_aside:
            return operator
        given = given_with(self._model, operator)
        dropped = dropped_settings(self._model, resolve_defaults(self._model, {}), operator, given)
        for name in sorted(dropped):
            logger.warning("default_sampling_params: setting aside %.80r, which has no effect on this model", name)
        return _without(operator, dropped)

    def _mention_the_choice(self, error: RequestError, request: Request) -> None:
        """Adds to a refusal that the other mode would have taken the setting, if the operator has chosen neither."""
        if self._sets_aside or not self._mode_is_open:
            return
        with suppress(RequestError):  # a bad value, which either mode refuses
            if error.param in self._dropped(request):
                error.args = (f"{error}. With --omni, or Omni(omni=True), it would be set aside",)

    def _jobs(self, request_id: str, request: Request) -> list[Job]:
        urgency = validated(self._model, _Urgency, present(request.settings))
        if self._keeps_order and urgency != _Urgency():
            raise RequestError(
                "priority and slo_ms cannot apply, since scheduling_policy is fifo",
                param="priority" if urgency.priority else "slo_ms",
            )
        own = _without(request.settings, _Urgency.model_fields)
        settings = resolve_settings(
            self._model, self.defaults, replace(request, settings=own), self.library, self._max_pixels
        )
        draw = dict(num_outputs_per_prompt=request.count, seed=request.seed, generator_device=request.generator_device)
        draw = self._draw_defaults | present(draw)
        noises = request.noise or validated(self._model, _Draw, draw).noise(self._random_bits)
        tokens = settings.tokens(self._model.token_side)
        previews = request.previews if self._model.has_family else 0
        return [
            Job(
                job_id(request_id, index),
                settings,
                noise,
                tokens,
                rows=settings.rows,
                phases=settings.phases(self._model.token_side),
                decode=request.decode,
                previews=previews,
                warnings=settings.warnings,
                priority=urgency.priority,
                slo_seconds=None if urgency.slo_ms is None else urgency.slo_ms / 1000,
            )
            for index, noise in enumerate(noises)
        ]
