"""The settings and rules of FLUX.1."""

from collections.abc import Iterator

from pydantic import Field

from impasto.catalog.inputs import Given
from impasto.catalog.settings import Prompt, Scale, Steps
from impasto.catalog.settings_kinds import TrueCfgSettings


class Flux1Settings(TrueCfgSettings):
    masked_strength = 0.6

    num_inference_steps: Steps = 28
    guidance_scale: Scale = 3.5  # an input of the network, where it has one
    true_cfg_scale: Scale = 1.0
    prompt_2: Prompt | None = None
    negative_prompt_2: Prompt | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=512)

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length

    def reads_guidance_scale(self, given: Given) -> bool:
        return bool(given.checkpoint.config("transformer").get("guidance_embeds"))

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        is_asked = "guidance_scale" in given.names and self.guidance_scale not in (0, 1)
        if is_asked and not self.reads_guidance_scale(given):
            yield "guidance_scale has no effect, since this checkpoint has no input for it; true_cfg_scale guides it"
