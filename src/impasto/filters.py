"""What a `--filter` sees. A filter is called with one item at a time, and returns None or a changed copy of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from impasto.errors import RefusedError
from impasto.request import InputVideo, Sound

__all__ = ["Clip", "Context", "File", "Filter", "Item", "Picture", "Prompt", "RefusedError", "Sound"]


@dataclass(frozen=True)
class Context:
    """Whose request it is, and for which model."""

    model: str  # the served name
    customer: str | None = None  # the name of the request's key, if it has one


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request before it runs, or a prompt that the model wrote. A filter may change `texts`."""

    context: Context
    texts: Mapping[str, str]  # by setting: prompt, negative_prompt, prompt_2 and so on; or revised_prompt alone
    pictures: tuple[Image.Image, ...] = ()  # the input pictures, and then any control picture
    videos: tuple[InputVideo, ...] = ()
    sounds: tuple[Sound, ...] = ()


@dataclass(frozen=True, eq=False)
class Picture:
    """A picture, a layer or a preview, before it is encoded. A filter may give other `pixels` of the same shape."""

    context: Context
    pixels: np.ndarray = field(repr=False)  # uint8 (height, width, 3 or 4), read-only
    is_preview: bool = False


@dataclass(frozen=True, eq=False)
class Clip:
    """A clip before it is encoded. A filter may give other `frames` of the same shape, and another `sound` or none."""

    context: Context
    frames: np.ndarray = field(repr=False)  # uint8 (frames, height, width, 3), read-only
    fps: float
    sound: Sound | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class File:
    """A finished file, with any embedded settings. A filter may give other `data` of the same format."""

    context: Context
    data: bytes = field(repr=False)
    media_type: str  # image/png, image/jpeg, image/webp or video/mp4
    is_preview: bool = False


Item = Prompt | Picture | Clip | File
Filter = Callable[[Item], Item | None]
