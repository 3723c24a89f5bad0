"""Input pictures that hold no pixels until they must.

A family decides how its inputs are scaled, in hooks that see all of a request's pictures at once. Those hooks run
twice. On outlines they show, for free, what the request will keep. On deferred pictures they do the real scaling,
and each file is decoded only when its turn comes.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from PIL import Image

from impasto.catalog.inputs import Size

SHELF_BYTES = 2**27  # of decoded pictures that one request keeps, since a family may read each twice
PIXEL_BYTES = 4  # Pillow pads RGB

Decode = Callable[[], Image.Image]


class Shelf:
    """A request's latest decoded pictures: as many as fit in `SHELF_BYTES`, or one."""

    def __init__(self) -> None:
        self.is_wanted = True  # any thread may clear it, and then no further picture is decoded
        self._pictures: dict[Decode, Image.Image] = {}

    def get(self, decode: Decode, size: Size) -> Image.Image:
        if not self.is_wanted:
            raise CancelledError
        if decode not in self._pictures:
            pixels = size[0] * size[1] + sum(each.width * each.height for each in self._pictures.values())
            if pixels * PIXEL_BYTES > SHELF_BYTES:
                self._pictures.clear()
            self._pictures[decode] = decode()
        return self._pictures[decode]


class DeferredPicture(Image.Image):
    """A picture whose pixels are decoded when they are read, and may be forgotten again. It cannot be drawn on."""

    def __init__(self, mode: str, size: Size, decode: Decode, shelf: Shelf) -> None:
        super().__init__()
        self._mode = mode  # Pillow's plugins set these two in the same way
        self._size = size
        self._decode = decode
        self._shelf = shelf

    @property  # type: ignore[misc]
    def im(self) -> Any:
        return self._shelf.get(self._decode, self.size).im

    def load(self) -> Any:
        return self._shelf.get(self._decode, self.size).load()


class Outline(Image.Image):
    """A picture's size alone. Scaling and cutting it give other outlines; anything else finds it black.

    Each scaling adds to `scratch` the bytes that the real one would take.
    """

    def __init__(self, mode: str, size: Size, scratch: list[int]) -> None:
        super().__init__()
        self._mode = mode
        self._size = size
        self._scratch = scratch

    @property  # type: ignore[misc]
    def im(self) -> Any:
        return Image.new(self.mode, self.size, None).im

    def resize(self, size: Any, *_: Any, **__: Any) -> Image.Image:
        width, height = size
        # Pillow scales the rows first, at the old height. The result is then copied, to be cut and to be hashed.
        self._scratch.append(PIXEL_BYTES * width * (self.height + 3 * height))
        return Outline(self.mode, (width, height), self._scratch)

    def crop(self, box: Any = None) -> Image.Image:
        left, top, right, bottom = map(round, box or (0, 0, *self.size))
        return Outline(self.mode, (right - left, bottom - top), self._scratch)

    def convert(self, mode: str | None = None, *_: Any, **__: Any) -> Image.Image:
        return Outline(mode or self.mode, self.size, self._scratch)

    def tobytes(self, *_: Any, **__: Any) -> bytes:
        return b""

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """One black value, for every pixel. Pillow's own would have numpy read past the end of `tobytes`."""
        bands = len(self.getbands())
        shape = (self.height, self.width, bands) if bands > 1 else (self.height, self.width)
        return dict(version=3, typestr="|u1", shape=shape, strides=(0,) * len(shape), data=bytes(1))
