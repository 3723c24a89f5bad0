"""Applies the colour profile that a picture's file holds."""

import io
from contextlib import suppress
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_SAMPLE_COLOURS = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """An L, RGB or CMYK picture as sRGB. As in a viewer, a profile that is broken or does not fit is ignored."""
    with suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), image.mode, "RGB")
        if image.mode != "RGB" or _changes_colours(transform):
            return transform.apply(image)
    return image


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether it does more than round. A profile's name does not tell: "Linear sRGB" is not sRGB."""
    changed = np.asarray(transform.apply(Image.fromarray(_SAMPLE_COLOURS)), np.int16)
    return bool(np.abs(changed - _SAMPLE_COLOURS).max() > 1)
