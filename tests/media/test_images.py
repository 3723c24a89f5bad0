"""Pictures as they leave: Pillow reads back what was written, and JSON holds the files unchanged."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from impasto.media.images import encode_image
from impasto.server.json_files import Base64, to_json

MODES = {(): "L", (2,): "LA", (3,): "RGB", (4,): "RGBA"}
shapes = st.builds(
    lambda size, channels: size + channels, st.tuples(*[st.integers(1, 40)] * 2), st.sampled_from([*MODES])
)


def assert_reads_back(file, pixels):
    Image.open(io.BytesIO(file)).verify()  # every chunk's checksum
    image = Image.open(io.BytesIO(file))
    assert (image.format, image.mode) == ("PNG", MODES[pixels.shape[2:]])
    assert np.array_equal(image, pixels)


@given(arrays(np.uint8, shapes), st.sampled_from([100, 99, 98, 0]), st.booleans())
def test_a_png_is_lossless(pixels, quality, is_turned):
    pixels = pixels.swapaxes(0, 1)[::-1] if is_turned else pixels  # a view, whose memory is in another order
    assert_reads_back(encode_image(pixels, "png", quality), pixels)


@pytest.mark.parametrize("channels", MODES)
def test_a_large_png_is_lossless_and_holds_its_rows_as_they_are(channels):
    pixels = np.random.default_rng(0).integers(0, 256, (1100, 1001, *channels), np.uint8)
    file = encode_image(pixels)
    assert_reads_back(file, pixels)
    assert b"\0" + pixels[1].tobytes() in file


def test_a_flattened_png_has_white_for_what_was_transparent():
    pixels = np.array([[[1, 2, 3, 255], [9, 9, 9, 0]]], np.uint8)
    assert_reads_back(encode_image(pixels, flatten=True), np.array([[[1, 2, 3], [255, 255, 255]]], np.uint8))


@given(st.lists(st.tuples(st.text(st.characters()), st.binary())))
def test_files_in_json_are_base64_strings_whatever_text_stands_beside_them(pairs):
    framed = to_json([{text: Base64(file, b"a:"), "b": text} for text, file in pairs], before=b"<", after=b">")
    plain = [{text: "a:" + base64.b64encode(file).decode(), "b": text} for text, file in pairs]
    assert framed == f"<{json.dumps(plain, separators=(',', ':'))}>".encode()
