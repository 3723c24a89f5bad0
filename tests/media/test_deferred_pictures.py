"""Inputs are known from their headers, and decoded one by one into just what they gave when decoded all at once."""

import io
import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFile

from impasto.catalog.model import open_model
from impasto.config.engine import EngineConfig
from impasto.engine.admission import held_bytes
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.media.deferred_pictures import SHELF_BYTES, DeferredPicture, Shelf
from impasto.media.picture_headers import open_picture
from impasto.media.pictures import read_header, read_mask, read_picture
from impasto.media.sounds import read_voice, voice_reading_bytes
from impasto.request import Request
from impasto.server.bodies.uploads import Uploads
from tests.support import heavy_files as heavy
from tests.support.checkpoints import FAMILIES
from tests.support.requests import as_file, as_recording, sample_picture, sample_voice
from tests.support.selection import slow

PICTURE = sample_picture(size=(100, 70))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def refuse_to_decode(image):
    raise AssertionError("a picture was decoded")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "size"), [(3, (100, 70)), (6, (70, 100))])
def test_a_header_gives_the_upright_size_with_nothing_decoded(kind, orientation, size, monkeypatch):
    file = as_file(PICTURE, kind, exif=turned(orientation))
    assert read_picture(file).size == size
    monkeypatch.setattr(ImageFile.ImageFile, "load", refuse_to_decode)
    assert read_header(file).size == size


def test_a_png_may_give_its_orientation_after_its_pixels():
    chunk = heavy.png_chunk(b"eXIf", turned(6).tobytes().removeprefix(b"Exif\0\0"))
    file = heavy.with_chunks(as_file(PICTURE), chunk, after_pixels=True)
    assert read_header(file).size == (70, 100)
    assert np.array_equal(read_picture(file), PICTURE.transpose(Image.Transpose.ROTATE_270))


def test_a_pngs_texts_are_never_unpacked():
    file = heavy.png_of_texts(as_file(PICTURE))
    assert open_picture(file).info == {}
    assert np.array_equal(read_picture(file), PICTURE)


@pytest.mark.parametrize("default_image", [False, True])
def test_an_animated_png_gives_pillows_first_frame(default_image):
    others = [sample_picture(seed, PICTURE.size) for seed in (1, 2)]
    file = as_file(PICTURE, save_all=True, append_images=others, default_image=default_image)
    assert np.array_equal(read_picture(file), Image.open(io.BytesIO(file)))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (heavy.jpeg_of_markers(10**5), "too many parts"),
        (heavy.tiff_of_strips(10**6), "numbers"),
        (heavy.with_chunks(as_file(PICTURE), heavy.png_chunk(b"prIv", b"") * 2**18), "chunks"),
    ],
    ids=["JPEG", "TIFF", "PNG"],
)
def test_a_header_that_would_grow_as_it_is_read_is_refused(file, cause):
    with pytest.raises(RequestError, match=cause):
        read_header(file)


def test_a_recording_is_counted_by_what_its_header_claims():
    assert voice_reading_bytes(heavy.mp4_of_packets(10**8)) > 24 * 10**8  # FFmpeg's index has 24 bytes for each
    assert voice_reading_bytes(as_recording(sample_voice(), "mp4", "aac")) < 2**28
    with pytest.raises(RequestError, match="its rate is 2000000000 Hz"):
        read_voice(heavy.wav_at_rate(2 * 10**9))


def test_a_large_picture_is_forgotten_before_the_next_is_decoded():
    size = (8192, SHELF_BYTES // 8192 // 4)
    made = []

    def decode():
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(picture := Image.new("L", size, None)))
        return picture

    shelf = Shelf()
    for picture in [DeferredPicture("L", size, lambda: decode(), shelf) for _ in range(3)]:
        picture.crop((0, 0, 1, 1))
        picture.crop((1, 1, 2, 2))
    assert len(made) == 3


@pytest.mark.parametrize(
    "family",
    [
        "flux2-klein",
        "qwen-edit-2511",
        *map(slow, ["qwen-layered", "longcat-edit", "wan21-i2v", "omnigen2", "hunyuan-instruct", "dreamid"]),
        slow("sdxl-inpaint"),
    ],
)
def test_outlines_foretell_the_inputs_and_deferred_pictures_give_the_same_pixels(family, checkpoint, monkeypatch):
    spec = FAMILIES[family]
    config = EngineConfig(model=str(checkpoint(family)))
    intake = Intake(open_model(config), config)
    files = [as_file(sample_picture(0, (100, 70), "RGBA")), as_file(PICTURE, "JPEG", exif=turned(6))][: spec.pictures]
    mask = as_file(sample_picture(3, (100, 70), "RGBA")) if intake.defaults.takes_mask else None
    voices = [as_recording(sample_voice())] * spec.voices
    uploads = Uploads(files, mask, voices)
    request = Request("a cat", spec.request)
    decoded = replace(
        request,
        pictures=list(map(read_picture, files)),
        mask=mask and read_mask(mask),
        voices=list(map(read_voice, voices)),
    )
    (expected,) = intake.jobs("id", decoded)
    (deferred,) = intake.jobs("id", uploads.added_to(request))
    assert replace(deferred.settings.inputs, voices=()) == replace(expected.settings.inputs, voices=())

    monkeypatch.setattr(ImageFile.ImageFile, "load", refuse_to_decode)
    (outlined,) = intake.jobs("id", uploads.outlined_in(request, [])[0])
    assert (outlined.settings.size, outlined.tokens) == (expected.settings.size, expected.tokens)
    assert held_bytes([outlined]) == held_bytes([expected])
