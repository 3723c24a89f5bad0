"""The settings and rules of Wan VACE."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, TypeVar

from PIL import Image
from pydantic import BeforeValidator, Field, PlainSerializer

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size, opaque
from impasto.catalog.pipeline import size_within
from impasto.catalog.samplers import one_or_more
from impasto.catalog.settings import Extent
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError
from impasto.families.wan.settings import WanClipSettings

T = TypeVar("T")

_STOCK_LAYERS = range(0, 40, 5)  # the class's default


def _as_in_stock(scales: tuple[float, ...]) -> float | list[float]:
    return scales[0] if len(scales) == 1 else list(scales)


HintScale = Annotated[float, Field(ge=-1000, le=1000)]
Scales = Annotated[tuple[HintScale, ...], BeforeValidator(one_or_more), PlainSerializer(_as_in_stock)]
FrameIndices = Annotated[tuple[int, ...], BeforeValidator(one_or_more)]


class VaceSettings(WanClipSettings):
    """The arguments of `WanVACEPipeline`. A picture is a reference, unless `frame_indices` makes it a keyframe."""

    aliases: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("frame_rate", "target_fps"), "fps"),
        **dict.fromkeys(("video_length", "frames"), "num_frames"),
        "vace_context_scale": "conditioning_scale",
    }
    takes_mask = True
    video_is_control = True

    conditioning_scale: Scales = (1.0,)  # for all control blocks, or for each
    frame_indices: FrameIndices = ()  # which frames of the clip the last pictures are; -1 is its end
    max_sequence_length: int = Field(default=512, ge=1, le=2048)

    @property
    def keyframes(self) -> dict[int, Picture]:
        """The pictures that are frames of the clip, by their place in it."""
        return dict(zip(self.frame_indices, self._by_role(self.inputs.references)[1], strict=True))

    @property
    def references(self) -> Sequence[Picture]:
        """The other pictures. Each is a latent frame before the clip's, which is denoised and never shown."""
        return self._by_role(self.inputs.references)[0]

    @property
    def denoised_frames(self) -> int:
        return len(self.references) + self.latent_frames

    def picture_tokens(self, side: int) -> int:
        return self.height * self.width * self.denoised_frames // side**2 * self.rows

    @property
    def extent(self) -> Extent:
        """The VAE encodes a whole clip for every request, be it a blank one."""
        pixels = self.width * self.height
        return Extent(pixels, self.frames_made, pixels, self.frames_made)

    @classmethod
    def takes_video(cls, checkpoint: Checkpoint) -> bool:
        return True

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(MAX_PICTURES + 1)

    def size_from_pictures(self, given: Given) -> Size:
        if given.video is not None:  # which has given its own
            return self.width, self.height
        references, keyframes = self._by_role(given.pictures)
        return nearest_size((keyframes or references)[0], self.height * self.width, given.token_side)

    def check(self, given: Given) -> None:
        super().check(given)
        blocks = len(given.checkpoint.config("transformer").get("vace_layers", _STOCK_LAYERS))
        if (scales := len(self.conditioning_scale)) not in (1, blocks):
            raise RequestError(
                f"conditioning_scale must be one number, or one for each of the {blocks} VACE layers (got {scales})",
                param="conditioning_scale",
            )
        if problem := self._keyframe_problem(len(given.pictures)):
            raise RequestError(f"frame_indices {problem}", param="frame_indices")

    def _keyframe_problem(self, pictures: int) -> str | None:
        indices = self.frame_indices
        frames = self.frames_made
        if len(indices) > pictures:
            return f"needs an input image for each frame that it names: {len(indices)} (got {pictures})"
        if outside := [index for index in indices if not -frames <= index < frames]:
            return f"has {outside[0]!s:.30}, and the clip's frames are 0 to {frames - 1}"
        if len({index % frames for index in indices}) < len(indices):
            return f"names a frame twice, in a clip of {frames}"
        return None

    def scale_inputs(self, given: Given) -> Inputs:
        references, keyframes = self._by_role(given.pictures)
        scaled = [_reference(each, given) for each in references]
        scaled += [Picture.of(opaque(each), (self.width, self.height)) for each in keyframes]
        return Inputs(tuple(scaled))

    def _by_role(self, pictures: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The references, and the keyframes."""
        count = max(0, len(pictures) - len(self.frame_indices))
        return pictures[:count], pictures[count:]


def _reference(picture: Image.Image, given: Given) -> Picture:
    """The picture in whole latents. As in stock, the encoder then fits it to the clip in floating point."""
    zoom = given.token_side // 2
    width, height = (max(1, side // zoom) * zoom for side in size_within(picture, given.max_pixels))
    return Picture.of(opaque(picture), (width, height))
