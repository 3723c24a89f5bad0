"""Cuts a PNG down to the chunks that decide what it shows.

Pillow unpacks every text chunk and keeps every private one, so a small file can take hundreds of megabytes. And it
looks for an orientation behind the pixels only by decoding them.
"""

import struct
import zlib
from collections.abc import Iterator

from impasto.media.png import SIGNATURE

_MAX_CHUNKS = 2**18  # encoders write at most one for each row of pixels
_MAX_KEPT_BYTES = 2**22  # of a chunk that holds no pixels
_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING_TEXTS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_END = b"\0\0\0\0IEND\xaeB`\x82"


def essential_png(file: bytes) -> bytes:
    """The same picture, or an animation's first, with all that describes it standing before its pixels."""
    kept: dict[bytes, memoryview] = {}
    pixels = range(0)  # the first run of IDAT chunks
    for kind, span in _chunks(file):
        chunk = memoryview(file)[span.start : span.stop]
        if kind == b"IDAT":
            if not pixels or pixels.stop == span.start:
                pixels = range(pixels.start or span.start, span.stop)
        elif (name := _name_if_needed(kind, chunk)) and (not pixels or _is_whole(chunk)):
            kept.setdefault(name, chunk)
    end = _END if pixels.stop <= len(file) else b""  # a file that is cut short stays so
    return b"".join([SIGNATURE, *kept.values(), memoryview(file)[pixels.start : pixels.stop], end])


def _chunks(file: bytes) -> Iterator[tuple[bytes, range]]:
    """Each chunk's kind, and where it lies with its length and its checksum."""
    start = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        if start + 8 > len(file):
            return
        length, kind = struct.unpack_from("!I4s", file, start)
        if kind == b"IEND":
            return
        yield kind, range(start, start + 12 + length)
        start += 12 + length
    raise ValueError(f"it has more than {_MAX_CHUNKS} chunks")


def _name_if_needed(kind: bytes, chunk: memoryview) -> bytes | None:
    if len(chunk) > _MAX_KEPT_BYTES:
        return None
    if kind in _TEXTS:
        keyword = bytes(chunk[8:40]).partition(b"\0")[0]
        return keyword if keyword in _ORIENTING_TEXTS else None
    return kind if kind in _KEPT else None


def _is_whole(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
