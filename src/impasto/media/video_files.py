"""Reads a video's file through FFmpeg, into the frames that a player shows: upright, in sRGB, with 8 bits."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from math import isclose

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from PIL import Image

from impasto.catalog.inputs import Size
from impasto.media.containers import index_bytes, listed_packets

MAX_FRAME_PIXELS = 8192 * 4320

_FORMATS = "MP4, MOV, WebM, MKV, AVI, GIF, WebP"
_MAX_PACKETS = 2**19  # hours of picture and sound
# Other formats, such as playlists, may open files and URLs. No decoder may run as the file opens, before any check.
_OPTIONS = {"format_whitelist": "mp4,webm,avi,gif", "codec_whitelist": "none", "max_streams": "16"}
_CODED_MARGIN = 128  # a decoder rounds a frame's sides up to whole blocks
_SCRATCH_ROWS = 280  # of MPEG-4's decoder, which holds them to the limit on a frame too
_MP4V_SIZE = re.compile(rb"stsd.{12}mp4v.{24}(..)(..)", re.DOTALL)
_REFERENCE_FRAMES = 20  # that a decoder may hold
_COPIES_BYTES = 40  # for each pixel: the deepest frame, and the copies that converting, turning and scaling make
_DECODER_BYTES = 2**25
_LONGEST_GAP = 1.0  # seconds between the last packet and the end that the header claims
_RATE_TOLERANCE = 0.1
_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"  # which keeps white white
# What sets a frame upright, by the signs of the top left of its display matrix.
_TURNS: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class VideoProblem(Exception):
    """What is wrong with a video, as the rest of a sentence that begins with its name."""


@dataclass(frozen=True)
class VideoHeader:
    """What is known of a video before its frames are read."""

    size: Size  # as it is shown
    frame_count: int
    fps: float | None
    reading_bytes: int = 0  # the most memory that it takes to read the frames, beside those that are kept
    has_sound: bool = False


def opening_bytes(file: bytes) -> int:
    """The most memory that `read_header` takes. This decodes nothing."""
    with _opened(file) as (_, stream):
        return _DECODER_BYTES + index_bytes(file) + _COPIES_BYTES * _coded_pixels(stream)


def read_header(file: bytes) -> VideoHeader:
    """It decodes the first frame, which alone tells which way up the video is."""
    if file.startswith(b"GIF8") and not file.rstrip(b"\0\r\n").endswith(b"\0;"):  # its header claims no length
        raise VideoProblem("is truncated: it lacks the mark that ends a GIF")
    with _opened(file) as (container, stream):
        times = _frame_times(container, stream)
        has_sound = bool(container.streams.audio)
    with _opened(file) as (container, stream):
        if (first := next(container.decode(stream), None)) is None:
            raise VideoProblem("has no frames")
        width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
        is_on_its_side = _display_signs(first)[0] == 0
        size = (first.height, width) if is_on_its_side else (width, first.height)
        fps = _mean_rate(times, stream)
        references = _REFERENCE_FRAMES * _coded_pixels(stream) * first.format.padded_bits_per_pixel // 8
    return VideoHeader(size, len(times), fps, opening_bytes(file) + references, has_sound)


def read_frames(file: bytes) -> Iterator[Image.Image]:
    """The frames in turn, as RGB or RGBA. Their pixels may not be square, so scale them to the header's shape."""
    with _opened(file) as (container, stream):
        frames = container.decode(stream)
        for first in islice(frames, 1):
            turn = _TURNS.get(_display_signs(first))
            to_sdr = _sdr_filter(first) if first.color_trc in _HDR_TRANSFERS else None
            for number, frame in enumerate(chain([first], frames), 1):
                if frame.is_corrupt:
                    raise VideoProblem(f"is damaged at frame {number}")
                picture = _picture(frame, to_sdr)
                yield picture if turn is None else picture.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The file and its video track, whose decoder refuses any frame that is larger than the track says."""
    if listed_packets(file) > _MAX_PACKETS:
        raise _too_long()
    try:
        with av.open(io.BytesIO(file), "r", options=_OPTIONS, metadata_errors="replace") as container:
            stream = _video_track(container, file)
            stream.codec_context.options = {"max_pixels": str(_coded_pixels(stream))}
            stream.codec_context.thread_count = 1  # each further thread holds frames of its own
            yield container, stream
    except av.FFmpegError:
        raise VideoProblem(f"is not a video in one of the formats {_FORMATS}, or is truncated or damaged") from None


def _video_track(container: InputContainer, file: bytes) -> av.VideoStream:
    tracks = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
    if not tracks:
        raise VideoProblem("has no video track")
    track = tracks[0]
    if track.codec_context is None:
        raise VideoProblem("is in a codec that cannot be decoded here; H.264, H.265, VP9 and AV1 can")
    # OpenCV's codec. FFmpeg leaves its size to the decoder, which has not run yet.
    if not track.codec_context.width and (size := _MP4V_SIZE.search(file)):
        track.codec_context.width, track.codec_context.height = map(int.from_bytes, size.groups())
    width = track.codec_context.width
    height = track.codec_context.height
    if width * height > MAX_FRAME_PIXELS:
        raise VideoProblem(f"is {width}x{height}, and a frame may have at most {MAX_FRAME_PIXELS} pixels")
    return track


def _coded_pixels(stream: av.VideoStream) -> int:
    width = stream.codec_context.width + _CODED_MARGIN
    return max(width * (stream.codec_context.height + _CODED_MARGIN), (width + _CODED_MARGIN) * _SCRATCH_ROWS)


def _too_long() -> VideoProblem:
    return VideoProblem(f"has more than {_MAX_PACKETS} packets; cut it to the part that is wanted")


def _frame_times(container: InputContainer, stream: av.VideoStream) -> list[int | None]:
    """When a player shows each frame, by its packet. Raises for a file that ends before its header says."""
    shown: list[int | None] = []
    last_seconds = 0.0
    for number, packet in enumerate(container.demux()):
        if number > _MAX_PACKETS:
            raise _too_long()
        if packet.is_corrupt:
            raise VideoProblem(f"is truncated or damaged after {len(shown)} frames")
        if packet.size and packet.stream is stream and not packet.is_discard:  # a trimmed clip keeps hidden frames
            shown.append(packet.pts)
        if packet.pts is not None and packet.time_base:
            last_seconds = max(last_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    claimed_seconds = (container.duration or 0) / av.time_base
    if claimed_seconds - last_seconds > _LONGEST_GAP:
        raise VideoProblem(f"is truncated: it ends after {last_seconds:.1f} of its {claimed_seconds:.1f} seconds")
    return shown


def _mean_rate(times: list[int | None], stream: av.VideoStream) -> float | None:
    """The rate that the file declares, unless its frames' times belie that, as in a browser's recording."""
    declared = float(stream.average_rate or stream.guessed_rate or 0)
    known = [time for time in times if time is not None]
    if not known or max(known) == min(known) or not stream.time_base:
        return declared or None
    measured = float((len(known) - 1) / ((max(known) - min(known)) * stream.time_base))
    return declared if isclose(declared, measured, rel_tol=_RATE_TOLERANCE) else round(measured, 2)


def _display_signs(frame: av.VideoFrame) -> tuple[int, ...]:
    """The turn and the mirroring that the file asks of a player, to the nearest quarter turn."""
    if (matrix := frame.side_data.get(SideData.DISPLAYMATRIX)) is None:
        return 1, 0, 0, 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.int64)
    is_on_its_side = abs(corner[1]) > abs(corner[0])
    return tuple(np.sign(corner * ((0, 1, 1, 0) if is_on_its_side else (1, 0, 0, 1))).tolist())


def _sdr_filter(frame: av.VideoFrame) -> av.filter.Graph:
    """A filter for frames like this one. Phones film in HDR, which looks washed out if it is read as it is."""
    layout = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
    graph = av.filter.Graph()
    source = graph.add("buffer", f"{layout}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(source, graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink"))
    graph.configure()
    return graph


def _picture(frame: av.VideoFrame, to_sdr: av.filter.Graph | None) -> Image.Image:
    if to_sdr is not None:
        to_sdr.vpush(frame)
        frame = to_sdr.vpull()
    has_alpha = any(component.is_alpha for component in frame.format.components)
    return Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
