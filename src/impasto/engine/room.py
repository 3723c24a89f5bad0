"""The bounds on open requests. Callers' threads use it directly, so a refusal never waits for the engine's."""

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
    settings, inputs = jobs[0].settings, jobs[0].settings.inputs
    pictures = [each.image for each in (*inputs.references, *inputs.glimpses, inputs.canvas) if each]
    return (
        sum(len(prompt.encode()) for prompt in (settings.prompt, settings.negative_prompt or ""))
        + sum(_image_bytes(image) for image in (*pictures, inputs.mask) if image is not None)
        + sum(voice.samples.nbytes for voice in inputs.voices)
        + sum(len(job.noise.state or b"") + getattr(job.noise.latents, "nbytes", 0) for job in jobs)
    )


def _image_bytes(image: Image.Image) -> int:
    return image.width * image.height * (1 if image.mode == "L" else 4)  # Pillow pads RGB


class Room:
    def __init__(self, config: EngineConfig, seconds_until_room: Callable[[], float]) -> None:
        self.lock = threading.RLock()
        self.requests = self.bytes = 0
        self.refusal: str | None = None  # once set, nothing more is taken
        self._config = config
        self._seconds_until_room = seconds_until_room

    def check(self, size: int) -> None:
        most_requests, most_bytes = self._config.max_queued_requests, self._config.max_queued_bytes
        with self.lock:
            if self.refusal:
                raise UnavailableError(self.refusal)
            if self.requests >= most_requests:
                limit = f"{most_requests} requests (max_queued_requests)"
            elif self.bytes + size > most_bytes:
                limit = f"{most_bytes:d} bytes (max_queued_bytes)"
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
        return ceil(min(_LONGEST_RETRY, max(1, self._seconds_until_room())))
