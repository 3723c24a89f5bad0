"""Reads pictures as people have them, into what they show: upright, sRGB, 8 bits, and RGB or RGBA."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from impasto.errors import RequestError, one_line

MAX_INPUT_PIXELS = 2**26  # a 64-megapixel camera's
MAX_INPUT_BYTES = 64 * 2**20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # others may run an outside program


def read_picture(source: Any, name: str = "image") -> Image.Image:
    """From a file's bytes, a path, a PIL image or an array. A server passes bytes alone."""
    try:
        image = _open(source, name)
        if image.width * image.height > MAX_INPUT_PIXELS:  # known from the header, before anything is decoded
            raise Image.DecompressionBombError
        image.load()
        return _plain(_upright(_in_8_bits(image)))
    except RequestError:
        raise
    except UnidentifiedImageError:
        problem = f"is not a picture in one of the formats {', '.join(_FORMATS)}, or is damaged"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        problem = f"has more than {MAX_INPUT_PIXELS} pixels"
    except Exception as error:  # each of Pillow's decoders fails in its own way
        problem = f"is truncated or damaged ({one_line(error)})"
    raise RequestError(f"{name} {problem}")


def read_mask(source: Any, name: str = "mask") -> Image.Image:
    """White where a picture may change: the transparent part, as OpenAI has it; if there is none, the white part."""
    picture = read_picture(source, name)
    mask = ImageOps.invert(picture.getchannel("A")) if picture.mode == "RGBA" else picture.convert("L")
    if np.asarray(mask).max() < 128:
        raise RequestError(f"{name} marks nothing to change: it has no transparent part and no white part")
    return mask


def file_bytes(source: Any) -> Any:
    """Of a path. Anything else is given back."""
    try:
        return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {os.fspath(source)!r:.200}: {one_line(error)}") from None


def _open(source: Any, name: str) -> Image.Image:
    source = file_bytes(source)
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    if not isinstance(source, Image.Image):
        kind = f"{getattr(source, 'dtype', '')} {type(source).__name__}".strip()
        raise RequestError(f"{name} must be a PIL image, a uint8 array, a path or bytes (got {kind})")
    return source


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # viewers also ignore metadata that is broken
        return ImageOps.exif_transpose(image)
    return image.copy()


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys, not scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    deep = np.asarray(image)
    grey = Image.fromarray((deep * (255 if image.mode == "F" else 1 / 257)).round().clip(0, 255).astype(np.uint8))
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # a TIFF whose zero is white
        grey = ImageOps.invert(grey)
    grey.info = dict(image.info)
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(Image.fromarray(deep != clear))
    return grey


def _plain(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers also ignore a profile that is broken or does not fit
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                image = ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    image = image.convert("RGB")
    image.info.clear()
    if alpha is not None and alpha.getextrema() != (255, 255):
        image.putalpha(alpha)
    return image
