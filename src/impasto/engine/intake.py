"""Turns a request into jobs: one for each output, with the resolved settings, its noise and its urgency."""

import logging
import secrets
from dataclasses import replace

from pydantic import BaseModel, Field

from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import Model
from impasto.catalog.resolve import present, resolve_defaults, resolve_settings, validated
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

    def noise(self) -> list[Noise]:
        seed = secrets.randbits(31) if self.seed is None else self.seed
        on_device = not self.generator_device.startswith("cpu")
        return [Noise(seed + index, on_device) for index in range(self.num_outputs_per_prompt)]


class _Urgency(BaseModel):
    """How soon the request is wanted."""

    priority: int = Field(default=0, ge=-1000, le=1000)
    slo_ms: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Intake:
    """The way in to one model's engine, with the operator's defaults and limits."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self.library = LoraLibrary(model, config)
        self._keeps_order = config.scheduling_policy == "fifo"
        self._max_pixels = config.max_generated_image_size
        try:
            operator = present(config.default_sampling_params)
            self._draw_defaults = {key: operator.pop(key) for key in _Draw.model_fields if key in operator}
            validated(model, _Draw, self._draw_defaults)
            self.defaults = resolve_defaults(model, operator)
        except RequestError as error:
            raise ConfigError(f"default_sampling_params: {error}") from None
        for warning in self.defaults.warnings:
            logger.warning("default_sampling_params: %s", warning)

    def jobs(self, request_id: str, request: Request) -> list[Job]:
        """The jobs of a request. Slow for one with large pictures, which it scales."""
        urgency = validated(self._model, _Urgency, present(request.settings))
        if self._keeps_order and urgency != _Urgency():
            raise RequestError(
                "priority and slo_ms cannot apply, since scheduling_policy is fifo",
                param="priority" if urgency.priority else "slo_ms",
            )
        own = {name: value for name, value in request.settings.items() if name not in _Urgency.model_fields}
        settings = resolve_settings(
            self._model, self.defaults, replace(request, settings=own), self.library, self._max_pixels
        )
        draw = dict(num_outputs_per_prompt=request.count, seed=request.seed, generator_device=request.generator_device)
        noises = request.noise or validated(self._model, _Draw, self._draw_defaults | present(draw)).noise()
        tokens = settings.tokens(self._model.token_side)
        previews = request.previews if self._model.has_family else 0
        return [
            Job(
                job_id(request_id, index),
                settings,
                noise,
                tokens,
                rows=settings.rows,
                decode=request.decode,
                previews=previews,
                warnings=settings.warnings,
                priority=urgency.priority,
                slo_seconds=None if urgency.slo_ms is None else urgency.slo_ms / 1000,
            )
            for index, noise in enumerate(noises)
        ]
