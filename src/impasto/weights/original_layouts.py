"""Where each tensor of a diffusers network lies in the layout of the model's authors, by its family's table."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from impasto.catalog.original_names import Names, Shapes
from impasto.catalog.registry import installed
from impasto.weights.unet_layout import UNET_CLASS, unet_layout

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Origin:
    """The part of an original tensor that a diffusers tensor is."""

    key: str  # with no prefix such as model.diffusion_model.
    rows: tuple[range, ...]  # in order: a part of a fused layer, or swapped halves; none for a scalar


def all_origins(architecture: str, shapes: Shapes) -> list[dict[str, Origin]]:
    """`origins`, by each of the class's tables."""
    layout = installed().original_layout(architecture)
    return [origins(architecture, shapes, names) for names in (None, *(layout.other_names if layout else ()))]


def origins(architecture: str, shapes: Shapes, names: Names | None = None) -> dict[str, Origin]:
    """The origin of each tensor in the state dict of this diffusers class. A class without a table keeps its names."""
    layout = unet_layout(shapes) if architecture == UNET_CLASS else installed().original_layout(architecture)
    names = names or (layout.names if layout else {})
    place_in_table = {name: place for place, name in enumerate(names)}
    renamed = {key: _renamed(key, names) for key in shapes}
    rows_taken: Counter[str] = Counter()
    found = {}
    for key in sorted(shapes, key=lambda key: place_in_table.get(renamed[key][0], 0)):
        _, original = renamed[key]
        if not shapes[key]:
            found[key] = Origin(original, ())
            continue
        rows = range(rows_taken[original], rows_taken[original] + shapes[key][0])
        rows_taken[original] = rows.stop
        if layout and layout.has_swapped_halves(key, original, shapes):
            half = len(rows) // 2
            found[key] = Origin(original, (rows[half:], rows[:half]))
        else:
            found[key] = Origin(original, (rows,))
    return {key: found[key] for key in shapes}


def in_turns(places: dict[str, Origin], model: Any) -> dict[str, Origin]:
    """The same origins, where the parts of a fused tensor are interleaved and not stacked."""
    layout = installed().original_layout(type(model).__name__)
    parts = Counter(place.key for place in places.values())
    moved = {}
    for name, place in places.items():
        if layout and (turn := layout.rows_per_turn(place.key, model.config)):
            (rows,) = place.rows
            starts = range(rows.start // len(rows) * turn, parts[place.key] * len(rows), parts[place.key] * turn)
            moved[name] = Origin(place.key, tuple(range(start, start + turn) for start in starts))
    return places | moved


def _renamed(key: str, names: Names) -> tuple[str, str]:
    """The table's entry for the key, if it has one, and the key's original name."""
    block = _BLOCK_NUMBER.search(key)
    number = block[0] if block else ""
    for spelling in (_BLOCK_NUMBER.sub("#", key, count=1), key):
        beginning = spelling
        while beginning and beginning not in names:
            beginning = beginning.rpartition(".")[0]
        if "#" in beginning or (beginning and spelling == key):
            return beginning, (names[beginning] + spelling.removeprefix(beginning)).replace("#", number)
    return "", key
