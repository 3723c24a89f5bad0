"""What the server, the Python API and the commands hand to the engine, and what they get back."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any, Protocol

import numpy as np
from PIL import Image

from impasto.errors import RequestError

VOICE_RATE = 16_000

# OpenAI's and vLLM-Omni's fields that have no meaning here, which the HTTP routes take and leave out.
IGNORED_FIELDS = {
    *("user", "quality", "style", "moderation", "complexity", "safety_identifier", "input_fidelity"),
    *("return_stage_metrics", "vae_use_slicing", "vae_use_tiling"),
}


@dataclass(frozen=True)
class Noise:
    """Where one output's starting noise comes from."""

    seed: int | None = None
    on_device: bool = False  # draw on the worker's accelerator, not on the CPU
    state: bytes | None = None  # of a caller's generator, in place of a seed
    skip: int = 0  # draws that belong to earlier outputs of that generator
    latents: np.ndarray | None = None  # given outright


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # float32 (channels, samples), from -1 to 1
    rate: int


@dataclass(frozen=True)
class Voice(Sound):
    """A recording that a request brings: mono, at VOICE_RATE. A model that hears more reads it again."""

    in_stereo: Callable[[int, float], Sound] = field(repr=False, compare=False)  # at a rate, for at most some seconds


class InputVideo(Protocol):
    """A clip that a request brings. Its frames are decoded when a model has said which it wants."""

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height, as a player shows it."""

    @property
    def frame_count(self) -> int: ...

    @property
    def fps(self) -> float | None:
        """None for frames that came without a rate."""

    def frames(self, count: int, size: tuple[int, int]) -> np.ndarray:
        """Its first frames, scaled: uint8 (count, height, width, 3)."""

    def frames_at(self, numbers: Sequence[int], size: tuple[int, int]) -> np.ndarray:
        """The same for the frames of these numbers, which count from 0, may repeat, and never fall."""

    def sound(self, rate: int, seconds: float) -> Sound | None:
        """The start of its sound, in stereo. None if it has none."""


@dataclass(frozen=True)
class Request:
    """One prompt with its settings and inputs, before they are checked against a model."""

    prompt: str
    settings: dict[str, Any] = field(default_factory=dict)  # checked against the model's; None means omitted
    count: int | None = None
    seed: int | None = None
    generator_device: str | None = None
    noise: list[Noise] | None = None  # one per output, in place of the three fields above
    decode: bool = True  # False gives the final latents
    pictures: Sequence[Image.Image] = ()  # upright, and RGB or RGBA
    mask: Image.Image | None = None  # greyscale: white where the first picture may change
    voices: Sequence[Sound] = ()  # mono, at VOICE_RATE
    previews: int = 0  # of each output, spread over its steps; there are fewer where the steps are too few
    control: Image.Image | None = None  # for a ControlNet
    video: InputVideo | None = None  # to start from; or the first reference, for a model that reads videos
    droppable: frozenset[str] = frozenset()  # settings in vLLM-Omni's own form, which may be set aside by default
    later_videos: Sequence[InputVideo] = ()  # the references after `video`
    mask_video: InputVideo | None = None  # a mask for each frame of `video`: white where that may change


@dataclass(frozen=True)
class Output:
    """One picture or clip that was made."""

    data: np.ndarray  # uint8 (height, width, 3), (frames, height, width, 3) or (layers, height, width, 4); or latents
    seed: int | None
    fps: float | None = None
    sound: Sound | None = None
    revised_prompt: str | None = None  # where the model wrote its own
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else a stock pipeline returned, by its name

    @property
    def stills(self) -> list[np.ndarray]:
        """The one picture, or its layers."""
        return [self.data] if self.data.ndim == 3 else list(self.data)


@dataclass(frozen=True)
class Result:
    """The outputs of one request, and what they took."""

    outputs: list[Output]
    replica: int
    stage_durations: dict[str, float]  # seconds
    peak_memory_mb: float
    set_aside: tuple[str, ...] = ()  # the names of settings that were not applied


def parse_size(size: str | None) -> dict[str, int]:
    """`"WIDTHxHEIGHT"` as settings. None and "auto" leave the size to the model."""
    if size is None or size.strip().lower() == "auto":
        return {}
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", size)):
        raise RequestError(f"size must be WIDTHxHEIGHT, such as 1024x768, or auto (got {size!r:.60})", param="size")
    return dict(width=int(match[1]), height=int(match[2]))


def keyframe_settings(first_images: int) -> dict[str, Any]:
    """What a `last_image` says to a model that takes `frame_indices`, and so can do without a first one."""
    if first_images > 1:
        raise RequestError(f"last_image goes with at most one first image (got {first_images})", param="last_image")
    return {"frame_indices": [0, -1] if first_images else [-1]}


def merge_settings(*sources: Mapping[str, Any] | None) -> dict[str, Any]:
    """Settings that may come by several ways. None means omitted, and two different values are an error."""
    merged: dict[str, Any] = {}
    for source in sources:
        for name, value in (source or {}).items():
            if value is not None and merged.setdefault(name, value) is not value and not _same(merged[name], value):
                raise RequestError(
                    f"{name!r:.80} is given twice, as {merged[name]!r:.60} and as {value!r:.60}", param=name
                )
    return merged


def _same(first: Any, second: Any) -> bool:
    """Whether they are one value. A form gives as text the number that its JSON fields give as a number."""
    if {type(first), type(second)} in ({str, int}, {str, float}):
        with suppress(InvalidOperation):
            return Decimal(str(first)) == Decimal(str(second))
    return bool(first == second)
