"""Where each format keeps Impasto's note: one line of printable ASCII, of any length, that standard tools show."""

import re
import struct
from html import escape, unescape
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

MP4_TAG = "comment"
_PNG_KEYWORD = "impasto"
_JPEG_COMMENT = b"\xff\xfe"
_JPEG_PREFIX = b"impasto:"  # of each comment segment that holds a part of the note
_JPEG_PART_BYTES = 65_000  # a segment's length has 16 bits
_XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:impasto="urn:impasto:xmp:1"><impasto:record>{}</impasto:record>'
    "</rdf:Description></rdf:RDF></x:xmpmeta>"
)
# Not an XML parser, which would expand a stranger's entities.
_IN_XMP = re.compile(rb"<impasto:record>([^<]*)")


def png_text(note: str) -> bytes:
    """The data of the PNG's tEXt chunk."""
    return f"{_PNG_KEYWORD}\0{note}".encode("ascii")


def save_options(kind: str, note: str) -> dict[str, Any]:
    """The options with which Pillow saves the note in a PNG, a JPEG or a WebP."""
    if kind == "png":
        chunks = PngInfo()
        chunks.add(b"tEXt", png_text(note))
        return {"pnginfo": chunks}
    if kind == "jpeg":
        return {"extra": _jpeg_comments(note.encode("ascii"))}
    return {"xmp": _XMP.format(escape(note, quote=False)).encode("ascii")}


def note_in(picture: Image.Image) -> str | None:
    """The note of an open picture, whose pixels need not be decoded."""
    comments = [data for name, data in getattr(picture, "applist", ()) if name == "COM"]
    if parts := [data.removeprefix(_JPEG_PREFIX) for data in comments if data.startswith(_JPEG_PREFIX)]:
        return b"".join(parts).decode(errors="replace")
    if _PNG_KEYWORD in picture.info:
        return str(picture.info[_PNG_KEYWORD])
    xmp = picture.info.get("xmp")
    if isinstance(xmp, bytes) and (found := _IN_XMP.search(xmp)):
        return unescape(found[1].decode(errors="replace"))
    return None


def _jpeg_comments(note: bytes) -> bytes:
    segments = []
    for start in range(0, len(note), _JPEG_PART_BYTES):
        data = _JPEG_PREFIX + note[start : start + _JPEG_PART_BYTES]
        segments.append(_JPEG_COMMENT + struct.pack("!H", 2 + len(data)) + data)
    return b"".join(segments)
