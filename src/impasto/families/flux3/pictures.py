"""The sizes at which FLUX 3 and its prompt upsampler read a request's pictures."""

from math import ceil, sqrt

import numpy as np
from PIL import Image

from impasto.catalog.inputs import Size

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MOST_PIXELS = 4 * 1024 * 1024  # of a lone reference, with its margins
_LONGEST_SIDE = 4096
_SHORTEST_SIDE = 64
_UPSAMPLER_GRID = 32


def lone_size(picture: Image.Image, token_side: int) -> Size:
    """The size of a lone reference, which is its own unless that is too large."""
    scale = min(1.0, sqrt(_MOST_PIXELS / (picture.width * picture.height)), _LONGEST_SIDE / max(picture.size))
    while True:
        size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        width, height = with_margins(size, token_side)
        if width * height <= _MOST_PIXELS:
            return size
        scale *= 0.995


def with_margins(size: Size, token_side: int) -> Size:
    """A lone reference's size once it is padded to whole tokens."""
    width, height = (max(_SHORTEST_SIDE, ceil(side / token_side) * token_side) for side in size)
    return width, height


def inside_margins(size: Size, token_side: int) -> Box:
    """Where a lone reference of this size lies once it is padded."""
    width, height = with_margins(size, token_side)
    left = (width - size[0]) // 2
    top = (height - size[1]) // 2
    return left, top, left + size[0], top + size[1]


def padded(picture: Image.Image, token_side: int) -> Image.Image:
    """A lone reference, with its reflection in its margins."""
    width, height = with_margins(picture.size, token_side)
    left, top, right, bottom = inside_margins(picture.size, token_side)
    margins = (top, height - bottom), (left, width - right), (0, 0)
    pixels = np.asarray(picture)
    if min(picture.size) > token_side:
        return Image.fromarray(np.pad(pixels, margins, mode="reflect"))
    return Image.fromarray(np.pad(pixels, margins, mode="symmetric"))


def upsampler_size(picture: Image.Image, count: int) -> Size:
    """The size at which the upsampler sees one of `count` pictures."""
    most_pixels = {1: 1024, 2: 724}.get(count, 512) ** 2
    across, down = (max(1, round(side / _UPSAMPLER_GRID)) for side in picture.size)
    if across * down * _UPSAMPLER_GRID**2 > most_pixels:
        reduction = sqrt(picture.width * picture.height / most_pixels)
        across, down = (max(1, int(side / reduction / _UPSAMPLER_GRID)) for side in picture.size)
    return across * _UPSAMPLER_GRID, down * _UPSAMPLER_GRID
