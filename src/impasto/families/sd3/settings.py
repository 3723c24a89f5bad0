"""The settings and rules of Stable Diffusion 3."""

from collections.abc import Iterator

from pydantic import Field, NonNegativeInt

from impasto.catalog.inputs import Given
from impasto.catalog.settings import Prompt, Scale, Share, Steps
from impasto.catalog.settings_kinds import CfgSettings
from impasto.errors import RequestError

_CLIP_TOKENS = 77


class Sd3Settings(CfgSettings):
    masked_strength = 0.6

    num_inference_steps: Steps = 28
    guidance_scale: Scale = 7.0
    prompt_2: Prompt | None = None
    prompt_3: Prompt | None = None
    negative_prompt_2: Prompt | None = None
    negative_prompt_3: Prompt | None = None
    max_sequence_length: int = Field(default=256, ge=1, le=512)
    clip_skip: NonNegativeInt = 0
    skip_guidance_layers: list[NonNegativeInt] | None = None
    skip_layer_guidance_scale: Scale = 2.8
    skip_layer_guidance_start: Share = 0.01
    skip_layer_guidance_stop: Share = 0.2
    mu: float | None = Field(default=None, ge=-10, le=10)

    @property
    def text_tokens(self) -> int:
        return _CLIP_TOKENS + self.max_sequence_length

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        if "mu" in given.names and (self.flow_shift or self.timesteps):
            yield "mu has no effect beside flow_shift or timesteps"
        if "skip_layer_guidance_scale" in given.names and not self.skip_guidance_layers:
            yield "skip_layer_guidance_scale has no effect without skip_guidance_layers"
        for name in sorted(given.names & {"prompt_3", "negative_prompt_3"}):
            if "text_encoder_3" not in given.checkpoint.components():
                yield f"{name} has no effect, since this checkpoint has no third text encoder"

    def longest_side(self, given: Given) -> int:
        """As far as its table of positions reaches."""
        return given.checkpoint.config("transformer")["pos_embed_max_size"] * given.token_side

    def check(self, given: Given) -> None:
        config = given.checkpoint.config("transformer")
        if max(self.height, self.width) > (most := self.longest_side(given)):
            raise RequestError(
                f"this model has positions for at most {most}x{most} (got {self.width}x{self.height})", param="size"
            )
        if max(self.skip_guidance_layers or [0]) >= config["num_layers"]:
            raise RequestError(
                f"skip_guidance_layers must be below {config['num_layers']}, the number of blocks",
                param="skip_guidance_layers",
            )
        if self.clip_skip >= (depth := given.checkpoint.config("text_encoder")["num_hidden_layers"]):
            raise RequestError(f"clip_skip must be below {depth}", param="clip_skip")
