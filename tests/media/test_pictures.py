"""Input pictures as people have them give what a clean PNG of their look gives."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from impasto.errors import RequestError
from impasto.media.pictures import read_mask, read_picture
from tests.support.requests import as_file, sample_picture
from tests.support.stock import levels_apart

PICTURE = sample_picture()
GREY = PICTURE.convert("L")
# What is stored, for each EXIF orientation, when the picture looks upright.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("kind", "options", "loss"), [("JPEG", dict(quality=100, subsampling=0), 4), ("PNG", {}, 0)])
def test_a_rotated_photo_is_set_upright(orientation, kind, options, loss):
    (exif := Image.Exif())[0x0112] = orientation
    file = as_file(PICTURE.transpose(STORED[orientation]), kind, exif=exif, **options)
    assert levels_apart(read_picture(file), PICTURE) <= loss
    assert levels_apart(read_picture(Image.open(io.BytesIO(file))), PICTURE) <= loss


@pytest.mark.parametrize(
    ("file", "look"),
    [
        (as_file(PICTURE.convert("CMYK"), "TIFF"), PICTURE),
        (as_file(PICTURE.quantize(), "PNG"), PICTURE.quantize().convert("RGB")),
        (as_file(PICTURE.quantize(), "GIF"), PICTURE.quantize().convert("RGB")),
        (as_file(GREY), GREY.convert("RGB")),
        (as_file(GREY.convert("LA")), GREY.convert("RGB")),
        (as_file(GREY.convert("1")), GREY.convert("1").convert("RGB")),
        (as_file(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
        (as_file(Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF"), GREY.convert("RGB")),
        (as_file(PICTURE.convert("RGBA")), PICTURE),
        (as_file(PICTURE, "WEBP", lossless=True), PICTURE),
        (as_file(PICTURE, "BMP"), PICTURE),
        (as_file(PICTURE, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()), PICTURE),
        (as_file(PICTURE, icc_profile=b"broken"), PICTURE),
        (as_file(PICTURE, exif=b"Exif\0\0junkjunk"), PICTURE),
    ],
    ids=lambda value: "" if isinstance(value, Image.Image) else Image.open(io.BytesIO(value)).mode,
)
def test_every_mode_gives_what_it_shows(file, look):
    assert levels_apart(read_picture(file), look) == 0


def test_deep_greys_keep_their_transparency_and_their_sense():
    deep = Image.fromarray(np.array([[0, 1000, 65535]], np.uint16))
    assert np.asarray(read_picture(as_file(deep, transparency=1000)))[0, :, 3].tolist() == [255, 0, 255]
    assert np.asarray(read_picture(as_file(deep, "TIFF", tiffinfo={262: 0})))[0, :, 0].tolist() == [255, 251, 0]


def test_a_cmyk_jpeg_is_not_inverted():
    assert levels_apart(read_picture(as_file(PICTURE.convert("CMYK"), "JPEG", quality=100)), PICTURE) <= 2


def test_a_colour_profile_is_applied():
    """This one is sRGB with its red and blue swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "odd!".encode("utf-16-be"))
    assert levels_apart(read_picture(as_file(PICTURE, icc_profile=swapped)), np.asarray(PICTURE)[..., ::-1]) <= 1


def test_transparency_is_kept_in_each_of_its_forms():
    palette = PICTURE.quantize(4)
    hole = np.asarray(palette) == 2
    for file in (as_file(palette, transparency=2), as_file(palette, "GIF", transparency=2, optimize=False)):
        assert np.array_equal(np.asarray(read_picture(file))[..., 3] == 0, hole)
        assert np.array_equal(np.asarray(read_mask(file)) == 255, hole)


def test_a_mask_that_is_all_but_opaque_marks_by_white():
    mask = Image.new("RGBA", (8, 8), "black")
    mask.paste("white", (0, 0, 4, 8))
    mask.putpixel((7, 7), (0, 0, 0, 254))
    assert np.array_equal(np.asarray(read_mask(as_file(mask))), np.asarray(mask.convert("L")))


def test_a_mask_with_no_transparency_marks_by_white():
    marked = np.asarray(GREY) > 128
    assert np.array_equal(np.asarray(read_mask(as_file(Image.fromarray(marked).convert("RGBA")))) == 255, marked)
    with pytest.raises(RequestError, match="marks nothing"):
        read_mask(as_file(Image.new("RGB", (8, 8))))


@pytest.mark.parametrize("side", [8200, 12_000, 60_000])
def test_a_bomb_is_refused_from_its_header(side):
    file = bytearray(as_file(GREY))
    file[16:24] = struct.pack("!II", side, side)
    file[29:33] = struct.pack("!I", zlib.crc32(file[12:29]))
    with pytest.raises(RequestError, match="more than 67108864 pixels"):
        read_picture(bytes(file))


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP"]), st.floats(0, 0.95))
def test_a_truncated_file_is_refused(kind, share):
    file = as_file(PICTURE, kind)
    with pytest.raises(RequestError, match=r"truncated or damaged|not a picture"):
        read_picture(file[: int(len(file) * share)])
