"""Scales MiniMax-H3's keyframes and references, as its stock pipeline does."""

from dataclasses import dataclass, replace
from math import floor
from typing import Self

import numpy as np
from PIL import Image

from impasto.catalog.checkpoint import INDEX
from impasto.catalog.inputs import Footage, Given, Inputs, Picture, Size, opaque
from impasto.errors import RequestError
from impasto.request import InputVideo, Sound, Voice

FPS = 24
MAX_ASPECT_RATIO = 4
FRAMES_PER_GLIMPSE = 12  # the text encoder sees two frames of each second, and needs two at least


@dataclass(frozen=True)
class Sizes:
    """The sizes that a checkpoint works at. Its index may give others."""

    side: int  # of a token
    canvas_short_edge: int = 768
    canvas_max_pixels: int = 768 * 1344
    reference_image_short_edge: int = 2048

    @classmethod
    def of(cls, given: Given) -> Self:
        index = given.checkpoint.read(INDEX)
        names = ("canvas_short_edge", "canvas_max_pixels", "reference_image_short_edge")
        return cls(given.token_side, **{name: index[name] for name in names if name in index})

    def canvas(self, ratio: float, short_edge: int | None = None) -> Size:
        """The size of a clip whose width is `ratio` times its height."""
        edge = short_edge or self.canvas_short_edge
        width, height = (edge * ratio, edge) if ratio >= 1 else (edge, edge / ratio)
        scale = min(1.0, (self.canvas_max_pixels / (width * height)) ** 0.5)
        return self._on_grid(width * scale, height * scale)

    def reference(self, picture: Image.Image) -> Size:
        scale = self.reference_image_short_edge / min(picture.size)
        return self._on_grid(picture.width * scale, picture.height * scale)

    def _on_grid(self, width: float, height: float) -> Size:
        return max(1, round(width / self.side)) * self.side, max(1, round(height / self.side)) * self.side


def keyframes(pictures: list[Image.Image], size: Size) -> Inputs:
    """The first picture is stretched to the clip's size, and a second is cut to its shape."""
    first, *others = map(opaque, pictures)
    return Inputs((Picture.of(first, size), *(Picture.of(_covering(other, size)) for other in others)))


def references(given: Given, frames: int) -> Inputs:
    """Each reference at a size of its own. Videos and recordings are cut to the output's length."""
    sizes = Sizes.of(given)
    rate = given.checkpoint.config("audio_vae")["sampling_rate"]
    pictures = tuple(Picture.of(opaque(picture), sizes.reference(picture)) for picture in given.pictures)
    clips = tuple(_clip(video, frames, sizes, rate) for video in given.videos)
    return Inputs(pictures, clips=clips, voices=tuple(_stereo(voice, rate, frames / FPS) for voice in given.voices))


def _covering(picture: Image.Image, size: Size) -> Image.Image:
    width, height = size
    scale = max(width / picture.width, height / picture.height)
    cover = max(width, round(picture.width * scale)), max(height, round(picture.height * scale))
    left = (cover[0] - width) // 2
    top = (cover[1] - height) // 2
    return picture.resize(cover, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))


def _clip(video: InputVideo, most_frames: int, sizes: Sizes, rate: int) -> Footage:
    """The video at the model's frame rate, which repeats or drops frames, with any sound."""
    width, height = video.size
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"a reference video is {width}x{height}; one side may be at most {MAX_ASPECT_RATIO} times the other",
            param="video",
        )
    stretch = FPS / (video.fps or FPS)
    count = min(floor(video.frame_count * stretch + 0.5), most_frames)
    if count <= FRAMES_PER_GLIMPSE:
        raise RequestError(
            f"a reference video lasts {count / FPS:.2f} s, and must last over {FRAMES_PER_GLIMPSE / FPS:g} s",
            param="video",
        )
    starts = np.floor(np.arange(video.frame_count) * stretch + 0.5)
    shown = np.searchsorted(starts, np.arange(count), side="right") - 1
    footage = Footage.of(video.frames_at(shown.tolist(), sizes.canvas(width / height)))
    return replace(footage, sound=video.sound(rate, most_frames / FPS))


def _stereo(voice: Sound, rate: int, seconds: float) -> Sound:
    assert isinstance(voice, Voice), "a recording comes from read_voice"
    sound = voice.in_stereo(rate, seconds)
    if not sound.samples.size:
        raise RequestError("an audio reference is empty", param="audio")
    return sound
