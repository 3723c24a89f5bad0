"""Videos as people have them give what a player shows, or a message that names the cause."""

import asyncio
import base64
import io
import random
import struct
from concurrent.futures import CancelledError
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from impasto.errors import RequestError
from impasto.media.deferred_pictures import Shelf
from impasto.media.input_videos import read_video, video_opening_bytes
from impasto.request import Request, Sound
from impasto.server.bodies.uploads import Uploads, take_uploads
from impasto.server.job_store import JobStore
from tests.support.clips import as_animation, as_video, sample_frames
from tests.support.requests import as_file, as_recording, sample_picture

FRAMES = sample_frames()
FAST_START = {"movflags": "frag_keyframe+empty_moov"}


def assert_shows(source, expected=FRAMES, levels=3):
    video = read_video(source)
    assert (video.frame_count, *video.size[::-1]) == expected.shape[:3]
    difference = np.abs(video.frames(len(expected), video.size).astype(int) - expected)
    assert difference.mean(axis=(1, 2)).max() < levels


def tagged(**tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return prepare


SAVED = {
    "h264": lambda: as_video(FRAMES),
    "fragmented": lambda: as_video(FRAMES, options=FAST_START),
    "bt709": lambda: as_video(FRAMES, prepare=tagged(colorspace=1)),
    "full range": lambda: as_video(FRAMES, prepare=tagged(color_range=2)),
    "h265 in 10 bits": lambda: as_video(FRAMES, "mov", "libx265", "yuv420p10le"),
    "vp9": lambda: as_video(FRAMES, "webm", "libvpx-vp9"),
    "opencv": lambda: as_video(FRAMES, codec="mpeg4"),
    "xvid": lambda: as_video(FRAMES, "avi", "mpeg4"),
    "vp8": lambda: as_video(FRAMES, "webm", "libvpx"),
    "mpeg-2": lambda: as_video(FRAMES, "mov", "mpeg2video"),
    "mkv": lambda: as_video(FRAMES, "matroska"),
    "a late start": lambda: as_video(FRAMES, "matroska", first_pts=120),
    "prores": lambda: as_video(FRAMES, "mov", "prores_ks", "yuv422p10le"),
    "mjpeg": lambda: as_video(FRAMES, "avi", "mjpeg", "yuvj420p"),
    "gif": lambda: as_animation(FRAMES, "GIF"),
    "webp": lambda: as_animation(FRAMES, "WEBP", lossless=True),
}


@pytest.mark.parametrize("kind", SAVED)
def test_every_format_gives_the_same_frames(kind):
    file = SAVED[kind]()
    assert_shows(file, levels=4 if kind == "gif" else 3)  # which has 256 colours
    assert read_video(file).fps == (12.5 if kind in ("gif", "webp") else 12)


def test_frames_in_memory_and_a_path_are_videos_too(tmp_path):
    (tmp_path / "é clip.MP4").write_bytes(as_video(FRAMES))
    assert_shows(tmp_path / "é clip.MP4")
    for source in (FRAMES, list(FRAMES), [Image.fromarray(frame) for frame in FRAMES]):
        assert read_video(source).fps is None
        np.testing.assert_array_equal(read_video(source).frames(9, (96, 64)), FRAMES)


def test_frames_are_scaled_as_diffusers_scales_them():
    expected = [Image.fromarray(frame).resize((48, 16), Image.Resampling.LANCZOS) for frame in FRAMES[:5]]
    np.testing.assert_array_equal(read_video(FRAMES).frames(5, (48, 16)), expected)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_is_set_upright(quarters, mirrored):
    file = as_video(FRAMES, prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored))
    shown = np.rot90(FRAMES, quarters, axes=(1, 2))  # counter-clockwise, and then mirrored
    assert_shows(file, shown[:, :, ::-1] if mirrored else shown)


def test_pixels_that_are_not_square_are_stretched():
    file = as_video(sample_frames(size=(48, 64)), prepare=tagged(sample_aspect_ratio=Fraction(2)))
    assert_shows(file)


def test_a_trimmed_clip_lacks_the_frames_that_its_edit_list_hides():
    assert_shows(as_video(FRAMES, first_pts=-3), FRAMES[3:])


def test_a_browsers_recording_plays_at_the_rate_of_its_frames_times():
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as output:
        stream = output.add_stream("libvpx", rate=1000, width=96, height=64)
        for number, values in enumerate(sample_frames(31)):
            frame = av.VideoFrame.from_ndarray(values, format="rgb24")
            frame.pts = number * 100 // 3 + number % 2 * 4  # in milliseconds, and uneven
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    assert read_video(file.getvalue()).fps == 30


def test_transparent_parts_are_white():
    clear = np.concatenate([FRAMES, np.zeros_like(FRAMES[..., :1])], axis=-1)
    clear[:, :, 48:, 3] = 255
    expected = FRAMES.copy()
    expected[:, :, :48] = 255
    assert_shows(as_animation(clear, "WEBP", lossless=True), expected)
    assert_shows(as_animation(clear, "GIF", disposal=2), expected, levels=4)


def test_hdr_looks_as_it_does_on_a_plain_screen():
    greys = np.broadcast_to(np.linspace(20, 250, 96)[:, None], (2, 64, 96, 3))
    light = ((greys / 255) ** 2.4 * 203 / 10_000) ** 0.1593017578125  # ITU-R BT.2408 puts white at 203 nits
    signal = ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375  # PQ
    tags = tagged(colorspace=9, color_primaries=9, color_trc=16)
    assert_shows(as_video((signal * 65535).astype(np.uint16), "mov", "libx265", "yuv420p10le", prepare=tags), greys)


def claiming(size):
    """A small file whose header has this size."""
    file = bytearray(as_video(FRAMES, "avi", "mjpeg", "yuvj420p"))
    struct.pack_into("<ii", file, file.index(b"strf") + 12, *size)
    return bytes(file)


def with_huge_index():
    file = bytearray(as_video(FRAMES))
    struct.pack_into(">I", file, file.index(b"stsz") + 12, 2**30)
    return bytes(file)


def cut(file):
    return file[: len(file) * 2 // 3]


LONG = sample_frames(72)
REFUSED = {
    "empty": (lambda: b"", "is not a video in one of the formats MP4"),
    "a picture": (lambda: as_file(sample_picture()), "is not a video"),
    "a playlist": (lambda: b"ffconcat version 1.0\nfile clip.mp4\n", "is not a video"),
    "sound alone": (lambda: as_recording(Sound(np.zeros((1, 8000), np.float32), 8000), "mp4", "aac"), "no video track"),
    "a cut mp4": (lambda: cut(as_video(LONG)), "truncated"),
    "a cut stream": (lambda: cut(as_video(LONG, options=FAST_START)), "truncated"),
    "a cut webm": (lambda: cut(as_video(LONG, "webm", "libvpx-vp9")), "truncated"),
    "a cut webp": (lambda: cut(as_animation(LONG, "WEBP")), "damaged"),
    "a cut gif": (lambda: cut(as_animation(LONG, "GIF")), "truncated"),
    "huge frames": (lambda: claiming((16000, 16000)), "is 16000x16000, and a frame may have at most"),
    "a huge index": (with_huge_index, "more than 524288 packets"),
    "no frames": (list, "must be a path"),
    "one frame's array": (lambda: FRAMES[0], "must be a path"),
    "floats": (lambda: FRAMES / 255, "frame 1 of clip must be .* uint8"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_no_whole_video_is_refused_from_its_header(kind):
    make, cause = REFUSED[kind]
    with pytest.raises(RequestError, match=cause):
        read_video(make(), "clip", "video_reference")


def test_a_frame_that_is_larger_than_its_header_says_is_not_decoded():
    file = bytearray(as_video(sample_frames(2, (640, 480)), "avi", "mjpeg", "yuvj420p"))
    struct.pack_into("<ii", file, file.index(b"strf") + 12, 16, 16)
    with pytest.raises(RequestError, match="damaged"):
        read_video(bytes(file))


@pytest.mark.parametrize("kind", ["h264", "vp9", "mjpeg", "gif", "webp"])
def test_any_damage_gives_frames_or_a_refusal(kind):
    whole = SAVED[kind]()
    draw = random.Random(kind)
    refused = 0
    for _ in range(60):
        file = bytearray(whole)
        for _ in range(draw.randint(1, 12)):
            file[draw.randrange(draw.choice([100, len(file)]))] = draw.randrange(256)
        try:
            video_opening_bytes(bytes(file), param="video")
            video = read_video(bytes(file), param="video")
            assert video.frames(min(video.frame_count, 9), (32, 16)).shape[1:] == (16, 32, 3)
        except RequestError as error:
            assert error.param == "video"
            refused += 1
    assert refused


def test_decoding_ends_when_its_client_has_left():
    shelf = Shelf()
    shelf.is_wanted = False
    with pytest.raises(CancelledError):
        replace(read_video(as_video(FRAMES)), shelf=shelf).frames(9, (96, 64))


def test_an_outline_has_the_videos_measures_and_takes_no_memory():
    uploads = Uploads(video=as_video(sample_frames(5, (1280, 720))))
    outlined, reading_bytes = uploads.outlined_in(Request("a"), [])
    assert (outlined.video.size, outlined.video.frame_count, outlined.video.fps) == ((1280, 720), 5, 12)
    assert not any(outlined.video.frames(1000, (7680, 4320)).strides)
    assert reading_bytes > uploads.opening_bytes() > 1280 * 720 * 4


def test_a_video_comes_in_any_of_the_clients_fields():
    file = as_video(FRAMES)
    url = "data:video/mp4;base64," + base64.b64encode(file).decode()
    for fields in ({"video_reference": {"video_url": url}}, {"video_reference": [file]}, {"input_reference": file}):
        (name,) = fields
        uploads = asyncio.run(take_uploads(fields, ()))
        assert (uploads, uploads.params) == (Uploads(video=file), {("video", 0): name})
    picture = as_file(sample_picture(), "AVIF")  # which is built like an MP4
    assert asyncio.run(take_uploads({"input_reference": picture}, ())) == Uploads([picture])
    with pytest.raises(RequestError, match=r"may have one video \(got 2\)"):
        asyncio.run(take_uploads({"video_reference": file, "input_reference": file}, ()))


def test_a_stored_job_keeps_its_video_and_its_control_picture(tmp_path):
    uploads = Uploads([b"first", b"last"], b"mask", [b"voice"], control=b"edges", video=b"clip")
    store = JobStore(tmp_path, "model", "address")
    store.add({"id": "job"}, {}, uploads)
    store.close()
    store = JobStore(tmp_path, "model", "address")
    assert store.uploads("job") == uploads
    store.close()
