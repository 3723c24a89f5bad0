"""A colour profile counts by what it does, whatever its name."""

import struct

import numpy as np
from PIL import Image, ImageCms

from impasto.media.pictures import read_picture
from tests.support.requests import as_file, sample_picture

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_linear_light_is_converted_though_its_profile_is_named_for_srgb():
    curve = SRGB.rindex(b"para", 0, SRGB.rindex(b"chrm"))
    linear = SRGB[:curve] + b"para" + struct.pack(">IHHI", 0, 0, 0, 1 << 16) + SRGB[curve + 16 :]  # a gamma of 1
    levels = np.arange(16, 256, dtype=np.uint8)
    ramp = Image.fromarray(levels[None]).convert("RGB")
    expected = 255 * (1.055 * (levels / 255) ** (1 / 2.4) - 0.055)
    read = np.asarray(read_picture(as_file(ramp, icc_profile=linear)))
    np.testing.assert_allclose(read[0], np.stack([expected] * 3, axis=1), atol=1)


def test_srgb_under_another_name_changes_no_pixel():
    renamed = SRGB.replace("sRGB".encode("utf-16-be"), "odd!".encode("utf-16-be"))
    assert read_picture(as_file(sample_picture(), icc_profile=renamed)).tobytes() == sample_picture().tobytes()
