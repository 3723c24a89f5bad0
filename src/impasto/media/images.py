"""Encodes still pictures."""

import io
from typing import Literal

import numpy as np
from PIL import Image

from impasto.catalog.inputs import opaque
from impasto.media import notes
from impasto.media.png import uncompressed_png

ImageFormat = Literal["png", "jpeg", "webp"]

_ENCODER_BYTES = {"png": 14, "jpeg": 14, "webp": 50}  # for each pixel, as measured on noise with alpha


def image_encoding_bytes(pixels: int, kind: ImageFormat) -> int:
    """The most memory that `encode_image` takes for a picture of so many pixels."""
    return 2**20 + pixels * _ENCODER_BYTES[kind]


def encode_image(
    pixels: np.ndarray, kind: ImageFormat = "png", quality: int = 100, flatten: bool = False, note: str | None = None
) -> bytes:
    """`quality` is the API's `output_compression`. A PNG is lossless at any value; at 100 it is largest and fastest.

    `note` is printable ASCII for the file's metadata: see `media.notes`.
    """
    has_alpha = pixels.shape[2:] == (4,)
    if has_alpha and (flatten or kind == "jpeg"):
        pixels = np.asarray(opaque(Image.fromarray(pixels)))
    level = 9 - quality // 11
    if kind == "png" and level == 0:
        return uncompressed_png(pixels, notes.png_text(note) if note else b"")
    buffer = io.BytesIO()
    options = dict(compress_level=level) if kind == "png" else dict(quality=quality)
    Image.fromarray(pixels).save(buffer, kind, **options, **(notes.save_options(kind, note) if note else {}))
    return buffer.getvalue()
