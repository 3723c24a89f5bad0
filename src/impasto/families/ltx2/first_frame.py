"""Prepares the picture that a clip begins with."""

import io

import av
import numpy as np
from PIL import Image

from impasto.errors import RequestError, one_line
from impasto.media.deferred_pictures import Outline


def as_compressed_frame(picture: Image.Image, crf: int) -> Image.Image:
    """The picture after H.264, whose artefacts the model saw in training. An odd side loses its last line."""
    width, height = (side - side % 2 for side in picture.size)
    if isinstance(picture, Outline):
        return picture.resize((width, height))  # which counts the memory that its copies take
    file = io.BytesIO()
    try:
        frame = av.VideoFrame.from_ndarray(np.array(picture)[:height, :width], format="rgb24")
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=1, options=dict(crf=str(crf), preset="veryfast"))
            stream.width = width
            stream.height = height
            container.mux([*stream.encode(frame.reformat(format="yuv420p")), *stream.encode()])
        with av.open(io.BytesIO(file.getvalue()), "r") as written:
            return Image.fromarray(next(written.decode(video=0)).to_ndarray(format="rgb24"))
    except (av.FFmpegError, ValueError, IndexError) as error:
        raise RequestError(
            f"an input image of {picture.width}x{picture.height} cannot be compressed as a frame ({one_line(error)});"
            " scale it, or give image_crf=0",
            param="image",
        ) from None
