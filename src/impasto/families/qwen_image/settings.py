"""The settings and rules of Qwen-Image."""

from typing import Annotated

from PIL import Image
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size, opaque
from impasto.catalog.settings import Scale
from impasto.catalog.settings_kinds import TrueCfgSettings
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError

Resolution = Annotated[int, Field(ge=32, le=2048)]  # the side of a square with the wanted area


class QwenSettings(TrueCfgSettings):
    blank_prompt = " "  # as on its model cards
    masked_strength = 0.6

    true_cfg_scale: Scale = 4.0
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def text_tokens(self) -> int:
        """The prompt, and any pictures as Qwen2.5-VL sees them."""
        return min(super().text_tokens, self.max_sequence_length) + self.inputs.vision_tokens(side=28)


class QwenEditSettings(QwenSettings):
    masked_strength = 1.0  # an editor redraws all that its mask frees

    max_sequence_length: int = Field(default=1024, ge=1, le=1024)
    input_resolution: Resolution = 1024

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def size_from_pictures(self, given: Given) -> Size:
        return nearest_size(given.pictures[-1 if given.canvas is None else 0], self.input_resolution**2)

    def scale_inputs(self, given: Given) -> Inputs:
        references = self._at_resolution(given, self.input_resolution)
        return Inputs(references, vision_inputs=references)

    def _at_resolution(self, given: Given, side: int) -> tuple[Picture, ...]:
        return tuple(Picture.of(opaque(picture), nearest_size(picture, side**2)) for picture in given.pictures)


class QwenEditPlusSettings(QwenEditSettings):
    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, MAX_PICTURES + 1)

    def scale_inputs(self, given: Given) -> Inputs:
        side = self.input_resolution
        return Inputs(self._at_resolution(given, side), self._at_resolution(given, min(side, 384)))


class QwenLayeredSettings(QwenSettings):
    transparent = True
    masked_strength = 1.0

    layers: int = Field(default=4, ge=1, le=10)
    resolution: Resolution = 640
    cfg_normalize: bool = False
    use_en_prompt: bool = False

    @property
    def latent_frames(self) -> int:
        """One for each layer, after one for the whole picture."""
        return self.layers + 1

    @property
    def frames_made(self) -> int:
        return self.layers

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def size_from_pictures(self, given: Given) -> Size:
        if "resolution" in given.names and given.names & {"width", "height"}:
            raise RequestError("resolution sets the size, so give one or the other", param="resolution")
        return nearest_size(given.pictures[0], self.resolution**2)

    def scale_inputs(self, given: Given) -> Inputs:
        references = (self.scale_canvas(given.pictures[0]),)
        return Inputs(references, vision_inputs=references)

    def scale_canvas(self, picture: Image.Image) -> Picture:
        return Picture.of(picture.convert("RGBA"), (self.width, self.height))
