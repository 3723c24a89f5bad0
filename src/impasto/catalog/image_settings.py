"""The settings and rules of each family that makes pictures."""

from collections.abc import Iterator
from math import ceil, prod, sqrt
from typing import Annotated, ClassVar

from PIL import Image
from pydantic import Field, NonNegativeInt

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size, opaque, sides_for
from impasto.catalog.settings import FlowSettings, Prompt, Scale, Share, Shift, Steps
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError

Resolution = Annotated[int, Field(ge=32, le=2048)]  # the side of a square with the wanted area


class TrueCfgSettings(FlowSettings):
    """For models whose pipelines guide only with a negative prompt. Here, to ask for a scale is enough."""

    rounds_size_down = True
    cfg_scale_name = "true_cfg_scale"
    blank_prompt: ClassVar[str] = ""

    @property
    def guided(self) -> bool:
        return getattr(self, self.cfg_scale_name) > 1 and self.negative_prompt is not None

    def _adapt(self, given: Given) -> None:
        is_asked = self.model_fields_set & {"true_cfg_scale", "negative_prompt_2"}
        if is_asked and self.negative_prompt is None and getattr(self, self.cfg_scale_name) > 1:
            vars(self)["negative_prompt"] = self.blank_prompt  # derived, so it does not count as set


class QwenSettings(TrueCfgSettings):
    blank_prompt = " "  # as on its model cards

    true_cfg_scale: Scale = 4.0
    max_sequence_length: int = Field(default=512, ge=1, le=1024)


class QwenEditSettings(QwenSettings):
    takes_mask = True

    max_sequence_length: int = Field(default=1024, ge=1, le=1024)
    input_resolution: Resolution = 1024

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def _size_from_pictures(self, given: Given) -> Size:
        return nearest_size(given.pictures[0 if given.mask else -1], self.input_resolution**2)

    def _scale(self, given: Given) -> Inputs:
        references = self._at_resolution(given, self.input_resolution)
        return Inputs(references, glimpses=references)

    def _at_resolution(self, given: Given, side: int) -> tuple[Picture, ...]:
        return tuple(Picture.of(opaque(picture), nearest_size(picture, side**2)) for picture in given.pictures)


class QwenEditPlusSettings(QwenEditSettings):
    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, MAX_PICTURES + 1)

    def _scale(self, given: Given) -> Inputs:
        side = self.input_resolution
        return Inputs(self._at_resolution(given, side), self._at_resolution(given, min(side, 384)))


class QwenLayeredSettings(QwenSettings):
    transparent = True

    layers: int = Field(default=4, ge=1, le=10)
    resolution: Resolution = 640
    cfg_normalize: bool = False
    use_en_prompt: bool = False

    @property
    def latent_frames(self) -> int:
        """The first is the whole picture again."""
        return self.layers + 1

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def _size_from_pictures(self, given: Given) -> Size:
        if "resolution" in given.names and given.names & {"width", "height"}:
            raise RequestError("resolution sets the size, so give one or the other")
        return nearest_size(given.pictures[0], self.resolution**2)

    def _scale(self, given: Given) -> Inputs:
        references = (Picture.of(given.pictures[0].convert("RGBA"), (self.width, self.height)),)
        return Inputs(references, glimpses=references)


class ZImageSettings(FlowSettings):
    guidance_scale: Scale = 5.0
    cfg_normalization: Scale = 0.0
    cfg_truncation: Scale = 1.0
    flow_shift: Shift | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 0


class Flux1Settings(TrueCfgSettings):
    num_inference_steps: Steps = 28
    guidance_scale: Scale = 3.5  # an input of the network, where it has one
    true_cfg_scale: Scale = 1.0
    prompt_2: Prompt | None = None
    negative_prompt_2: Prompt | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=512)

    def idle_guidance(self, given: Given) -> Iterator[str]:
        yield from super().idle_guidance(given)
        is_asked = "guidance_scale" in given.names and self.guidance_scale not in (0, 1)
        if is_asked and not given.checkpoint.config("transformer").get("guidance_embeds"):
            yield "guidance_scale has no effect, since this checkpoint has no input for it; true_cfg_scale guides it"


class CfgSettings(FlowSettings):
    guidance_scale: Scale

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1


class Flux2Settings(CfgSettings):
    rounds_size_down = True
    takes_mask = True
    max_aspect_ratio = 8

    guidance_scale: Scale = 4.0
    max_sequence_length: int = Field(default=512, ge=1, le=1024)
    text_encoder_out_layers: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (10, 20, 30)

    _distilled: bool = True  # then guidance is an input of the network, or absent

    @property
    def guided(self) -> bool:
        return super().guided and not self._distilled

    def idle_guidance(self, given: Given) -> Iterator[str]:
        if not self._distilled:
            yield from super().idle_guidance(given)
        elif "guidance_scale" in given.names and self.guidance_scale not in (0, 1) and not self._embeds_scale(given):
            yield "guidance_scale has no effect, since this checkpoint is distilled"

    def _embeds_scale(self, given: Given) -> bool:
        return bool(given.checkpoint.config("transformer").get("guidance_embeds", True))

    @classmethod
    def deepest_layer(cls) -> int:
        """The encoder is loaded no further."""
        return max(cls.model_fields["text_encoder_out_layers"].default)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(MAX_PICTURES + 1)

    def _adapt(self, given: Given) -> None:
        if self._distilled and (self.negative_prompt or "").strip():
            raise RequestError("this checkpoint is distilled, so it takes no negative_prompt")
        if max(self.text_encoder_out_layers) > self.deepest_layer():
            raise RequestError(f"text_encoder_out_layers must be at most {self.deepest_layer()}")

    def _size_from_pictures(self, given: Given) -> Size:
        return _within_a_megapixel(given.pictures[0])

    def _scale(self, given: Given) -> Inputs:
        references = []
        for picture in given.pictures:
            if min(picture.size) < 64:
                raise RequestError(f"an input image must be at least 64x64 (got {picture.width}x{picture.height})")
            scaled = opaque(picture).resize(_within_a_megapixel(picture), Image.Resampling.LANCZOS)
            width, height = (side // given.token_side * given.token_side for side in scaled.size)
            left, top = (scaled.width - width) // 2, (scaled.height - height) // 2
            references.append(Picture.of(scaled.crop((left, top, left + width, top + height))))
        return Inputs(tuple(references))


def _within_a_megapixel(picture: Image.Image) -> Size:
    scale = min(1.0, sqrt(1024 * 1024 / (picture.width * picture.height)))
    return int(picture.width * scale), int(picture.height * scale)


class Flux2KleinSettings(Flux2Settings):
    text_encoder_out_layers: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (9, 18, 27)

    def _adapt(self, given: Given) -> None:
        self._distilled = given.checkpoint.is_distilled
        super()._adapt(given)


class Sd3Settings(CfgSettings):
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
    flow_shift: Shift | None = None
    mu: float | None = Field(default=None, ge=-10, le=10)

    def idle_guidance(self, given: Given) -> Iterator[str]:
        yield from super().idle_guidance(given)
        if "skip_layer_guidance_scale" in given.names and not self.skip_guidance_layers:
            yield "skip_layer_guidance_scale has no effect without skip_guidance_layers"
        for name in sorted(given.names & {"prompt_3", "negative_prompt_3"}):
            if "text_encoder_3" not in given.checkpoint.components():
                yield f"{name} has no effect, since this checkpoint has no third text encoder"

    def _adapt(self, given: Given) -> None:
        config = given.checkpoint.config("transformer")
        if max(self.height, self.width) > (most := config["pos_embed_max_size"] * given.token_side):
            raise RequestError(f"this model has positions for at most {most}x{most} (got {self.width}x{self.height})")
        if max(self.skip_guidance_layers or [0]) >= config["num_layers"]:
            raise RequestError(f"skip_guidance_layers must be below {config['num_layers']}, the number of blocks")
        if self.clip_skip >= (depth := given.checkpoint.config("text_encoder")["num_hidden_layers"]):
            raise RequestError(f"clip_skip must be below {depth}")


class OvisSettings(CfgSettings):
    rounds_size_down = True

    guidance_scale: Scale = 5.0
    max_sequence_length: int = Field(default=256, ge=1, le=256)


class LongCatBaseSettings(CfgSettings):
    rounds_size_down = True

    guidance_scale: Scale = 4.5


class LongCatSettings(LongCatBaseSettings):
    enable_cfg_renorm: bool = True
    cfg_renorm_min: Share = 0.0
    enable_prompt_rewrite: bool = True


class LongCatEditSettings(LongCatBaseSettings):
    takes_mask = True

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 2)

    def _size_from_pictures(self, given: Given) -> Size:
        width, height = (ceil(side / 16) * 16 for side in sides_for(given.pictures[0], 1024 * 1024))
        return width, height

    def _scale(self, given: Given) -> Inputs:
        size = (self.width, self.height)
        width, height = size if self.model_fields_set & {"width", "height"} else self._size_from_pictures(given)
        scaled = opaque(given.pictures[0]).resize((width, height), Image.Resampling.LANCZOS)
        return Inputs((Picture.of(scaled, size),), (Picture.of(scaled, (width // 2, height // 2)),))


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
        """On the grid, and within `max_pixels`."""
        return self._drawn_size

    @property
    def guides_by_pictures(self) -> bool:
        return self.guided and self.image_guidance_scale > 1 and bool(self.inputs.references)

    def idle_guidance(self, given: Given) -> Iterator[str]:
        yield from super().idle_guidance(given)
        if (
            "image_guidance_scale" in given.names
            and self.image_guidance_scale not in (0, 1)
            and not self.guides_by_pictures
        ):
            yield "image_guidance_scale has no effect: it needs an input image, and a value above 1"

    @property
    def rows(self) -> int:
        return len(self.prompts) + self.guides_by_pictures

    def tokens(self, side: int) -> int:
        references = sum(prod(picture.image.size) for picture in self.inputs.references)
        return (prod(self.drawn_size) * self.rows + references * (1 + self.guides_by_pictures)) // side**2

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(6)

    def _adapt(self, given: Given) -> None:
        if self.cfg_range[0] > self.cfg_range[1]:
            raise RequestError("cfg_range must be a start and then a later end")
        if (
            "image_guidance_scale" in given.names
            and given.pictures
            and self.image_guidance_scale > 1
            and not self.guided
        ):
            raise RequestError("image_guidance_scale needs a guidance_scale above 1")

    def _size_from_pictures(self, given: Given) -> Size | None:
        return self._input_size(given.pictures[0], given) if self.align_res and len(given.pictures) == 1 else None

    def _fit_to_grid(self, given: Given) -> None:
        self._drawn_size = self._shrunk((self.width, self.height), 1.0, "the size", given)

    def _scale(self, given: Given) -> Inputs:
        return Inputs(tuple(Picture.of(opaque(each), self._input_size(each, given)) for each in given.pictures))

    def _input_size(self, picture: Image.Image, given: Given) -> Size:
        return self._shrunk(picture.size, self.max_input_image_side_length / max(picture.size), "an input image", given)

    def _shrunk(self, size: Size, at_most: float, what: str, given: Given) -> Size:
        scale, side = min(1.0, at_most, sqrt(self.max_pixels / prod(size))), given.token_side
        width, height = (int(length * scale) // side * side for length in size)
        if not width or not height:
            raise RequestError(
                f"{what} must be at least {side}x{side}, also within max_pixels (got {size[0]}x{size[1]})"
            )
        return width, height
