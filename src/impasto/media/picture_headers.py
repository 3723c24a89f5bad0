"""Opens a picture's file without decoding it, and says how much memory the opening and the decoding can take.

The figures are upper bounds on what Pillow was measured to use. `benchmarks.front_memory` holds them to a real server.
"""

import io
import struct
from math import prod

from PIL import ExifTags, Image

from impasto.media.png import SIGNATURE
from impasto.media.png_chunks import essential_png

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # others may run an outside program

_MAX_HEADER_READS = 2**16  # Pillow keeps an object for each marker that it reads, and a marker may have four bytes
_MAX_TIFF_NUMBERS = 2**18  # enough for a strip in each row
_MAX_EXIF_BYTES = 2**20
_EXIF_GROWTH = 32  # eight bytes of a fraction become three Python objects
_TIFF_ORDERS = {b"II": "<", b"MM": ">"}
_TIFF_BYTE_TYPES = (1, 2, 7)  # whose values stay one string
_TIFF_OFFSETS = (ExifTags.Base.StripOffsets, ExifTags.Base.TileOffsets)

# For each pixel: the copies that turning, converting and laying on white make; and the decoder's own buffers.
_COPIES_BYTES = 18
_DECODER_BYTES = {"JPEG": 4, "MPO": 4, "WEBP": 12, "AVIF": 16, "TIFF": 8}


class _File(io.BytesIO):
    """A file that may be read only so many times."""

    reads_left: float = _MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise ValueError("its header has too many parts")
        return super().read(size)


def open_picture(data: bytes) -> Image.Image:
    """The picture with its header read. Raises for a header that would take more than `opening_bytes`."""
    if data.startswith(SIGNATURE):
        data = essential_png(data)
    elif _tiff_numbers(data) > _MAX_TIFF_NUMBERS:
        raise ValueError(f"its tags hold more than {_MAX_TIFF_NUMBERS} numbers")
    file = _File(data)
    image = Image.open(file, formats=FORMATS)
    file.reads_left = float("inf")
    if len(image.info.get("exif", b"")) > _MAX_EXIF_BYTES:  # no camera's; it is ignored, as broken metadata is
        del image.info["exif"]
    return image


def opening_bytes(data: bytes) -> int:
    """The most memory that it takes to open a file and to read its orientation."""
    if data[4:8] == b"ftyp":  # an AVIF's EXIF is parsed as the file opens
        exif = len(data)
    elif data.startswith(b"\xff\xd8"):  # so is a JPEG's, which comes in segments
        exif = min(len(data), 2**16 * (1 + data.count(b"Exif\0\0")))
    else:
        exif = min(len(data), _MAX_EXIF_BYTES)
    tags = 400 * min(_tiff_numbers(data), _MAX_TIFF_NUMBERS)
    unpacked = min(1000 * len(data), 2**24)  # a PNG's compressed texts and profile; a JPEG's markers
    return 4 * len(data) + _EXIF_GROWTH * exif + tags + unpacked


def decoding_bytes(image: Image.Image) -> int:
    """The most memory that it takes to decode an open picture and to make it plain, the result included."""
    needed = image.width * image.height * (_COPIES_BYTES + _DECODER_BYTES.get(image.format or "", 0))
    tags = getattr(image, "tag_v2", {})
    tile = prod(int(tags.get(side, 0)) for side in (ExifTags.Base.TileWidth, ExifTags.Base.TileLength))
    return needed + tile * _DECODER_BYTES["TIFF"]  # a tile may be larger than its picture


def _tiff_numbers(data: bytes) -> int:
    """How many numbers the tags of a TIFF's first picture hold. Pillow makes an object or more of each."""
    if (order := _TIFF_ORDERS.get(data[:2])) is None:
        return 0
    is_big = b"+" in data[2:4]
    head, count, entry = ("8xQ", "Q", "HHQ8x") if is_big else ("4xI", "H", "HHI4x")
    try:
        (start,) = struct.unpack_from(order + head, data)
        (entries,) = struct.unpack_from(order + count, data, start)
    except (struct.error, OverflowError):
        return 0
    size = struct.calcsize(order + entry)
    table = memoryview(data)[start + struct.calcsize(order + count) :][: min(entries, _MAX_HEADER_READS) * size]
    tags = struct.iter_unpack(order + entry, table[: len(table) // size * size])
    return sum(values for tag, kind, values in tags if kind not in _TIFF_BYTE_TYPES or tag in _TIFF_OFFSETS)
