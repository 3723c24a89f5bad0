"""Admission control: the count of open requests, and its bounds.

Callers' threads use it directly, so a refusal never waits for the engine's.
"""

import threading
from collections.abc import Callable
from math import ceil

from PIL import Image

from impasto.config.engine import EngineConfig
from impasto.errors import OverloadedError, UnavailableError
from impasto.messages import Job

_LONGEST_RETRY = 60


def held_bytes(jobs: list[Job]) -> int:
    """What a request's inputs take in this process. Its jobs share their settings."""
    settings = jobs[0].settings
    inputs = settings.inputs
    scaled = (*inputs.references, *inputs.vision_inputs, inputs.canvas, inputs.control)
    pictures = [each.image for each in scaled if each]
    return (
        sum(len(prompt.encode()) for prompt in (settings.prompt, settings.negative_prompt or ""))
        + sum(_image_bytes(image) for image in (*pictures, inputs.mask) if image is not None)
        + sum(voice.samples.nbytes for voice in inputs.sounds)
        + sum(clip.frames.nbytes for clip in inputs.clips)
        + sum(each.frames.nbytes for each in (inputs.footage, inputs.mask_footage) if each)
        + sum(len(job.noise.state or b"") + getattr(job.noise.latents, "nbytes", 0) for job in jobs)
    )


def _image_bytes(image: Image.Image) -> int:
    return image.width * image.height * (1 if image.mode == "L" else 4)  # Pillow pads RGB


class Admission:
    """Counts a request from its acceptance to its answer."""

    def __init__(self, config: EngineConfig, seconds_to_next_finish: Callable[[], float]) -> None:
        self.lock = threading.RLock()
        self.requests = 0
        self.bytes = 0
        self.refusal: str | None = None  # once set, nothing more is taken
        self._config = config
        self._seconds_to_next_finish = seconds_to_next_finish

    def check_open(self) -> None:
        """Raises if the engine takes no more work."""
        if self.refusal:
            raise UnavailableError(self.refusal)

    def check(self, size: int) -> None:
        """Raises if a request with `size` bytes of inputs cannot be taken now."""
        config = self._config
        with self.lock:
            self.check_open()
            if self.requests >= config.max_queued_requests:
                limit = f"{config.max_queued_requests} requests (max_queued_requests)"
            elif self.bytes + size > config.max_queued_bytes:
                limit = f"{config.max_queued_bytes:d} bytes (max_queued_bytes)"
            else:
                return
            raise OverloadedError(f"the queue is full: it holds at most {limit}", self._retry_after())

    def take(self, size: int) -> None:
        with self.lock:
            self.requests += 1
            self.bytes += size

    def release(self, size: int) -> None:
        with self.lock:
            self.requests -= 1
            self.bytes -= size

    def _retry_after(self) -> int:
        return ceil(min(_LONGEST_RETRY, max(1, self._seconds_to_next_finish())))
