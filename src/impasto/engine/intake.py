"""Turns a request into jobs: applies the defaults, and refuses by name what cannot be done."""

import secrets
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from impasto.catalog.model import Model
from impasto.catalog.settings import Settings
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError, describe_invalid
from impasto.messages import Job
from impasto.request import Noise, Request

MAX_OUTPUTS = 256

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


class Intake:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self._max_pixels = config.max_generated_image_size
        try:
            self._defaults = model.card
            operator = _present(config.default_sampling_params)
            self._draw_defaults = {key: operator.pop(key) for key in _Draw.model_fields if key in operator}
            self._validate(_Draw, self._draw_defaults)
            self.defaults = self._settings("", operator)
            self._defaults = self.defaults.model_dump(exclude_unset=True)
        except RequestError as error:
            raise ConfigError(f"default_sampling_params: {error}") from None

    def jobs(self, request_id: str, request: Request) -> list[Job]:
        settings = self._settings(request.prompt, _present(request.settings))
        if settings.height * settings.width > self._max_pixels:
            raise RequestError(
                f"size {settings.width}x{settings.height} is over the limit of {self._max_pixels} pixels"
                " (max_generated_image_size)"
            )
        draw = dict(num_outputs_per_prompt=request.count, seed=request.seed, generator_device=request.generator_device)
        noises = request.noise or self._validate(_Draw, self._draw_defaults | _present(draw)).noise()
        side = self._model.token_side
        tokens = (settings.height // side) * (settings.width // side) * settings.latent_frames * len(settings.prompts)
        return [
            Job(f"{request_id}/{index}", settings, noise, tokens, request.decode) for index, noise in enumerate(noises)
        ]

    def _settings(self, prompt: str, given: dict[str, Any]) -> Settings:
        kind = self._model.family.settings
        # Alone first: a default must not make a setting that the model lacks look deliberate.
        own = self._validate(kind, given | {"prompt": prompt}).model_dump(exclude_unset=True)
        defaults = self._defaults | ({"sigmas": None} if "num_inference_steps" in own else {})
        settings = self._validate(kind, _present(defaults) | own)
        side = self._model.token_side
        for name in ("height", "width"):
            length = getattr(settings, name)
            if length < side:
                raise RequestError(f"{name} must be at least {side} (got {length})")
            if length % side and not kind.rounds_size_down:
                lower = length // side * side
                raise RequestError(
                    f"{name} must be a multiple of {side}, such as {lower} or {lower + side} (got {length})"
                )
            setattr(settings, name, length // side * side)
        return settings

    def _validate(self, kind: type[Kind], values: dict[str, Any]) -> Kind:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            problem = describe_invalid(error.errors(), kind.model_fields)
            raise RequestError(f"{self._model.family.name}: {problem}") from None


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
