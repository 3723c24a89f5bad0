"""Small outputs and records, and filters for `--filter` to name."""

import numpy as np

from impasto.delivery import Context, Delivery, Origin
from impasto.delivery.hooks import Hook
from impasto.delivery.record import Record
from impasto.filters import Picture, RefusedError
from impasto.request import Output, Sound

CONTEXT = Context("served", "acme")
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
CLIP = Output(np.stack([PIXELS] * 3), 7, 8.0, Sound(np.full((2, 6000), 0.1, np.float32), 16_000))
FORMATS = [("png", 100), ("png", 33), ("jpeg", 90), ("webp", 90), ("mp4", None)]


def record(**changes):
    values = dict(impasto=1, release="0", model="demo", has_paths=True, prompt="a ring", seed=7)
    values |= dict(generator_device="cpu", settings={}, asked={}, engine={}, weights={}, inputs={})
    return Record(**values | dict(merged_adapters=[], adapters=[]) | changes)


def delivery_with(*filters):
    return Delivery(tuple(Hook("test:filter", each) for each in filters))


def file_of(kind, quality=100, made=None, delivery=None):
    delivery = delivery or Delivery()
    origin = Origin(CONTEXT, made)
    return delivery.clip(CLIP, origin) if kind == "mp4" else delivery.still(PIXELS, origin, 7, kind, quality)


def passes(item):
    return None


async def waits(item):
    return None


def takes_two(item, more):
    return None


class Counter:
    def __init__(self):
        self.seen = 0

    def __call__(self, item):
        self.seen += 1


class Exits:
    def __init__(self):
        raise SystemExit(3)


class RefusesTheSecondPicture(Counter):
    def __call__(self, item):
        self.seen += isinstance(item, Picture)
        if self.seen == 2:
            raise RefusedError("one is enough")


counter = Counter()
