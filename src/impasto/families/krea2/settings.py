"""The settings and rules of Krea 2."""

from math import ceil
from typing import Any, Self

from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given
from impasto.catalog.settings import Scale, Steps
from impasto.catalog.settings_kinds import CanvasSettings

TURBO_DEFAULTS: dict[str, Any] = dict(num_inference_steps=8, guidance_scale=0.0)


def is_turbo(checkpoint: Checkpoint) -> bool:
    if checkpoint.distilled is None and checkpoint.is_modular:
        return checkpoint.has_turbo_blocks
    return checkpoint.is_distilled


class Krea2Settings(CanvasSettings):
    guidance_counts_from_zero = True

    num_inference_steps: Steps = 28
    guidance_scale: Scale = 4.5
    max_sequence_length: int = Field(default=512, ge=1, le=2048)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 0

    @property
    def text_tokens(self) -> int:
        return min(super().text_tokens, self.max_sequence_length)

    def fit_size(self, given: Given) -> Self:
        """Rounds each side up to whole tokens."""
        side = given.token_side
        most = self.longest_side(given) // side
        return self.derive(**{name: min(ceil(getattr(self, name) / side), most) * side for name in ("width", "height")})

    def adapt(self, given: Given) -> Self:
        """Turbo's modular pipeline has the card's defaults as its own."""
        if not (given.checkpoint.is_modular and is_turbo(given.checkpoint)):
            return self
        settled = self.model_fields_set | self.implied_values().keys()
        return self.derive(**{name: value for name, value in TURBO_DEFAULTS.items() if name not in settled})
