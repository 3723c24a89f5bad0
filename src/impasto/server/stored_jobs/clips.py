"""Tells whether a stored clip is still the one that was written."""

import hashlib
from collections import Counter
from functools import lru_cache
from pathlib import Path

import av


def checksum_of(path: Path) -> str:
    """The file's SHA-256. A player asks for many ranges of one file, so it is read again only if it was touched."""
    status = path.stat()
    return _checksum(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _checksum(path: Path, state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def plays_whole(path: Path, frames: int) -> bool:
    """Whether a clip has all of its packets and frames, and decodes without a fault. For one with no checksum."""
    packets: Counter[int] = Counter()
    pictures = 0
    try:
        with av.open(str(path.absolute()), "r", format="mp4") as container:
            for stream in container.streams:
                if stream.codec_context is None:
                    return False
                stream.codec_context.options = {"err_detect": "explode"}  # by default, a decoder hides faults
            for packet in container.demux():
                decoded = [each for each in packet.decode() if isinstance(each, av.VideoFrame | av.AudioFrame)]
                if packet.is_corrupt or any(frame.is_corrupt for frame in decoded):
                    return False
                packets[packet.stream.index] += 1 if packet.size else 0
                pictures += sum(isinstance(frame, av.VideoFrame) for frame in decoded)
            return pictures == frames and all(packets[each.index] == each.frames for each in container.streams)
    except (av.FFmpegError, UnicodeDecodeError):
        return False
