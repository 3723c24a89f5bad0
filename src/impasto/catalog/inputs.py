"""A request's pictures, at the sizes that a model reads them. Scaling happens here, so it never holds a device."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt

import numpy as np
from PIL import Image

from impasto.catalog.checkpoint import Checkpoint
from impasto.request import InputVideo, Sound

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Given:
    """What a family's hooks see besides the settings: the checkpoint, and what came with the request."""

    checkpoint: Checkpoint
    token_side: int
    names: frozenset[str] = frozenset()  # of the settings that the request itself gave
    pictures: Sequence[Image.Image] = ()  # that the model reads as references: RGB or RGBA
    mask: Image.Image | None = None  # white where the first picture may change
    voices: Sequence[Sound] = ()
    max_pixels: int | None = None  # the operator's limit for one picture
    control: Image.Image | None = None
    video: InputVideo | None = None
    canvas: Image.Image | None = None  # that the sample starts from. For an editor it is the first picture too
    videos: Sequence[InputVideo] = ()  # that the model reads as references, and does not start from
    mask_video: InputVideo | None = None


@dataclass(frozen=True)
class Picture:
    """An input picture. Its repr stands for its pixels, so it can be part of a cache's key."""

    image: Image.Image = field(repr=False)
    digest: str

    @classmethod
    def of(cls, image: Image.Image, size: Size | None = None) -> "Picture":
        scaled = image.resize(size or image.size, Image.Resampling.LANCZOS)
        return cls(scaled, f"{scaled.size}{hashlib.sha256(scaled.tobytes()).hexdigest()}")


@dataclass(frozen=True)
class Footage:
    """The frames of an input video. Like a `Picture`, it can be part of a cache's key."""

    frames: np.ndarray = field(repr=False, compare=False)  # uint8 (frames, height, width, 3)
    digest: str
    sound: Sound | None = field(default=None, repr=False, compare=False)  # where the model hears it; not in the digest

    @classmethod
    def of(cls, frames: np.ndarray) -> "Footage":
        digest = hashlib.sha256()
        for frame in frames:  # one at a time, since an outline's frames hold no memory until they are copied
            digest.update(np.ascontiguousarray(frame).data)
        return cls(frames, f"{frames.shape}{digest.hexdigest()}")


@dataclass(frozen=True)
class Inputs:
    """A request's pictures and voices, as the model reads them."""

    references: tuple[Picture, ...] = ()  # for the VAE
    vision_inputs: tuple[Picture, ...] = ()  # for a vision encoder
    canvas: Picture | None = None  # that the sample starts from, and keeps outside the mask; at the size that is drawn
    mask: Image.Image | None = None
    voices: tuple[Sound, ...] = ()
    control: Picture | None = None  # at the output's size
    footage: Footage | None = None  # at the output's size and length
    clips: tuple[Footage, ...] = ()  # the reference videos
    mask_footage: Footage | None = None  # a mask for each frame of `footage`

    @property
    def sounds(self) -> list[Sound]:
        """The voices, and the sound of any reference video."""
        return [*self.voices, *(clip.sound for clip in self.clips if clip.sound)]

    def vision_tokens(self, side: int) -> int:
        """What a vision encoder makes of the pictures, if a token of it has this many pixels along one side."""
        return sum(picture.image.width * picture.image.height for picture in self.vision_inputs) // side**2


def opaque(image: Image.Image) -> Image.Image:
    """The picture as it looks on a white page."""
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def sides_for(image: Image.Image, area: int) -> tuple[float, float]:
    """The width and height that have the picture's shape and this area."""
    ratio = image.width / image.height
    width = sqrt(area * ratio)
    return width, width / ratio


def nearest_size(image: Image.Image, area: int, multiple: int = 32) -> Size:
    """`sides_for`, rounded to a grid."""
    width, height = (max(1, round(side / multiple)) * multiple for side in sides_for(image, area))
    return width, height
