"""The demo model's world: one coloured shape on a plain background, drawn and recognised by rule."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 80, 220),
    "yellow": (245, 220, 50),
    "orange": (245, 140, 30),
    "purple": (140, 60, 180),
    "black": (20, 20, 20),
    "white": (245, 245, 245),
}

# Signed distance from the outline, negative inside. Every shape fills the box from -1 to 1.
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "circle": lambda x, y: np.hypot(x, y) - 1,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - 1,
    "triangle": lambda x, y: np.maximum((2 * abs(x) - y - 1) / 5**0.5, y - 1),
    "cross": lambda x, y: np.maximum(np.maximum(abs(x), abs(y)) - 1, np.minimum(abs(x), abs(y)) - 0.33),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.77) - 0.23,
}

PHRASINGS = (
    "a {colour} {shape} on a {background} background",
    "A {colour} {shape} on a {background} background.",
    "a {colour} {shape} on {background}",
    "{colour} {shape} on {background} background",
    "{colour} {shape}, {background} background",
    "a {colour} {shape}",
)


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    background: str

    def prompt(self, phrasing: str = PHRASINGS[0]) -> str:
        return phrasing.format(**vars(self))


def random_scene(rng: random.Random) -> Scene:
    colour, background = rng.sample(list(COLOURS), 2)
    return Scene(rng.choice(list(SHAPES)), colour, background)


def draw(scene: Scene, height: int, width: int, rng: random.Random, variety: float = 1.0) -> np.ndarray:
    """An antialiased (height, width, 3) picture with values from 0 to 255, of random size and place."""
    side = min(height, width)
    radius = (0.325 + variety * rng.uniform(-0.055, 0.055)) * side
    centre_y, centre_x = (length / 2 + variety * rng.uniform(-0.08, 0.08) * side for length in (height, width))
    y, x = np.mgrid[:height, :width].astype(np.float32) + 0.5
    distance = SHAPES[scene.shape]((x - centre_x) / radius, (y - centre_y) / radius) * radius
    cover = np.clip(0.5 - distance / 1.5, 0, 1)[..., None]
    return (cover * COLOURS[scene.colour] + (1 - cover) * COLOURS[scene.background]).astype(np.float32)


def recognise(pixels: np.ndarray) -> Scene | None:
    """What a picture shows, or None if it is not one clean shape on a plain background.

    Each pixel takes the nearest named colour. The border gives the background and the commonest other colour gives
    the figure; the two must cover 93% of the picture. The figure must overlap a shape fitted to its bounding box
    by 85% (intersection over union), and the best such shape wins.
    """
    palette = np.array(list(COLOURS.values()))
    names = list(COLOURS)
    labels = ((pixels[:, :, None].astype(float) - palette) ** 2).sum(-1).argmin(-1)
    background = np.bincount(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])).argmax()
    others = labels[labels != background]
    if others.size < 0.05 * labels.size:
        return None
    colour = np.bincount(others).argmax()
    figure = labels == colour
    if (figure | (labels == background)).mean() < 0.93:
        return None
    rows, columns = np.nonzero(figure)
    box = figure[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    if not 0.8 < box.shape[0] / box.shape[1] < 1.25:
        return None
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n * 2 - 1 for n in box.shape), indexing="ij")
    templates = {name: distance(x, y) <= 0 for name, distance in SHAPES.items()}
    overlap, shape = max(((box & inside).sum() / (box | inside).sum(), name) for name, inside in templates.items())
    return Scene(shape, names[colour], names[background]) if overlap >= 0.85 else None
