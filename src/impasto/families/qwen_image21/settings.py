"""The settings and rules of Qwen-Image 2.1."""

from dataclasses import replace
from typing import Any, Self

from PIL import Image
from pydantic import Field, TypeAdapter, ValidationError

from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size
from impasto.catalog.samplers import FULL_NOISE, Sigmas
from impasto.catalog.settings import Extent, Scale, Steps
from impasto.catalog.settings_kinds import TrueCfgSettings
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import CheckpointError, RequestError

TOKEN_SIDE = 16
_SIZE_MULTIPLE = 2 * TOKEN_SIDE  # a token of the vision encoder
_TURBO_SIGMAS = (1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)  # as in its index
TURBO_STEPS = len(_TURBO_SIGMAS)
_SIGMAS: TypeAdapter[list[float]] = TypeAdapter(Sigmas)


def sample_sigmas(checkpoint: Checkpoint) -> list[float] | None:
    """The noise levels that the checkpoint was distilled for, where its pipeline reads them from its index."""
    levels = checkpoint.read(INDEX).get("sample_sigmas")
    if levels is None or (checkpoint.is_modular and not checkpoint.has_turbo_blocks):
        return None
    try:
        return _SIGMAS.validate_python(levels)
    except ValidationError as error:
        raise CheckpointError(f"the sample_sigmas of {checkpoint.index_file}: {error.errors()[0]['msg']}") from None


def _on_white(picture: Image.Image) -> Image.Image:
    """As `opaque`, in the stock pipeline's rounding."""
    page = Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture.getchannel("A"))
    return page


class QwenImage21Settings(TrueCfgSettings):
    """The arguments of `QwenImage21Pipeline`, with its defaults, and a limit for the prompt, which that lacks."""

    transparent = True
    text_in_sequence = False

    num_inference_steps: Steps = 40
    true_cfg_scale: Scale = 1.0
    output_resolution: int = Field(default=1024, ge=32, le=4096)  # the side of a square with the wanted area
    max_sequence_length: int = Field(default=4096, ge=1, le=4096)
    use_kv_cache: bool = True

    @property
    def extent(self) -> Extent:
        text = min(self.text_tokens, self.max_sequence_length)
        references = sum(picture.image.width * picture.image.height for picture in self.inputs.references)
        return super().extent._replace(prefix_tokens=self.rows * (text + references // TOKEN_SIDE**2))

    def picture_tokens(self, side: int) -> int:
        """The output's alone: the input pictures are in the prefix."""
        return self.height * self.width // side**2 * self.rows

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(MAX_PICTURES + 1)

    def implied_values(self) -> dict[str, Any]:
        open_sides = {"height", "width"} - self.model_fields_set
        return super().implied_values() | dict.fromkeys(open_sides, self.output_resolution)

    def size_from_pictures(self, given: Given) -> Size:
        return self._scaled_size(given.pictures[-1 if given.canvas is None else 0])

    def fit_size(self, given: Given) -> Self:
        return super().fit_size(replace(given, token_side=_SIZE_MULTIPLE))

    def check(self, given: Given) -> None:
        if not self.use_kv_cache:
            raise RequestError("use_kv_cache cannot be turned off; it changes only rounding", param="use_kv_cache")

    def adapt(self, given: Given) -> Self:
        settings = super().adapt(given)
        return settings if self.levels_name else settings._with_own_schedule(given)

    def scale_inputs(self, given: Given) -> Inputs:
        references = tuple(
            Picture.of(picture.convert("RGBA"), self._scaled_size(picture)) for picture in given.pictures
        )
        return Inputs(references, vision_inputs=tuple(Picture.of(_on_white(each.image)) for each in references))

    def scale_canvas(self, picture: Image.Image) -> Picture:
        return Picture.of(picture.convert("RGBA"), (self.width, self.height))

    def _scaled_size(self, picture: Image.Image) -> Size:
        return nearest_size(picture, self.output_resolution**2, _SIZE_MULTIPLE)

    def _with_own_schedule(self, given: Given) -> Self:
        """A copy with a distilled checkpoint's noise levels, which beat `num_inference_steps` as they do in stock."""
        checkpoint = given.checkpoint
        if checkpoint.distilled is False:  # the base model's weights, in Turbo's folder
            return self
        if sigmas := sample_sigmas(checkpoint):
            settings = self.derive(sigmas=sigmas, num_inference_steps=len(sigmas))
        elif checkpoint.distilled:  # Turbo's weights in the base model's folder, whose scheduler would shift sigmas
            timesteps = [sigma * FULL_NOISE for sigma in _TURBO_SIGMAS]
            settings = self.derive(timesteps=timesteps, num_inference_steps=TURBO_STEPS)
        elif checkpoint.has_turbo_blocks and "num_inference_steps" not in self.model_fields_set:
            return self.derive(num_inference_steps=TURBO_STEPS)
        else:
            return self
        steps = settings.num_inference_steps
        if "num_inference_steps" not in given.names or self.num_inference_steps == steps:
            return settings
        warning = (
            f"num_inference_steps has no effect, since this model has {steps} steps of its own; sigmas sets others"
        )
        return settings.derive(_warnings=(*self.warnings, warning))
