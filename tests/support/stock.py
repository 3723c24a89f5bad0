"""The reference for every picture: an untouched diffusers pipeline."""

import base64
import inspect
import io
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import av
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from impasto.media.videos import encode_video
from tests.support.families import collected

diffusers.utils.logging.disable_progress_bar()
transformers.utils.logging.disable_progress_bar()


def _working_size(pipe, settings, takes_size):
    """The editors' working size is a constant, a megapixel, which we make a setting. Most tests need it smaller."""
    module = inspect.getmodule(pipe)
    original = getattr(module, "calculate_dimensions", None)
    if side := settings.pop("input_resolution", None):
        return patch.object(module, "calculate_dimensions", lambda area, ratio: original(min(area, side**2), ratio))
    if original and not takes_size and "height" in settings:
        size = settings.pop("width"), settings.pop("height")
        return patch.object(module, "calculate_dimensions", lambda *_: size)
    return nullcontext()


# By the pipeline's class, where its arguments differ from our settings: a function of the pipeline and the keywords
# `prompt`, `generator`, `output_type`, `pictures` and the settings. Item 0 of its result is the batch of outputs.
STOCK_CALLS = collected("STOCK_CALLS")


def _load(folder, dtype):
    if not Path(folder, "model_index.json").is_file():
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipe.load_components(dtype=dtype, local_files_only=True)
        return pipe
    index = diffusers.DiffusionPipeline.load_config(folder)
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, local_files_only=True, **absent)


class Stock:
    def __init__(self, folder, dtype=torch.float32):
        self.pipe = _load(folder, dtype)
        self.pipe.set_progress_bar_config(disable=True)

    def call(self, prompt, seed, output_type, pictures=(), **settings):
        pipe, generator = self.pipe, torch.Generator("cpu").manual_seed(seed)
        if own := STOCK_CALLS.get(type(pipe).__name__):
            return own(pipe, prompt=prompt, generator=generator, output_type=output_type, pictures=pictures, **settings)
        if pictures and isinstance(pipe, diffusers.WanPipeline):  # TI2V-5B's other pipeline
            pipe = diffusers.WanImageToVideoPipeline(**pipe.components, expand_timesteps=True)
            pipe.set_progress_bar_config(disable=True)
        arguments = inspect.signature(pipe.__call__).parameters
        if len(pictures) == 2 and "last_image" in arguments:
            settings["image"], settings["last_image"] = pictures
        elif pictures:
            settings["image"] = pictures if len(pictures) > 1 else pictures[0]
        with _working_size(pipe, settings, takes_size="height" in arguments):
            return pipe(prompt=prompt, generator=generator, output_type=output_type, **settings)

    def run(self, prompt, seed, output_type, **settings):
        return self.call(prompt, seed, output_type, **settings)[0]

    def pixels(self, prompt, seed, **settings):
        """uint8, (height, width, 3) or with frames or layers first."""
        return (np.asarray(self.run(prompt, seed, "np", **settings)[0]) * 255).round().astype(np.uint8)

    def latents(self, prompt, seed, **settings):
        return self.run(prompt, seed, "latent", **settings).float().numpy()


def decode_picture(data):
    """From a file's bytes, base64 or a data URL."""
    file = data if isinstance(data, bytes) else base64.b64decode(data.rpartition(",")[2])
    return np.asarray(Image.open(io.BytesIO(file)))


def levels_apart(ours, reference):
    ours, reference = np.asarray(ours), np.asarray(reference)
    assert ours.shape == reference.shape
    return np.abs(ours.astype(int) - reference).max()


def assert_same_picture(ours, reference):
    assert np.asarray(reference).std() > 10, "a blank reference proves nothing"
    assert levels_apart(ours, reference) <= 1


def decode_clip(file):
    """The frames of an MP4, and its video stream's codec, pixel format and rate."""
    with av.open(io.BytesIO(file)) as container:
        stream = container.streams.video[0]
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
        return frames, (stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate)


def decode_sound(file):
    """(channels, samples), and the stream's codec and rate; or None."""
    with av.open(io.BytesIO(file)) as container:
        for stream in container.streams.audio:
            samples = np.concatenate([frame.to_ndarray() for frame in container.decode(stream)], axis=1)
            return samples, (stream.codec_context.name, stream.rate)
    return None


def assert_same_clip(file, reference, fps):
    """H.264 is lossy and these clips are noise, so the reference takes the same way through the encoder."""
    ours, expected = decode_clip(file)[0], decode_clip(encode_video(reference, fps))[0]
    assert ours.shape == reference.shape
    assert np.abs(ours.astype(int) - expected).mean() < 0.25 * np.abs(ours[:, ::-1].astype(int) - expected).mean()


def constant_noise(scheduler_class):
    """Stock lets a scheduler draw from the global generator, so only noise that is no draw can be compared."""

    def noise(shape, generator=None, device=None, dtype=None):
        return torch.full(shape, 0.5, device=device, dtype=dtype)

    return patch.object(inspect.getmodule(scheduler_class), "randn_tensor", noise, create=True)
