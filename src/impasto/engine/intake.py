"""Turns a request into jobs: applies the defaults, and refuses by name what cannot be done."""

import logging
import secrets
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from impasto.catalog.inputs import Given
from impasto.catalog.lora import requested_lora
from impasto.catalog.model import Model
from impasto.catalog.settings import Settings, unused_guidance_name
from impasto.config.ceilings import MAX_OUTPUTS
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError, describe_invalid
from impasto.messages import Job
from impasto.request import Noise, Request

logger = logging.getLogger(__name__)

# A request that gives one of these sets aside a default for the other, which would beat it.
_SPELLED_OUT = {"num_inference_steps": "sigmas", "seconds": "num_frames"}

Kind = TypeVar("Kind", bound=BaseModel)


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
    priority: int = Field(default=0, ge=-1000, le=1000)
    slo_ms: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Intake:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self._lora_dir = config.lora_dir
        self._keeps_order = config.scheduling_policy == "fifo"
        self._max_pixels = config.max_generated_image_size
        try:
            self._defaults = model.card
            operator = _present(config.default_sampling_params)
            self._draw_defaults = {key: operator.pop(key) for key in _Draw.model_fields if key in operator}
            self._validate(_Draw, self._draw_defaults)
            self.defaults = self._settings(Request("", operator))
            for warning in self._warnings(Request("", operator), self.defaults):
                logger.warning("default_sampling_params: %s", warning)
            self._defaults = self.defaults.model_dump(exclude_unset=True)
        except RequestError as error:
            raise ConfigError(f"default_sampling_params: {error}") from None

    def jobs(self, request_id: str, request: Request) -> list[Job]:
        """Slow for a request with large pictures, which it scales."""
        own = {name: value for name, value in request.settings.items() if name not in _Urgency.model_fields}
        urgency, request = self._validate(_Urgency, _present(request.settings)), replace(request, settings=own)
        if self._keeps_order and urgency != _Urgency():
            raise RequestError("priority and slo_ms cannot apply, since scheduling_policy is fifo")
        self._model.family.settings.check_pictures(self._given(request))
        settings = self._settings(replace(request, settings=request.settings | {"lora": None}))
        if (lora := request.settings.get("lora")) is not None:
            settings.take_lora(requested_lora(lora, self._lora_dir, self._model.checkpoint))
        if settings.height * settings.width > self._max_pixels:
            raise RequestError(
                f"size {settings.width}x{settings.height} is over the limit of {self._max_pixels} pixels"
                " (max_generated_image_size)"
            )
        settings.take_pictures(self._given(request))
        draw = dict(num_outputs_per_prompt=request.count, seed=request.seed, generator_device=request.generator_device)
        noises = request.noise or self._validate(_Draw, self._draw_defaults | _present(draw)).noise()
        tokens = settings.tokens(self._model.token_side)
        previews = _spread(request.previews if self._model.has_family else 0, settings.num_inference_steps)
        scheduling: dict[str, Any] = dict(
            rows=settings.rows, priority=urgency.priority, slo_seconds=urgency.slo_ms and urgency.slo_ms / 1000
        )
        warnings = self._warnings(request, settings)
        for warning in warnings:
            logger.warning("Request %s: %s", request_id, warning)
        options: dict[str, Any] = dict(decode=request.decode, previews=previews, warnings=warnings) | scheduling
        return [Job(f"{request_id}/{index}", settings, noise, tokens, **options) for index, noise in enumerate(noises)]

    def _warnings(self, request: Request, settings: Settings) -> tuple[str, ...]:
        return (*unused_guidance_name(request.settings, settings), *settings.idle_guidance(self._given(request)))

    def _given(self, request: Request) -> Given:
        names = frozenset(self._model.family.settings.aliases.get(name, name) for name in _present(request.settings))
        return Given(
            self._model.checkpoint, self._model.token_side, names, request.pictures, request.mask, request.voices
        )

    def _settings(self, request: Request) -> Settings:
        kind = self._model.family.settings
        # Alone first: a default must not make a setting that the model lacks look deliberate.
        alone = self._validate(kind, _present(request.settings) | {"prompt": request.prompt})
        own = alone.model_dump(exclude_unset=True)
        overridden = {_SPELLED_OUT[name] for name in own.keys() & _SPELLED_OUT}
        defaults = {name: value for name, value in _present(self._defaults).items() if name not in overridden}
        settings = self._validate(kind, defaults | own)
        settings.fit(self._given(request))
        return settings

    def _validate(self, kind: type[Kind], values: dict[str, Any]) -> Kind:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            problem = describe_invalid(error.errors(), kind.model_fields)
            raise RequestError(f"{self._model.family.name}: {problem}") from None


def _spread(count: int, steps: int) -> tuple[int, ...]:
    return tuple(sorted({steps * (index + 1) // (count + 1) for index in range(count)} - {0}))


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
