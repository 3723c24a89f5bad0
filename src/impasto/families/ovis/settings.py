"""The settings and rules of Ovis-Image."""

from pydantic import Field

from impasto.catalog.settings import Scale
from impasto.catalog.settings_kinds import CfgSettings


class OvisSettings(CfgSettings):
    rounds_size_down = True

    guidance_scale: Scale = 5.0
    max_sequence_length: int = Field(default=256, ge=1, le=256)

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length
