"""How the FLUX models fit a picture that they read as a reference."""

from math import sqrt

from PIL import Image

from impasto.catalog.inputs import Picture, Size, opaque


def within_a_megapixel(picture: Image.Image) -> Size:
    """The picture's size, or a smaller one of its shape."""
    scale = min(1.0, sqrt(1024 * 1024 / (picture.width * picture.height)))
    return int(picture.width * scale), int(picture.height * scale)


def in_whole_tokens(picture: Image.Image, token_side: int, is_canvas: bool) -> Picture:
    """The middle of the picture, within a megapixel. A canvas is scaled and not cut, to lie where the sample does."""
    scaled = opaque(picture).resize(within_a_megapixel(picture), Image.Resampling.LANCZOS)
    width, height = (side // token_side * token_side for side in scaled.size)
    if is_canvas:
        return Picture.of(scaled, (width, height))
    left = (scaled.width - width) // 2
    top = (scaled.height - height) // 2
    return Picture.of(scaled.crop((left, top, left + width, top + height)))
