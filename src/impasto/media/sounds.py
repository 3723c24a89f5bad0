"""Reads recordings as people have them, into mono at one rate, or into stereo at any."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import av
import numpy as np

from impasto.errors import RequestError
from impasto.media.containers import index_bytes
from impasto.media.pictures import file_bytes
from impasto.request import VOICE_RATE, Sound, Voice

_FORMATS = "wav,mp3,flac,ogg,aac,aiff,mp4,webm"  # others, such as playlists, may open files and URLs
_MAX_SECONDS = 30  # no model listens for longer, so no more is decoded
_RATES = range(4000, 768_001)  # the resampler's filter grows with the rate
_DECODER_BYTES = 2**27  # ALAC's header can ask for half of this
# FFmpeg tries a decoder on each stream as it opens a file, also on a cover picture or on a film.
_LIMITS = {"format_whitelist": _FORMATS, "max_streams": "16", "max_pixels": "1", "max_samples": str(2**21)}


def longest_stereo(rate: int, seconds: float) -> Sound:
    """The most that `read_stereo` can return, in no memory."""
    return Sound(np.broadcast_to(np.float32(0), (2, int(seconds * rate))), rate)


# The same for `read_voice`.
LONGEST_VOICE = Voice(np.broadcast_to(np.float32(0), (1, _MAX_SECONDS * VOICE_RATE)), VOICE_RATE, longest_stereo)


def voice_reading_bytes(file: bytes) -> int:
    """The most memory that `read_voice` takes."""
    return _DECODER_BYTES + index_bytes(file)


def read_voice(source: Any, name: str = "audio", param: str | None = None) -> Voice:
    """From a file's bytes, a path, or `(samples, rate)`; a bare array is at VOICE_RATE. A server passes bytes alone."""
    source = file_bytes(source.read() if hasattr(source, "read") else source)
    with _refusing(name, param):
        # FFmpeg's own downmix would be louder than the mean.
        parts = (part.mean(0) for part in _resampled(_frames(source, _LIMITS), VOICE_RATE, _MAX_SECONDS))
        samples = _finite(np.concatenate([np.zeros(0, np.float32), *parts]))
    return Voice(samples[None, : _MAX_SECONDS * VOICE_RATE], VOICE_RATE, partial(read_stereo, source, name, param))


def read_stereo(source: Any, name: str, param: str | None, rate: int, seconds: float) -> Sound:
    """The start of a recording or of a film's sound. Mono goes to both channels, and so does the mean of over two."""
    with _refusing(name, param):
        frames = _frames(source, _LIMITS | {"format_whitelist": f"{_FORMATS},avi"})
        parts = [
            part if len(part) == 2 else part.mean(0, keepdims=True).repeat(2, 0)
            for part in _resampled(frames, rate, seconds)
        ]
        samples = _finite(np.concatenate([np.zeros((2, 0), np.float32), *parts], axis=1))
    return Sound(samples[:, : int(seconds * rate)].copy(), rate)


def _frames(source: Any, limits: dict[str, str]) -> Iterator[av.AudioFrame]:
    if not isinstance(source, bytes):
        yield _frame_of(*(source if isinstance(source, tuple) else (source, VOICE_RATE)))
        return
    with av.open(io.BytesIO(source), "r", options=limits) as container:
        if not container.streams.audio:
            raise ValueError("it has no audio track")
        yield from _until_damage(container.decode(audio=0))


@contextmanager
def _refusing(name: str, param: str | None) -> Iterator[None]:
    try:
        yield
        return
    except av.FFmpegError:
        problem = f"it is truncated, or not in one of the formats {_FORMATS}"
    except (TypeError, OverflowError):
        problem = "it must be a path, a file's bytes, samples or (samples, rate); and several go in a list"
    except ValueError as error:
        problem = " ".join(str(error).split())[:200]
    raise RequestError(f"{name} is not a recording that can be read: {problem}", param=param)


def _until_damage(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """As a player does, it gives what comes before the point where a file is cut."""
    yield from islice(frames, 1)
    with suppress(av.InvalidDataError):
        yield from frames


def _frame_of(samples: Any, rate: int) -> av.AudioFrame:
    is_float_tensor = hasattr(samples, "detach") and samples.is_floating_point()
    array = np.asarray(samples.detach().float().cpu() if is_float_tensor else samples)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2):
        raise TypeError
    scaled = array / (np.iinfo(array.dtype).max + 1) if array.dtype.kind == "i" else array
    channels = scaled[None] if scaled.ndim == 1 else np.moveaxis(scaled, int(np.argmin(scaled.shape)), 0)
    kept, layout = (channels, "stereo") if len(channels) == 2 else (channels.mean(0, keepdims=True), "mono")
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(kept, np.float32), format="fltp", layout=layout)
    frame.sample_rate = rate
    return frame


def _finite(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise ValueError("its samples are not finite")
    return samples


def _resampled(frames: Iterable[av.AudioFrame], rate: int, most_seconds: float) -> Iterator[np.ndarray]:
    """The sound in parts of (channels, samples), until there is enough."""
    resampler = av.AudioResampler(format="fltp", rate=rate)
    seconds = 0.0
    for frame in frames:
        if frame.sample_rate not in _RATES:
            raise ValueError(f"its rate is {frame.sample_rate} Hz, and must be from {_RATES[0]} to {_RATES[-1]}")
        yield from (part.to_ndarray() for part in resampler.resample(frame))
        if (seconds := seconds + frame.samples / frame.sample_rate) > most_seconds:
            break
    yield from (part.to_ndarray() for part in resampler.resample(None))
