"""Reads pictures as people have them, into what they show: upright, sRGB, 8 bits, and RGB or RGBA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from impasto.catalog.inputs import Size
from impasto.errors import RequestError, one_line
from impasto.media.colour_profiles import in_srgb
from impasto.media.picture_headers import FORMATS, decoding_bytes, open_picture, opening_bytes

MAX_INPUT_PIXELS = 2**26  # a 64-megapixel camera's
MAX_INPUT_BYTES = 64 * 2**20

# What sets a picture upright, by its EXIF orientation. From 5 on, that swaps its sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_SIDES = (5, 6, 7, 8)


@dataclass(frozen=True)
class PictureHeader:
    """What is known of a picture's file before it is decoded."""

    size: Size  # upright
    may_be_transparent: bool
    reading_bytes: int  # the most memory that `read_picture` takes


def read_header(file: bytes, name: str = "image", param: str | None = None) -> PictureHeader:
    """It decodes nothing, and takes at most `opening_bytes` of memory."""
    with _refusing(name, param):
        image = _open(file, name)
        is_turned = image.format != "TIFF" and _orientation(image) in _SWAPS_SIDES  # Pillow turns a TIFF itself
        size = (image.height, image.width) if is_turned else image.size
        return PictureHeader(size, image.has_transparency_data, opening_bytes(file) + decoding_bytes(image))


def read_picture(source: Any, name: str = "image", param: str | None = None) -> Image.Image:
    """From a file's bytes, a path, a PIL image or an array. A server passes bytes alone."""
    with _refusing(name, param):
        image = _open(source, name)
        image.load()
        orientation = _orientation(image)
        # Each step lets go of the copy before it.
        image = _in_8_bits(image)
        image = image.transpose(_TURNS[orientation]) if orientation in _TURNS else image.copy()
        return _plain(image)


def read_mask(source: Any, name: str = "mask", param: str | None = None) -> Image.Image:
    """White where a picture may change: the transparent part, as OpenAI has it; if there is none, the white part."""
    picture = read_picture(source, name, param)
    has_hole = picture.mode == "RGBA" and np.asarray(picture.getchannel("A")).min() < 128  # not just a soft edge
    mask = ImageOps.invert(picture.getchannel("A")) if has_hole else picture.convert("L")
    if np.asarray(mask).max() < 128:
        raise RequestError(f"{name} marks nothing to change: it has no transparent part and no white part", param=param)
    return mask


def file_bytes(source: Any) -> Any:
    """Of a path. Anything else is given back."""
    try:
        return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {os.fspath(source)!r:.200}: {one_line(error)}") from None


@contextmanager
def _refusing(name: str, param: str | None) -> Iterator[None]:
    """Turns whatever Pillow raises into a refusal of the picture."""
    try:
        yield
        return
    except RequestError:
        raise
    except UnidentifiedImageError:
        problem = f"is not a picture in one of the formats {', '.join(FORMATS)}, or is damaged"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        problem = f"has more than {MAX_INPUT_PIXELS} pixels"
    except Exception as error:  # each of Pillow's decoders fails in its own way
        problem = f"is truncated or damaged ({one_line(error)})"
    raise RequestError(f"{name} {problem}", param=param)


def _open(source: Any, name: str) -> Image.Image:
    source = file_bytes(source)
    if isinstance(source, bytes):
        image = open_picture(source)
    elif isinstance(source, np.ndarray) and source.dtype == np.uint8:
        image = Image.fromarray(source)
    elif isinstance(source, Image.Image):
        image = source
    else:
        kind = f"{getattr(source, 'dtype', '')} {type(source).__name__}".strip()
        raise RequestError(f"{name} must be a PIL image, a uint8 array, a path or bytes (got {kind})")
    if image.width * image.height > MAX_INPUT_PIXELS:  # known from the header, before anything is decoded
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers also ignore metadata that is broken
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # a PNG's own method decodes it
    return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys, not scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    deep = np.asarray(image)
    levels = np.multiply(deep, 255 if image.mode == "F" else 1 / 257, dtype=np.float32)
    grey = Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # a TIFF whose zero is white
        grey = ImageOps.invert(grey)
    grey.info = dict(image.info)
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(Image.fromarray(deep != clear))
    return grey


def _plain(image: Image.Image) -> Image.Image:
    """The picture as sRGB, with alpha only if some of it is transparent. It may change the one that it is given."""
    profile = image.info.get("icc_profile")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        image = in_srgb(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info.clear()
    if alpha is not None and alpha.getextrema() != (255, 255):
        image.putalpha(alpha)
    return image
