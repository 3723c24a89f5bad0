"""The servers of `benchmarks.front_memory`, and the loads that each is given: every limit at its largest value."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import httpx
import numpy as np
from PIL import Image

from impasto.config.ceilings import MAX_FRAMES, MAX_PICTURES, MAX_PROMPT_CHARACTERS
from impasto.media.pictures import MAX_INPUT_BYTES
from impasto.request import Sound
from impasto.server.bodies.json_body import MAX_ITEMS
from impasto.server.options import HttpOptions
from tests.support import heavy_files as heavy
from tests.support.requests import as_file, as_recording, sample_picture

MIB = 2**20
SIDE = 8192  # of the largest square input
LARGEST = "7680x4320"
SMALL = dict(prompt="a cat", size="32x32", num_inference_steps=2, max_sequence_length=32)
ROOM = HttpOptions().max_body_size - 2**12  # in the largest body, beside the other fields
GENERATIONS = "/v1/images/generations"
EDITS = "/v1/images/edits"
CHAT = "/v1/chat/completions"
CLIPS = "/v1/videos/sync"
JOBS = "/v1/videos"


@dataclass(frozen=True)
class Body:
    content: bytes
    content_type: str = "application/json"


@dataclass(frozen=True)
class Load:
    """One request, which every client sends at once."""

    name: str
    path: str
    body: Callable[[str], Body]  # given the address of a host that serves `LARGEST_FILE`
    status: int = 200  # that at least one must get; the others may get 429
    client: Literal["reads", "reads late", "leaves", "cuts its upload"] = "reads"
    most_clients: int | None = None  # for stored jobs, which all run however many there are


@dataclass(frozen=True)
class Deployment:
    """A server whose other budgets are small, so that the bound is close around those that its loads fill."""

    family: str
    queued: int
    working: int
    output: int
    neighbour: tuple[str, dict[str, Any]]
    loads: list[Load]
    urls: int = MIB


def largest_file() -> bytes:
    return heavy.flat(64).ljust(MAX_INPUT_BYTES, b"\0")


def as_json(**fields: Any) -> Body:
    return Body(json.dumps(SMALL | fields, ensure_ascii=False, separators=(",", ":")).encode())


def as_form(fields: dict[str, Any] | None = None, **files: list[bytes]) -> Body:
    parts = [(name, file) for name, own in files.items() for file in own]
    request = httpx.Request("POST", "http://server", data=SMALL | (fields or {}), files=parts)
    return Body(request.read(), request.headers["content-type"])


def _edit(name: str, file: Callable[[], bytes], count: int = 1, **options: Any) -> Load:
    return Load(name, EDITS, lambda _: as_form(image=[file()] * count), **options)


def _pictures(name: str, client: Any = "reads", **fields: Any) -> Load:
    return Load(name, GENERATIONS, lambda _: as_json(**fields), client=client)


def _clip(fields: dict[str, Any], side: int = 64) -> Callable[[str], Body]:
    return lambda _: as_form(fields, input_reference=[heavy.flat(side)])


def _voices(name: str, file: Callable[[], bytes], status: int = 200) -> Load:
    return Load(name, CLIPS, lambda _: as_form(_SPOKEN, image=[heavy.flat(64)] * 2, audio=[file()] * 2), status)


def _data_url(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def _chat_of_pictures(_: str) -> Body:
    part = {"type": "image_url", "image_url": {"url": _data_url(heavy.flat(64).ljust(ROOM // 14, b"\0"))}}
    return as_json(prompt=None, messages=[{"role": "user", "content": ["\N{CAT}", *[part] * MAX_PICTURES]}])


def _chat_of_messages(_: str) -> Body:
    messages = [{"role": "user", "content": "a cat"}, *[{"role": "tool"}] * (MAX_ITEMS // 2 - 10)]
    return as_json(prompt=None, messages=messages)


def _escapes(_: str) -> Body:
    fields = {name: str(value) for name, value in SMALL.items()} | {"image": _data_url(heavy.flat(64))}
    head = str(httpx.QueryParams(fields)).encode()
    return Body(head + b"&user=" + b"%41" * (ROOM // 3), "application/x-www-form-urlencoded")


def _animation() -> bytes:
    frames = [Image.new("P", (512, 512), index % 2) for index in range(1000)]
    return as_file(frames[0], "GIF", save_all=True, append_images=frames[1:])


def _hour_of_silence() -> bytes:
    return as_recording(Sound(np.zeros((1, 3600 * 8000), np.float32), 8000), "flac", "flac")


_SHORT = dict(num_frames=5)
_SPOKEN = dict(_SHORT, max_sequence_length=None)  # which that family lacks
_INPUTS = [
    _edit("ten flat 8192x8192 PNGs", lambda: heavy.flat(SIDE), MAX_PICTURES),
    _edit("the same, and the client leaves", lambda: heavy.flat(SIDE), MAX_PICTURES, client="leaves"),
    _edit("ten 12-megapixel photos", lambda: as_file(sample_picture(size=(4032, 3024)), "JPEG"), MAX_PICTURES),
    _edit("16-bit 8192x8192 with transparency", lambda: heavy.flat(SIDE, "I;16", transparency=0)),
    _edit("progressive CMYK 8192x8192", lambda: heavy.flat(SIDE, "CMYK", "JPEG", progressive=True)),
    _edit("WebP 7168x7168 with alpha", lambda: heavy.flat(7168, "RGBA", "WEBP", lossless=True, method=0)),
    _edit("ten PNGs of 240 MB of text", lambda: heavy.png_of_texts(heavy.flat(64)), MAX_PICTURES),
    _edit("a GIF of 1,000 frames", _animation),
    _edit("a JPEG of 16 million markers", lambda: heavy.jpeg_of_markers(16 * 10**6), status=400),
    _edit("a TIFF of 32 million strips", lambda: heavy.tiff_of_strips(32 * 10**6), status=400),
    _edit("two files of 64 MB", lambda: largest_file()[: ROOM // 2], 2),
    _edit("the same, cut off", lambda: largest_file()[: ROOM // 2], 2, client="cuts its upload"),
    Load("a 64 MB file by URL", EDITS, lambda host: as_json(image=host)),
    Load("128 MiB of data URLs in a chat", CHAT, _chat_of_pictures),
    Load("128 MiB of text with an emoji", GENERATIONS, lambda _: as_json(user="a" * ROOM + "\N{CAT}"), 413),
    Load("128 MiB of escapes in a form", EDITS, _escapes),
    Load("524,000 JSON items", GENERATIONS, lambda _: as_json(user=[[]] * (MAX_ITEMS // 2 - 10))),
    Load("262,000 chat messages", CHAT, _chat_of_messages),
    _pictures("the longest prompt", prompt="\N{CAT}" * MAX_PROMPT_CHARACTERS),
]
_OUTPUTS = [
    _pictures(f"n=10 at {LARGEST}", size=LARGEST, n=10),
    _pictures("4K, read late", "reads late", size="3840x2160"),
    _pictures("4K, and the client leaves", "leaves", size="3840x2160"),
    _pictures("n=10 at 4K, as a zip", size="3840x2160", n=10, response_format="file"),
    _pictures("n=10 at 4K, as URLs", size="3840x2160", n=10, response_format="url"),
    _pictures("4K with three previews, read late", "reads late", size="3840x2160", stream=True, partial_images=3,
              num_inference_steps=4),
    _pictures("n=10 at 1024x1024, as JPEG", size="1024x1024", n=10, output_format="jpeg"),
]  # fmt: skip
_WEBP = [_pictures(f"WebP at {LARGEST}", size=LARGEST, output_format="webp")]
_CLIPS = [
    Load("1,025 frames at 480x272", CLIPS, _clip(dict(size="480x272", num_frames=MAX_FRAMES))),
    Load("49 frames at 1920x1088", CLIPS, _clip(dict(size="1920x1088", num_frames=49))),
    Load(f"1,025 frames at {LARGEST}", CLIPS, _clip(dict(size=LARGEST, num_frames=MAX_FRAMES)), 400),
    Load("stored jobs of 81 frames at 480x272", JOBS, _clip(dict(size="480x272", num_frames=81)), most_clients=40),
    Load("stored jobs from a 4096x4096 picture", JOBS, _clip(_SHORT, 4096), most_clients=20),
]
_SOUND = [
    _voices("an hour of silence in FLAC", _hour_of_silence),
    _voices("an MP4 that lists 100 million packets", lambda: heavy.mp4_of_packets(10**8), 400),
    _voices("a WAV at 2 GHz", lambda: heavy.wav_at_rate(2 * 10**9), 400),
]
_STILL = (GENERATIONS, SMALL)
_MOVING = (CLIPS, SMALL | _SHORT | {"image": _data_url(heavy.flat(64))})
_SPEAKING = (CLIPS, _MOVING[1] | _SPOKEN | {"audio": _data_url(heavy.wav_at_rate(16_000))})
DEPLOYMENTS = {
    "inputs": Deployment("flux2-klein", 256 * MIB, 1792 * MIB, 16 * MIB, _STILL, _INPUTS),
    "outputs": Deployment("flux2-klein", 16 * MIB, 512 * MIB, 3400 * MIB, _STILL, _OUTPUTS, urls=256 * MIB),
    "webp": Deployment("flux2-klein", 16 * MIB, 1600 * MIB, 700 * MIB, _STILL, _WEBP),
    "clips": Deployment("wan21-i2v", 512 * MIB, 1024 * MIB, 1024 * MIB, _MOVING, _CLIPS),
    "sound": Deployment("dreamid", 64 * MIB, 512 * MIB, 64 * MIB, _SPEAKING, _SOUND),
}
