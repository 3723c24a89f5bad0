"""A video that a request brings: a file, an animated WebP, or frames that are in memory."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from impasto.catalog.inputs import Size, opaque
from impasto.errors import RequestError
from impasto.media import picture_headers, video_files
from impasto.media.containers import is_video
from impasto.media.deferred_pictures import Shelf
from impasto.media.pictures import file_bytes, read_header, read_picture
from impasto.media.sounds import longest_stereo, read_stereo, voice_reading_bytes
from impasto.media.video_files import VideoHeader, VideoProblem
from impasto.request import Sound

_WEBP_FRAME = re.compile(rb"ANMF.{16}(.{3})", re.DOTALL)  # and how long it is shown


@dataclass(frozen=True)
class Video:
    """An `InputVideo`. It holds no pixels: each frame is decoded and scaled before the next."""

    header: VideoHeader
    name: str
    param: str | None
    read: Callable[[], Iterator[Image.Image]] | None = field(repr=False)  # None for an outline
    shelf: Shelf = field(default_factory=Shelf)
    file: bytes = field(default=b"", repr=False)  # for its sound
    scratch: list[int] = field(default_factory=list, repr=False)  # an outline adds the memory that its sound would take

    @property
    def size(self) -> Size:
        return self.header.size

    @property
    def frame_count(self) -> int:
        return self.header.frame_count

    @property
    def fps(self) -> float | None:
        return self.header.fps

    def outline(self, scratch: list[int] | None = None) -> "Video":
        """The same, with black frames and silence that take no memory."""
        return replace(self, read=None, scratch=[] if scratch is None else scratch)

    def sound(self, rate: int, seconds: float) -> Sound | None:
        if not self.header.has_sound:
            return None
        if self.read is None:
            self.scratch.append(voice_reading_bytes(self.file))
            return longest_stereo(rate, seconds)
        sound = read_stereo(self.file, f"the sound of {self.name}", self.param, rate, seconds)
        return sound if sound.samples.size else None

    def frames(self, count: int, size: Size) -> np.ndarray:
        return self.frames_at(range(count), size)

    def frames_at(self, numbers: Sequence[int], size: Size) -> np.ndarray:
        shape = (len(numbers), size[1], size[0], 3)
        if self.read is None:
            return np.broadcast_to(np.uint8(0), shape)
        frames = np.empty(shape, np.uint8)
        count = numbers[-1] + 1 if numbers else 0
        found = 0
        with _refusing(self.name, self.param):
            for picture in islice(self.read(), count):
                if not self.shelf.is_wanted:
                    raise CancelledError
                places = slice(bisect_left(numbers, found), bisect_right(numbers, found))
                if places.start < places.stop:
                    frames[places] = np.asarray(opaque(picture).resize(size, Image.Resampling.LANCZOS))
                found += 1
            if found < count:
                raise VideoProblem(f"has only {found} frames that can be decoded, and {count} are needed")
        return frames


def read_video(source: Any, name: str = "video", param: str | None = None) -> Video:
    """From a file's bytes or its path; or from frames: a list of pictures, or uint8 (frames, height, width, 3)."""
    source = file_bytes(source)
    with _refusing(name, param):
        if not isinstance(source, bytes):
            return _from_frames(source, name, param)
        if _is_webp(source):
            return _from_webp(source, name, param)
        read = partial(video_files.read_frames, source)
        return Video(video_files.read_header(source), name, param, read, file=source)


def is_whole_video(source: Any) -> bool:
    """Whether an item of a list is a video of its own, and not one frame."""
    if isinstance(source, list | tuple | np.ndarray):
        return not isinstance(source, np.ndarray) or source.ndim == 4
    file = file_bytes(source)
    return isinstance(file, bytes) and is_video(file)


def video_opening_bytes(file: bytes, name: str = "video", param: str | None = None) -> int:
    """The most memory that `read_video` takes."""
    with _refusing(name, param):
        return picture_headers.opening_bytes(file) if _is_webp(file) else video_files.opening_bytes(file)


@contextmanager
def _refusing(name: str, param: str | None) -> Iterator[None]:
    try:
        yield
    except VideoProblem as problem:
        raise RequestError(f"{name} {problem}", param=param) from None


def _is_webp(file: bytes) -> bool:
    """FFmpeg cannot read an animated one, which is how ComfyUI saves clips."""
    return file[:4] == b"RIFF" and file[8:12] == b"WEBP"


def _from_webp(file: bytes, name: str, param: str | None) -> Video:
    still = read_header(file, name, param)
    frame_count = getattr(picture_headers.open_picture(file), "n_frames", 1)
    first_frame = _WEBP_FRAME.search(file)
    milliseconds = int.from_bytes(first_frame[1], "little") if first_frame else 0

    def read() -> Iterator[Image.Image]:
        for frame in ImageSequence.Iterator(picture_headers.open_picture(file)):
            yield read_picture(frame, name, param)

    fps = 1000 / milliseconds if milliseconds else None
    return Video(VideoHeader(still.size, frame_count, fps, still.reading_bytes), name, param, read)


def _from_frames(source: Any, name: str, param: str | None) -> Video:
    frames: Sequence[Any] = source
    is_clip = isinstance(source, list | tuple) or (isinstance(source, np.ndarray) and source.ndim == 4)
    if not is_clip or not len(frames):
        raise VideoProblem(
            "must be a path, a file's bytes, a list of pictures or a uint8 array (frames, height, width, 3)"
        )

    def read() -> Iterator[Image.Image]:
        return (read_picture(frame, f"frame {number} of {name}", param) for number, frame in enumerate(frames, 1))

    return Video(VideoHeader(next(read()).size, len(frames), fps=None), name, param, read)
