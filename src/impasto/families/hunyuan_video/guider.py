"""The checkpoint's guider, from which the stock pipelines take their guidance in place of an argument."""

from pydantic import BaseModel, ConfigDict, ValidationError

from impasto.catalog.checkpoint import Checkpoint, config_name
from impasto.catalog.settings import Scale, Share
from impasto.errors import CheckpointError, describe_invalid

_CLASS = "ClassifierFreeGuidance"
_ADVICE = "change the guider, or run the stock pipeline with --diffusion-load-format diffusers"


class Guider(BaseModel):
    """The config of diffusers' `ClassifierFreeGuidance`, with its defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    guidance_scale: Scale = 7.5
    guidance_rescale: Share = 0.0
    use_original_formulation: bool = False
    start: Share = 0.0
    stop: Share = 1.0
    enabled: bool = True

    @property
    def scale(self) -> float:
        """Its strength as a request's `guidance_scale`, where 1 is off. The original formulation counts from 0."""
        if not self.enabled:
            return 1.0
        return self.guidance_scale + 1 if self.use_original_formulation else self.guidance_scale

    def guided_steps(self, steps: int) -> range:
        """Which of so many steps have a negative branch."""
        return range(int(self.start * steps), int(self.stop * steps))


def guider_of(checkpoint: Checkpoint) -> Guider | None:
    """The checkpoint's guider. A modular index names none."""
    if "guider" not in checkpoint.components():
        return None
    file = checkpoint.path("guider") / config_name("guider")
    if (named := checkpoint.class_name("guider")) != _CLASS:
        raise CheckpointError(f"{file} is of a {named!r:.80} guider, and only {_CLASS} is supported; {_ADVICE}")
    try:
        guider = Guider.model_validate(checkpoint.config("guider"))
    except ValidationError as error:
        raise CheckpointError(f"in {file}, {describe_invalid(error.errors())}") from None
    if guider.scale < 1:
        raise CheckpointError(f"{file} has guidance_scale={guider.scale:g}, and below 1 is not supported; {_ADVICE}")
    return guider
