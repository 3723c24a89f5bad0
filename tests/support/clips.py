"""Videos as cameras and programs save them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def sample_frames(count=9, size=(96, 64)):
    """Smooth frames that differ in every direction and in time, so that any turn or mix-up shows."""
    width, height = size
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[..., 0] = np.linspace(30, 220, width)
    frames[..., 1] = np.linspace(40, 200, height)[:, None]
    frames[..., 2] = np.linspace(20, 230, count)[:, None, None]
    return frames


def as_video(
    frames, container="mp4", codec="libx264", pixels="yuv420p", fps=12, prepare=None, options=None, first_pts=0
):
    """The frames as a file. `prepare` may set more on the stream, and each frame is converted as the stream says."""
    file = io.BytesIO()
    quality = {
        "libx264": {"crf": "8"},
        "libx265": {"crf": "8", "x265-params": "log-level=none"},
        "libvpx-vp9": {"crf": "4", "b": "0"},
    }
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=Fraction(fps), options=quality.get(codec, {"b": "4M"}))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixels
        if prepare:
            prepare(stream)
        context = stream.codec_context
        tags = dict(dst_color_range=context.color_range or None)
        if context.colorspace != 2:  # unspecified
            tags["dst_colorspace"] = context.colorspace
        for number, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, format="rgb24" if values.dtype == np.uint8 else "rgb48le")
            frame = av.video.reformatter.VideoReformatter().reformat(frame, format=pixels, **tags)
            frame.pts = first_pts + number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def as_animation(frames, kind, milliseconds=80, **options):
    first, *rest = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=milliseconds, **options)
    return file.getvalue()
