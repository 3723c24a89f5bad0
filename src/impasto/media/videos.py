"""Encodes clips."""

import io
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from impasto.media.images import image_encoding_bytes
from impasto.media.notes import MP4_TAG
from impasto.request import Sound

_BT709 = 1  # FFmpeg's number. Untagged, players guess the colour space from the size.
# Without the second, x264's AVX-512 code makes a different file of the same frames each time.
_X264 = {"crf": "17", "x264-params": "cpu-independent=1"}
_FRAMES_HELD = 50  # by x264, which looks 40 ahead


def video_encoding_bytes(pixels: int, frames: int) -> int:
    """The most memory that `encode_video` takes beside the frames and the file, for frames of so many pixels."""
    return 2**24 + pixels * (40 + 6 * min(frames, _FRAMES_HELD))


def thumbnail_bytes(pixels: int) -> int:
    """The most memory that it takes to decode a clip's first frame, and to make a WebP of it."""
    return 2**24 + 40 * pixels + image_encoding_bytes(pixels, "webp")


def encode_video(frames: np.ndarray, fps: float, sound: Sound | None = None, note: str | None = None) -> bytes:
    """H.264 and AAC in MP4, from uint8 (frames, height, width, 3). `note` is printable ASCII, for its comment."""
    buffer = io.BytesIO()
    if sound is not None:
        sound = replace(sound, samples=sound.samples[:, : max(1, round(len(frames) / fps * sound.rate))])
    # Room for the index at the start, so that a player need not fetch the whole file first.
    packets = len(frames) + (0 if sound is None else sound.samples.shape[1] // 1024)
    moov_size = 4096 + 48 * packets + len(note or "")  # the metadata lies there too
    with av.open(buffer, "w", format="mp4", options={"moov_size": str(moov_size)}) as container:
        if note:
            container.metadata[MP4_TAG] = note
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=_X264)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT709
        if sound is not None:
            _add_sound(container, sound)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def first_frame(path: Path) -> np.ndarray:
    with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb24")


def _add_sound(container: OutputContainer, sound: Sound) -> None:
    layout = "stereo" if len(sound.samples) == 2 else "mono"
    stream = container.add_stream("aac", rate=sound.rate, layout=layout)
    samples = np.ascontiguousarray(np.nan_to_num(sound.samples).clip(-1, 1))
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate = sound.rate
    frame.pts = 0
    container.mux([*stream.encode(frame), *stream.encode()])
