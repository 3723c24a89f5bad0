"""Files that are small to send and large to read, for the tests and the benchmark of the front's memory."""

import struct
import zlib

from PIL import Image

from tests.support.requests import as_file, as_recording, sample_voice


def flat(side, mode="RGB", kind="PNG", **options):
    return as_file(Image.new(mode, (side, side), "white" if mode == "L" else 0), kind, **options)


def png_chunk(kind, data):
    return struct.pack("!I", len(data)) + kind + data + struct.pack("!I", zlib.crc32(kind + data))


def with_chunks(png, chunks, after_pixels=False):
    place = len(png) - 12 if after_pixels else 33  # before IEND, or after IHDR
    return png[:place] + chunks + png[place:]


def png_of_texts(png):
    """Sixty compressed texts of a million characters, which an emoji widens to four bytes each."""
    text = zlib.compress(("\N{CAT}" + "a" * 10**6).encode())
    return with_chunks(png, b"".join(png_chunk(b"iTXt", b"note%d\0\1\0\0\0" % n + text) for n in range(60)))


def jpeg_of_markers(count):
    jpeg = flat(64, kind="JPEG")
    return jpeg[:2] + b"\xff\xe5\0\2" * count + jpeg[2:]


def tiff_of_strips(count):
    """One grey pixel, in a file that lists `count` strips."""
    tags = [(256, 4, 1, 1), (257, 4, 1, 1), (258, 3, 1, 8), (262, 3, 1, 1), (273, 3, count, 86), (278, 4, 1, 1)]
    table = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4) + bytes(2 * count)


def mp4_of_packets(count):
    """A short recording whose index claims `count` packets."""
    file = bytearray(as_recording(sample_voice(), "mp4", "aac"))
    struct.pack_into("!II", file, file.rindex(b"stsz") + 8, 1, count)
    struct.pack_into("!I", file, file.rindex(b"stsc") + 16, count)
    return bytes(file)


def wav_at_rate(rate):
    file = bytearray(as_recording(sample_voice(), "wav", "pcm_s16le"))
    struct.pack_into("<I", file, 24, rate)
    return bytes(file)
