"""Writes an uncompressed PNG. Pillow tries every filter on each row even then, which takes most of its time."""

import struct
import zlib

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channels: grey and RGB, each without and with alpha
_CHUNK_BYTES = 2**20


def uncompressed_png(pixels: np.ndarray, text: bytes = b"") -> bytes:
    """`pixels` are bytes, as (height, width) or (height, width, channels). `text` is the data of a tEXt chunk."""
    height, width, channels = np.atleast_3d(pixels).shape
    rows = np.zeros((height, 1 + width * channels), np.uint8)  # each begins with its filter, and 0 is none
    rows[:, 1:] = pixels.reshape(height, -1)
    stream = memoryview(zlib.compress(rows.data, level=0))
    parts = [SIGNATURE, *_chunk(b"IHDR", struct.pack("!IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0))]
    if text:
        parts += _chunk(b"tEXt", text)
    for start in range(0, len(stream), _CHUNK_BYTES):
        parts += _chunk(b"IDAT", stream[start : start + _CHUNK_BYTES])
    return b"".join([*parts, *_chunk(b"IEND", b"")])


def _chunk(kind: bytes, data: bytes | memoryview) -> list[bytes | memoryview]:
    """A chunk in parts, so that its data is copied only once."""
    return [struct.pack("!I", len(data)), kind, data, struct.pack("!I", zlib.crc32(data, zlib.crc32(kind)))]
