"""Encodes clips."""

import io
from fractions import Fraction

import av
import numpy as np

_BT709 = 1  # FFmpeg's number. Untagged, players guess the colour space from the size.


def encode_video(frames: np.ndarray, fps: float) -> bytes:
    """H.264 in MP4, from uint8 (frames, height, width, 3)."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT709
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()
