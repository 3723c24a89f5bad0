"""Requests that start from a picture or a video, and the stock pipelines that do the same."""

import inspect
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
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


def normalised_mean(vae, pixels):
    """The latents of pixels, from a stock VAE."""
    with torch.no_grad():
        mean = vae.encode(pixels).latent_dist.mode()
    if hasattr(vae, "bn"):
        norm = vae.bn
        patches = F.batch_norm(F.pixel_unshuffle(mean, 2), norm.running_mean, norm.running_var, eps=norm.eps)
        return F.pixel_shuffle(patches, 2)
    if "latents_mean" in vae.config and vae.config.latents_mean:
        centre, spread = torch.tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, 1, -1, 1, 1, 1)
        return (mean - centre) / spread
    return (mean - vae.config.shift_factor) * vae.config.scaling_factor


def pixels_at(picture, size):
    levels = np.array(picture.resize(size, Image.Resampling.LANCZOS))
    return torch.tensor(levels).permute(2, 0, 1)[None] / 127.5 - 1


@contextmanager
def steered(scheduler, canvas, first_step, may_change=None):
    """Makes a stock pipeline pass over its first steps, go on from the noised canvas, and keep it outside the mask."""
    step = scheduler.step
    seen = []

    def steered_step(velocity, timestep, latents, **options):
        seen.append(latents)
        done = len(seen)
        sigma = scheduler.sigmas[done] if done < len(scheduler.timesteps) else 0
        kept = sigma * seen[0] + (1 - sigma) * canvas
        if done <= first_step:
            scheduler.set_begin_index(done)
            return (kept,)
        (moved,) = step(velocity, timestep, latents, **options)
        return (moved if may_change is None else may_change * moved + (1 - may_change) * kept,)

    with patch.object(scheduler, "step", steered_step):
        yield
