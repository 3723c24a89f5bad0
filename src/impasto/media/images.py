"""Encodes still pictures."""

import io
from typing import Literal

import numpy as np
from PIL import Image

from impasto.catalog.inputs import opaque

ImageFormat = Literal["png", "jpeg", "webp"]


def encode_image(pixels: np.ndarray, kind: ImageFormat = "png", quality: int = 100, flatten: bool = False) -> bytes:
    """`quality` is the API's `output_compression`. A PNG is lossless at any value; at 100 it is largest and fastest."""
    buffer = io.BytesIO()
    options = dict(compress_level=9 - quality // 11) if kind == "png" else dict(quality=quality)
    image = Image.fromarray(pixels)
    (opaque(image) if flatten or kind == "jpeg" else image).save(buffer, kind, **options)
    return buffer.getvalue()
