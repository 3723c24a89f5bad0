"""The settings and rules of Z-Image."""

from math import ceil

from pydantic import Field

from impasto.catalog.settings import Scale
from impasto.catalog.settings_kinds import CanvasSettings

FILL_TO = 32  # the model fills image and text to a multiple of this with learned tokens, and attends to them


class ZImageSettings(CanvasSettings):
    read_by_vllm_omni = frozenset({"cfg_normalize"})  # which is cfg_normalization here

    guidance_scale: Scale = 5.0
    cfg_normalization: Scale = 0.0
    cfg_truncation: Scale = 1.0
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 0

    @property
    def text_tokens(self) -> int:
        """The caption's tokens, filled to a multiple of `FILL_TO`."""
        return ceil(min(super().text_tokens, self.max_sequence_length) / FILL_TO) * FILL_TO
