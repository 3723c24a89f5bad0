"""The settings and rules of Z-Image."""

from math import ceil

from pydantic import Field

from impasto.catalog.settings import CanvasSettings, FlowSettings, Scale, Shift


class ZImageSettings(FlowSettings, CanvasSettings):
    guidance_scale: Scale = 5.0
    cfg_normalization: Scale = 0.0
    cfg_truncation: Scale = 1.0
    flow_shift: Shift | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 0

    @property
    def text_tokens(self) -> int:
        """The caption's tokens, filled to a multiple of 32."""
        return ceil(min(super().text_tokens, self.max_sequence_length) / 32) * 32
