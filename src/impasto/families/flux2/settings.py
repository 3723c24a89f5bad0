"""The settings and rules of FLUX.2."""

from collections.abc import Iterator
from typing import Self

from PIL import Image
from pydantic import Field, NonNegativeInt

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.reference_sizes import in_whole_tokens, within_a_megapixel
from impasto.catalog.settings import Scale
from impasto.catalog.settings_kinds import CfgSettings
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError


class Flux2Settings(CfgSettings):
    rounds_size_down = True
    max_aspect_ratio = 8
    read_by_vllm_omni = frozenset({"caption_upsample_temperature"})

    guidance_scale: Scale = 4.0
    max_sequence_length: int = Field(default=512, ge=1, le=1024)
    text_encoder_out_layers: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (10, 20, 30)

    _distilled: bool = True  # then guidance is an input of the network, or absent

    @property
    def guided(self) -> bool:
        return super().guided and not self._distilled

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length

    def find_warnings(self, given: Given) -> Iterator[str]:
        if not self._distilled:
            yield from super().find_warnings(given)
        elif "guidance_scale" in given.names and self.guidance_scale not in (0, 1) and not self._embeds_scale(given):
            yield "guidance_scale has no effect, since this checkpoint is distilled"

    def _embeds_scale(self, given: Given) -> bool:
        return bool(given.checkpoint.config("transformer").get("guidance_embeds", True))

    @classmethod
    def deepest_layer(cls) -> int:
        """The last layer of the text encoder that is loaded."""
        return max(cls.model_fields["text_encoder_out_layers"].default)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(MAX_PICTURES + 1)

    @classmethod
    def is_distilled(cls, checkpoint: Checkpoint) -> bool:
        return True

    def check(self, given: Given) -> None:
        if self.is_distilled(given.checkpoint) and (self.negative_prompt or "").strip():
            raise RequestError("this checkpoint is distilled, so it takes no negative_prompt", param="negative_prompt")
        if max(self.text_encoder_out_layers) > self.deepest_layer():
            raise RequestError(
                f"text_encoder_out_layers must be at most {self.deepest_layer()}", param="text_encoder_out_layers"
            )

    def adapt(self, given: Given) -> Self:
        return self.derive(_distilled=self.is_distilled(given.checkpoint))

    def size_from_pictures(self, given: Given) -> Size:
        return within_a_megapixel(given.pictures[0])

    def scale_inputs(self, given: Given) -> Inputs:
        references = []
        for index, picture in enumerate(given.pictures):
            if min(picture.size) < 64:
                raise RequestError(
                    f"an input image must be at least 64x64 (got {picture.width}x{picture.height})", param="image"
                )
            references.append(in_whole_tokens(picture, given.token_side, index == 0 and given.canvas is not None))
        return Inputs(tuple(references))

    def scale_canvas(self, picture: Image.Image) -> Picture:
        """In two passes, as in stock, unless the output has room for more than the first would leave."""
        width, height = within_a_megapixel(picture)
        if self.width <= width and self.height <= height:
            picture = opaque(picture).resize((width, height), Image.Resampling.LANCZOS)
        return super().scale_canvas(picture)


class Flux2KleinSettings(Flux2Settings):
    read_by_vllm_omni = frozenset({"padding_mask_crop"})

    text_encoder_out_layers: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (9, 18, 27)

    def idle_settings(self, given: Given) -> set[str]:
        return {"negative_prompt"} if self.is_distilled(given.checkpoint) else set()

    @classmethod
    def is_distilled(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_distilled
