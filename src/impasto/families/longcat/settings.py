"""The settings and rules of LongCat-Image."""

from math import ceil

from PIL import Image

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque, sides_for
from impasto.catalog.settings import Scale, Share
from impasto.catalog.settings_kinds import CfgSettings

PROMPT_TOKENS = 512  # every prompt is cut or padded to this


class LongCatBaseSettings(CfgSettings):
    rounds_size_down = True

    guidance_scale: Scale = 4.5

    @property
    def text_tokens(self) -> int:
        """The padded prompt, and the picture as Qwen2.5-VL sees it."""
        return PROMPT_TOKENS + self.inputs.vision_tokens(side=28)


class LongCatSettings(LongCatBaseSettings):
    enable_cfg_renorm: bool = True
    cfg_renorm_min: Share = 0.0
    enable_prompt_rewrite: bool = True


class LongCatEditSettings(LongCatBaseSettings):
    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def size_from_pictures(self, given: Given) -> Size:
        width, height = (ceil(side / 16) * 16 for side in sides_for(given.pictures[0], 1024 * 1024))
        return width, height

    def scale_inputs(self, given: Given) -> Inputs:
        size = (self.width, self.height)
        width, height = size if self.chosen_sides(given) else self.size_from_pictures(given)
        scaled = opaque(given.pictures[0]).resize((width, height), Image.Resampling.LANCZOS)
        reference = Picture.of(scaled, size)
        halved = Picture.of(scaled, (width // 2, height // 2))
        return Inputs((reference,), (halved,))
