"""Reads recordings as people have them, into mono at one rate."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import av
import numpy as np

from impasto.errors import RequestError
from impasto.media.containers import index_bytes
from impasto.media.pictures import file_bytes
from impasto.request import VOICE_RATE, Sound

_FORMATS = "wav,mp3,flac,ogg,aac,aiff,mp4,webm"  # others, such as playlists, may open files and URLs
_MAX_SECONDS = 30  # no model listens for longer, so no more is decoded
_RATES = range(4000, 768_001)  # the resampler's filter grows with the rate
_DECODER_BYTES = 2**27  # ALAC's header can ask for half of this
# FFmpeg tries a decoder on each stream as it opens a file, also on a cover picture or on a film.
_LIMITS = {"format_whitelist": _FORMATS, "max_streams": "16", "max_pixels": "1", "max_samples": str(2**21)}

# The most that `read_voice` can return, in no memory.
LONGEST_VOICE = Sound(np.broadcast_to(np.float32(0), (1, _MAX_SECONDS * VOICE_RATE)), VOICE_RATE)


def voice_reading_bytes(file: bytes) -> int:
    """The most memory that `read_voice` takes."""
    return _DECODER_BYTES + index_bytes(file)


def read_voice(source: Any, name: str = "audio", param: str | None = None) -> Sound:
    """From a file's bytes, a path, or `(samples, rate)`; a bare array is at VOICE_RATE. A server passes bytes alone."""
    source = file_bytes(source.read() if hasattr(source, "read") else source)
    try:
        if not isinstance(source, bytes):
            return _resampled([_frame_of(*(source if isinstance(source, tuple) else (source, VOICE_RATE)))])
        with av.open(io.BytesIO(source), "r", options=_LIMITS) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio track")
            return _resampled(_until_damage(container.decode(audio=0)))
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
    mono = scaled if scaled.ndim == 1 else scaled.mean(int(np.argmin(scaled.shape)))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(mono[None], np.float32), format="fltp", layout="mono")
    frame.sample_rate = rate
    return frame


def _resampled(frames: Iterable[av.AudioFrame]) -> Sound:
    samples = np.concatenate([np.zeros(0, np.float32), *_mono_parts(frames)])
    if not np.isfinite(samples).all():
        raise ValueError("its samples are not finite")
    return Sound(samples[None, : _MAX_SECONDS * VOICE_RATE], VOICE_RATE)


def _mono_parts(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """FFmpeg's own downmix would be louder than the mean."""
    resampler = av.AudioResampler(format="fltp", rate=VOICE_RATE)
    seconds = 0.0
    for frame in frames:
        if frame.sample_rate not in _RATES:
            raise ValueError(f"its rate is {frame.sample_rate} Hz, and must be from {_RATES[0]} to {_RATES[-1]}")
        yield from (part.to_ndarray().mean(0) for part in resampler.resample(frame))
        if (seconds := seconds + frame.samples / frame.sample_rate) > _MAX_SECONDS:
            return
    yield from (part.to_ndarray().mean(0) for part in resampler.resample(None))
