"""Requests that start from a picture or a video, and the stock pipelines that do the same."""

import inspect
from dataclasses import dataclass, field

import diffusers
import numpy as np
from PIL import Image, ImageDraw

from tests.support.requests import plain_request, sample_picture
from tests.support.stock import Stock


@dataclass
class ArrayVideo:
    """An `InputVideo` that holds its frames, and notes what is asked of it."""

    array: np.ndarray
    fps: float | None = None
    reads: list = field(default_factory=list)

    @property
    def size(self):
        return self.array.shape[2], self.array.shape[1]

    @property
    def frame_count(self):
        return len(self.array)

    def frames(self, count, size):
        self.reads.append((count, size))
        if not any(self.array.strides):
            return np.broadcast_to(np.uint8(0), (count, size[1], size[0], 3))
        return np.stack([Image.fromarray(each).resize(size, Image.Resampling.LANCZOS) for each in self.array[:count]])


def sample_video(count=9, size=(100, 70), seed=0):
    return ArrayVideo(np.stack([sample_picture(seed + index, size) for index in range(count)]))


def outlined_video(count, size, fps=None):
    """A video of any size that holds no memory."""
    return ArrayVideo(np.broadcast_to(np.uint8(0), (count, size[1], size[0], 3)), fps)


def sample_mask(size):
    """An ellipse, whose edge cuts through latents and tokens at every offset."""
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((size[0] // 9, size[1] // 7, size[0] * 2 // 3, size[1] * 5 // 6), fill=255)
    return mask


def canvas_request(family, masked=False, size=(100, 70), **changes):
    """A family's small request, from a picture that must be scaled; or for Wan, from a video."""
    if family.startswith("wan"):
        return plain_request(family, pictures=[], video=sample_video(size=size)) | changes
    picture = sample_picture(3, size, "RGBA" if family == "qwen-layered" else "RGB")
    return plain_request(family, pictures=[picture], mask=sample_mask(size) if masked else None) | changes


class StockVariant(Stock):
    """Another of diffusers' pipelines, on the components of a stock one."""

    def __init__(self, stock, name, **replaced):
        kind = getattr(diffusers, name)
        taken = inspect.signature(kind).parameters
        parts = {**stock.pipe.config, **stock.pipe.components, **replaced}
        self.pipe = kind(**{key: part for key, part in parts.items() if key in taken})
        self.pipe.set_progress_bar_config(disable=True)

    def call(self, prompt, seed, output_type, mask=None, video=None, **settings):
        if mask is not None:
            settings["mask_image"] = mask
        if video is not None:
            settings["video"] = [Image.fromarray(frame) for frame in video.array[: settings.pop("num_frames")]]
        return super().call(prompt, seed, output_type, **settings)
