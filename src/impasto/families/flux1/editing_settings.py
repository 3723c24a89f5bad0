"""The settings and rules of FLUX.1's two editors: Kontext, which follows an instruction, and Fill."""

from math import sqrt
from typing import ClassVar, Self

from PIL import Image
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.pipeline import size_at_one_side, size_within
from impasto.catalog.settings import Scale, Steps, too_many_pixels
from impasto.errors import RequestError
from impasto.families.flux1.settings import Flux1Settings

# The sizes that Kontext was trained on, from the tallest to the widest.
_KONTEXT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
_KONTEXT_SIZES = tuple(zip(_KONTEXT_SIDES, reversed(_KONTEXT_SIDES), strict=True))


def _within_limit(picture: Image.Image, given: Given) -> Image.Image:
    """The picture, opaque and with no more pixels than the operator allows."""
    size = size_within(picture, given.max_pixels)
    return opaque(picture) if size == picture.size else opaque(picture).resize(size, Image.Resampling.LANCZOS)


def _at_least_a_token(size: Size, given: Given) -> Size:
    width, height = (max(side, given.token_side) for side in size)
    return width, height


class KontextSettings(Flux1Settings):
    aliases: ClassVar[dict[str, str]] = {"_auto_resize": "auto_resize"}  # stock's name, which no field can have
    blank_prompt = " "
    masked_strength = 1.0

    max_area: int | None = Field(default=None, ge=1, le=2**32)  # with it, width and height give only the shape
    auto_resize: bool = True  # pictures are read at the nearest size that the model was trained on

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(3)

    def size_from_pictures(self, given: Given) -> Size | None:
        """A missing side follows the picture's shape. With no size, a canvas is drawn as large as it is read."""
        if size := size_at_one_side(self, given):
            return _at_least_a_token(size, given)
        if given.canvas is not None:
            return self._size_read(_within_limit(given.canvas, given), given)
        return given.pictures[0].size if self.chosen_sides(given) else None

    def fit_size(self, given: Given) -> Self:
        """The size on the grid, with the `max_area` for which the stock pipeline makes it."""
        scaled = self
        if self.max_area is not None:
            ratio = self.width / self.height
            scaled = self.derive(width=round(sqrt(self.max_area * ratio)), height=round(sqrt(self.max_area / ratio)))
            sides = scaled.width, scaled.height
            if min(sides) < given.token_side or max(sides) > self.longest_side(given):
                raise RequestError(
                    f"max_area gives a size of {scaled.size}; a side must be from {given.token_side} to"
                    f" {self.longest_side(given)}",
                    param="max_area",
                )
        fitted = Flux1Settings.fit_size(scaled, given)
        return fitted.derive(max_area=self.max_area or fitted.width * fitted.height)

    def check(self, given: Given) -> None:
        if len(given.pictures) > 1 and given.canvas is None:
            raise RequestError(
                "this model reads one input image; a second is the reference for a mask or a strength", param="image"
            )

    def check_pixels(self, most: int) -> None:
        if "max_area" in self.model_fields_set and self.width * self.height > most:
            raise too_many_pixels(f"max_area {self.max_area}", most, "max_area")
        super().check_pixels(most)

    def scale_inputs(self, given: Given) -> Inputs:
        reference = _within_limit(given.pictures[-1], given)
        return Inputs((Picture.of(reference, self._size_read(reference, given)),))

    def _size_read(self, picture: Image.Image, given: Given) -> Size:
        width, height = (max(1, side // given.token_side) * given.token_side for side in picture.size)
        if not self.auto_resize:
            return width, height
        return min(_KONTEXT_SIZES, key=lambda size: abs(width / height - size[0] / size[1]))


class FillSettings(Flux1Settings):
    needs_mask = True
    masked_strength = 1.0

    num_inference_steps: Steps = 50
    guidance_scale: Scale = 30.0

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def size_from_pictures(self, given: Given) -> Size:
        return _at_least_a_token(size_at_one_side(self, given) or given.pictures[0].size, given)

    def scale_inputs(self, given: Given) -> Inputs:
        """No references: the picture is the canvas, and adds channels to the tokens."""
        return Inputs()
