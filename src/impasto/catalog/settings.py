"""The settings of one picture. A family's subclass adds its own, with its diffusers pipeline's defaults."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

MAX_PROMPT_CHARACTERS = 32_000  # the text encoders read at most 1,024 tokens
MAX_STEPS = 1000
MAX_FRAMES = 1025


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return text


Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_encodable)]
Scale = Annotated[float, Field(ge=0)]
Side = Annotated[int, Field(ge=1, le=16383)]  # the most that every output format can hold
_GUIDANCE_NAMES = {"guidance_scale", "true_cfg_scale"}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rounds_size_down: ClassVar[bool] = False  # or else a size off the grid is refused; each as its pipeline does

    prompt: Prompt
    negative_prompt: Prompt | None = None
    height: Side = 1024
    width: Side = 1024
    num_frames: int = Field(default=1, ge=1, le=1)
    num_inference_steps: int = Field(default=50, ge=1, le=MAX_STEPS)
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @model_validator(mode="before")
    @classmethod
    def _one_guidance_scale(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Scripts written for any model send both names. The other one alone is a mistake, unless it means "off"."""
        for other in _GUIDANCE_NAMES.intersection(given).difference(cls.model_fields):
            (own,) = _GUIDANCE_NAMES - {other}
            if own not in given and given[other] not in (0, 1):
                raise ValueError(f"this model has no {other}; its guidance is set with {own}")
            return {key: value for key, value in given.items() if key != other}
        return given

    @property
    @abstractmethod
    def guided(self) -> bool:
        """Whether a step has a negative branch."""

    @property
    def prompts(self) -> list[str]:
        """One for each branch."""
        return [self.prompt, self.negative_prompt or ""] if self.guided else [self.prompt]

    @property
    def latent_frames(self) -> int:
        return 1

    @property
    def frame_rate(self) -> float | None:
        """None for a still picture."""
        return None


class FlowSettings(Settings):
    """For models whose schedule the caller may spell out."""

    sigmas: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(default=None, min_length=1, max_length=MAX_STEPS)

    @model_validator(mode="after")
    def _steps_follow_sigmas(self) -> Self:
        if self.sigmas is not None:
            self.num_inference_steps = len(self.sigmas)
        return self
