"""Turns all that a stock pipeline returns into an `Output`: pixels, sound, text, and its safety checker's verdict."""

import logging
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import numpy as np
import torch
from PIL import Image

from impasto.errors import ContentFilteredError, NotFiniteError, RequestError
from impasto.messages import Job
from impasto.request import Output, Sound

logger = logging.getLogger(__name__)

# The fields of diffusers' output classes. A test holds them against the installed ones.
PIXELS = ("images", "image", "frames", "video", "rgb", "prediction")
SOUNDS = ("audio", "sound")
_VERDICT_SUFFIX = "_detected"  # as in nsfw_content_detected, nsfw_detected and watermark_detected
_REVISED_PROMPTS = "revised_prompts"


class OutputReader:
    """Reads the results of one pipeline."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._announced: set[str] = set()

    def read(self, result: Any, job: Job) -> Output:
        fields = _fields(result)
        _check_verdicts(fields)
        name = next((name for name in PIXELS if name in fields), None)
        if name is None:
            raise RequestError(f"this pipeline returns {', '.join(fields)}, and neither pictures nor video")
        pixels = fields.pop(name)
        frame_rate = job.settings.frame_rate
        data = _levels(pixels, is_clip=frame_rate is not None) if job.decode else _finite(_array(pixels))
        sound = self._take_sound(fields) if job.decode and frame_rate else None
        revised_prompt, *_ = fields.pop(_REVISED_PROMPTS, None) or [None]
        return Output(data, job.noise.seed, frame_rate, sound, revised_prompt, self._extras(fields))

    def _take_sound(self, fields: dict[str, Any]) -> Sound | None:
        name = next((name for name in SOUNDS if name in fields), None)
        if name is None:
            return None
        if (rate := fields.pop("sampling_rate", None) or sound_rate(self._pipeline)) is None:
            raise RequestError(f"this pipeline returns {name}, but none of its components states a sampling rate")
        samples = _finite(_array(fields.pop(name)))
        return Sound(samples.reshape(-1, samples.shape[-1]), int(rate))  # with or without a batch of one, or channels

    def _extras(self, fields: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(fields.keys() - self._announced):
            logger.warning("The pipeline also returns %r. Only the Python API passes it on, in custom_output", name)
        self._announced.update(fields)
        return {name: _plain(value) for name, value in fields.items()}


def sound_rate(pipeline: Any) -> int | None:
    """The rate of the last component that sound passes through. A vocoder's may be above its VAE's."""
    places = (("vocoder", "output_sampling_rate"), ("sound_tokenizer", "sampling_rate"), ("audio_vae", "sample_rate"))
    for component, key in places:
        config = getattr(getattr(pipeline, component, None), "config", None)
        if rate := getattr(config, key, None):
            return int(rate)
    return None


def raise_when_blocked(pipeline: Any) -> None:
    """Makes this instance's guardrail raise ContentFilteredError. Its pipeline would raise any error, or give NaN."""
    checker = getattr(pipeline, "safety_checker", None)
    for method, what, param in (("check_text_safety", "prompt", "prompt"), ("check_video_safety", "output", None)):
        if check := getattr(checker, method, None):
            setattr(checker, method, _raising(check, f"the model's safety checker blocked the {what}", param))


def _raising(check: Callable[..., Any], message: str, param: str | None) -> Callable[..., Any]:
    @wraps(check)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        answer = check(*arguments, **keywords)
        if answer is None or (isinstance(answer, bool | np.bool_) and not answer):
            raise ContentFilteredError(message, param=param)
        return answer

    return checked


def _fields(result: Any) -> dict[str, Any]:
    """The fields that are set. A few pipelines return a tuple, with their pixels first."""
    if not isinstance(result, Mapping):
        pixels, *others = result
        result = {PIXELS[0]: pixels} | {f"output_{place}": value for place, value in enumerate(others, 1)}
    return {name: value for name, value in result.items() if value is not None}


def _check_verdicts(fields: dict[str, Any]) -> None:
    """Takes the safety checker's verdicts out of the fields, and raises if it has blanked the picture."""
    verdicts = {name: fields.pop(name) for name in list(fields) if name.endswith(_VERDICT_SUFFIX)}
    if found := [name for name, verdict in verdicts.items() if np.any(_plain(verdict))]:
        raise ContentFilteredError(f"the model's safety checker withheld the output ({', '.join(found)})")


def _levels(pixels: Any, is_clip: bool) -> np.ndarray:
    """The one picture or clip, from 0 to 255. Some pipelines return a clip without a batch around it."""
    if isinstance(pixels, list) and isinstance(pixels[0], Image.Image):
        return np.array(pixels[0].convert("RGB"))
    data = _finite(_array(pixels))
    if not (is_clip and data.ndim == 4):
        data = data[0]
    if data.shape[-1] == 1:
        data = data.repeat(3, axis=-1)
    return (data.clip(0, 1) * 255).round().astype(np.uint8)


def _finite(data: np.ndarray) -> np.ndarray:
    if not np.isfinite(data).all():
        raise NotFiniteError("the model's output is not finite")
    return data


def _array(value: Any) -> np.ndarray:
    return np.asarray(_plain(value), np.float32)


def _plain(value: Any) -> Any:
    """The value as the front can unpickle it, which has no torch. What is of no known kind becomes its text."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    is_plain = value is None or isinstance(value, np.ndarray | np.generic | Image.Image | str | int | float)
    return value if is_plain else repr(value)
