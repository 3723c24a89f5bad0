"""The settings and rules of FLUX 3."""

from collections.abc import Iterator
from math import ceil
from typing import Annotated, Self

from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.reference_sizes import in_whole_tokens, within_a_megapixel
from impasto.catalog.settings import Scale, Steps
from impasto.catalog.settings_kinds import CfgSettings
from impasto.config.ceilings import MAX_PICTURES, MAX_PROMPT_CHARACTERS
from impasto.errors import RequestError
from impasto.families.flux3.layout_boxes import LayoutBox
from impasto.families.flux3.pictures import Box, inside_margins, lone_size, upsampler_size, with_margins

UPSAMPLER = "prompt_upsampler"
UPSAMPLER_PROCESSOR = "prompt_upsampler_processor"
TEXT_LAYERS = (4, 8, 12, 16, 20, 24, 28, 32)
TEXT_MULTIPLE = 80  # a prompt is padded to a multiple of this, and the transformer attends to the padding
_CAPTION_TOKENS = 400  # a guess: the upsampler is told to write 100 to 350 words

TextLayer = Annotated[int, Field(ge=0, le=max(TEXT_LAYERS))]  # deeper ones are not loaded


class Flux3Settings(CfgSettings):
    """The inputs of `Flux3AutoBlocks`, with its defaults and its guider's scale."""

    max_aspect_ratio = 200

    guidance_scale: Scale = 3.5
    max_sequence_length: int = Field(default=8192, ge=1, le=8192)
    text_encoder_out_layers: tuple[TextLayer, ...] = Field(default=TEXT_LAYERS, min_length=8, max_length=8)
    enable_prompt_rewrite: bool = True  # where the checkpoint has its upsampler
    max_new_tokens: int = Field(default=3584, ge=1, le=8192)
    boxes: tuple[LayoutBox, ...] = Field(default=(), max_length=100)

    _crop: Box | None = None

    @property
    def guided(self) -> bool:
        """As in stock a scale below 1 guides too. But 0, which would draw the negative prompt, means off."""
        return self.guidance_scale not in (0, 1)

    @property
    def crop(self) -> Box | None:
        """The part of the drawn picture that is returned, where its size is that of a padded reference."""
        return self._crop

    @property
    def text_tokens(self) -> int:
        expected = max(super().text_tokens, _CAPTION_TOKENS // self.rows if self.enable_prompt_rewrite else 0)
        return min(ceil(expected / TEXT_MULTIPLE) * TEXT_MULTIPLE, self.max_sequence_length)

    @property
    def written_tokens(self) -> int:
        return self.max_new_tokens if self.enable_prompt_rewrite else 0

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(MAX_PICTURES + 1)

    def size_from_pictures(self, given: Given) -> Size:
        side = given.token_side
        if len(given.pictures) == 1:
            return with_margins(lone_size(given.pictures[0], side), side)
        width, height = within_a_megapixel(given.pictures[0])
        return max(1, width // side) * side, max(1, height // side) * side

    def check(self, given: Given) -> None:
        if len(given.pictures) > 1 and (shortest := min(min(each.size) for each in given.pictures)) < given.token_side:
            raise RequestError(
                f"each of several input images must be at least {given.token_side} pixels a side (got {shortest})",
                param="image",
            )
        has_upsampler = UPSAMPLER in given.checkpoint.components()
        if self.enable_prompt_rewrite and "enable_prompt_rewrite" in given.names and not has_upsampler:
            raise RequestError(f"this model runs without its {UPSAMPLER}", param="enable_prompt_rewrite")
        if self.boxes and not (self.enable_prompt_rewrite and has_upsampler):
            raise RequestError(f"boxes are read by the {UPSAMPLER}, which is off", param="boxes")
        if sum(len(box.desc) for box in self.boxes) > MAX_PROMPT_CHARACTERS:
            raise RequestError(
                f"the boxes' desc must be at most {MAX_PROMPT_CHARACTERS} characters in all", param="boxes"
            )
        for box in self.boxes:
            if box.reference is not None and box.reference >= len(given.pictures):
                raise RequestError(
                    f"a box is from {box.origin}, and the request has {len(given.pictures)} input image(s)",
                    param="boxes",
                )

    def adapt(self, given: Given) -> Self:
        crop = None
        if len(given.pictures) == 1 and given.canvas is None and not self.chosen_sides(given):
            crop = inside_margins(lone_size(given.pictures[0], given.token_side), given.token_side)
        rewrites = self.enable_prompt_rewrite and UPSAMPLER in given.checkpoint.components()
        return self.derive(enable_prompt_rewrite=rewrites, _crop=crop)

    def scale_inputs(self, given: Given) -> Inputs:
        count = len(given.pictures)
        seen = given.pictures if self.enable_prompt_rewrite else ()
        vision_inputs = tuple(Picture.of(opaque(picture), upsampler_size(picture, count)) for picture in seen)
        return Inputs(self._references(given), vision_inputs)

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        if "max_new_tokens" in given.names and not self.enable_prompt_rewrite:
            yield f"max_new_tokens has no effect, since the {UPSAMPLER} is off"

    def _references(self, given: Given) -> tuple[Picture, ...]:
        """Several are cut to whole tokens. The encoder pads a lone one, unless it must lie where a canvas does."""
        first, *others = given.pictures
        side = given.token_side
        is_canvas = given.canvas is not None
        if others:
            return in_whole_tokens(first, side, is_canvas), *(in_whole_tokens(each, side, False) for each in others)
        size = lone_size(first, side)
        return (Picture.of(opaque(first), with_margins(size, side) if is_canvas else size),)


class Flux3DistilledSettings(Flux3Settings):
    """The inputs of `Flux3DistilledAutoBlocks`, which has no guidance."""

    num_inference_steps: Steps = 16
    guidance_scale: Scale = 1.0

    @property
    def guided(self) -> bool:
        return False

    def idle_settings(self, given: Given) -> set[str]:
        return {"negative_prompt"}

    def check(self, given: Given) -> None:
        if (self.negative_prompt or "").strip():
            raise RequestError("this checkpoint is distilled, so it takes no negative_prompt", param="negative_prompt")
        super().check(given)

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        if "guidance_scale" in given.names and self.guidance_scale > 1:
            yield "guidance_scale has no effect, since this checkpoint is distilled"
