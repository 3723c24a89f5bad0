"""The settings and rules of OmniGen2."""

from collections.abc import Iterator
from math import prod, sqrt
from typing import ClassVar, Self

from PIL import Image
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.settings import Extent, Scale, Share, Steps
from impasto.catalog.settings_kinds import CfgSettings
from impasto.errors import RequestError


class OmniGen2Settings(CfgSettings):
    aliases: ClassVar = dict(text_guidance_scale="guidance_scale", guidance_scale_2="image_guidance_scale")

    num_inference_steps: Steps = 28
    guidance_scale: Scale = 4.0
    image_guidance_scale: Scale = 1.0
    cfg_range: tuple[Share, Share] = (0.0, 1.0)
    max_sequence_length: int = Field(default=1024, ge=1, le=4096)
    max_pixels: int = Field(default=1024 * 1024, ge=256)  # of an input, and of the output before it is enlarged
    max_input_image_side_length: int = Field(default=1024, ge=16, le=4096)
    align_res: bool = True

    _drawn_size: Size = (0, 0)

    @property
    def drawn_size(self) -> Size:
        """The size that is denoised: on the grid, and within `max_pixels`."""
        return self._drawn_size

    @property
    def guides_by_pictures(self) -> bool:
        return self.guided and self.image_guidance_scale > 1 and bool(self.inputs.references)

    @property
    def text_tokens(self) -> int:
        return min(super().text_tokens, self.max_sequence_length)

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        is_asked = "image_guidance_scale" in given.names and self.image_guidance_scale not in (0, 1)
        if is_asked and not self.guides_by_pictures:
            yield "image_guidance_scale has no effect: it needs an input image, and a value above 1"

    @property
    def rows(self) -> int:
        return 3 if self.guides_by_pictures else super().rows

    @property
    def extent(self) -> Extent:
        return super().extent._replace(pixels=prod(self._drawn_size))

    def picture_tokens(self, side: int) -> int:
        references = sum(prod(picture.image.size) for picture in self.inputs.references)
        rows_with_references = 2 if self.guides_by_pictures else 1
        return (prod(self.drawn_size) * self.rows + references * rows_with_references) // side**2

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(6)

    def check(self, given: Given) -> None:
        if self.cfg_range[0] > self.cfg_range[1]:
            raise RequestError("cfg_range must be a start and then a later end", param="cfg_range")
        is_asked = "image_guidance_scale" in given.names and self.image_guidance_scale > 1
        if is_asked and given.pictures and not self.guided:
            raise RequestError("image_guidance_scale needs a guidance_scale above 1", param="image_guidance_scale")

    def size_from_pictures(self, given: Given) -> Size | None:
        return self._input_size(given.pictures[0], given) if self.align_res and len(given.pictures) == 1 else None

    def fit_size(self, given: Given) -> Self:
        return self.derive(_drawn_size=self._shrunk((self.width, self.height), 1.0, "size", given))

    def scale_inputs(self, given: Given) -> Inputs:
        return Inputs(tuple(Picture.of(opaque(each), self._input_size(each, given)) for each in given.pictures))

    def scale_canvas(self, picture: Image.Image) -> Picture:
        return Picture.of(opaque(picture), self.drawn_size)

    def _input_size(self, picture: Image.Image, given: Given) -> Size:
        return self._shrunk(picture.size, self.max_input_image_side_length / max(picture.size), "image", given)

    def _shrunk(self, size: Size, max_scale: float, param: str, given: Given) -> Size:
        """The size scaled down to fit `max_pixels`, on the grid. A refusal blames `param`."""
        side = given.token_side
        scale = min(1.0, max_scale, sqrt(self.max_pixels / prod(size)))
        width, height = (int(length * scale) // side * side for length in size)
        if not width or not height:
            what = "the size" if param == "size" else "an input image"
            raise RequestError(
                f"{what} must be at least {side}x{side}, also within max_pixels (got {size[0]}x{size[1]})", param=param
            )
        return width, height
