"""What the bytes of a film's or a recording's container show, before FFmpeg opens it."""

import re

_PACKET_TABLE = re.compile(rb"(?:stsz\0{4}.{4}|stz2\0{7}.|trun[\0\1]\0[\0-\x0f][\0-\5])(.{4})", re.DOTALL)
# MP4 and MOV, but not AVIF or HEIC, which are built alike; WebM and MKV; AVI.
_VIDEO_START = re.compile(
    rb".{4}(?:ftyp(?!avi[fs]|hei[cmsx]|hev[cx]|mif1|msf1)|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF.{4}AVI ", re.DOTALL
)


def is_video(file: bytes) -> bool:
    """Whether the file is in a container for video, and so is no picture."""
    return bool(_VIDEO_START.match(file))


def listed_packets(file: bytes) -> int:
    """How many packets an MP4's tables claim. Any other file has no such table."""
    return sum(int.from_bytes(table[1]) for table in _PACKET_TABLE.finditer(file))


def index_bytes(file: bytes) -> int:
    """The most memory that an open container takes. An MP4's index takes what its header says, however small it is."""
    return 16 * len(file) + 48 * listed_packets(file)
