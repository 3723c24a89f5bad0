"""The two forms in which a family gives its authors' names for its weights, which ComfyUI's files keep."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]  # of tensors, by key
Names = dict[str, str]
Renaming = Mapping[str, str]  # patterns and their replacements, for a part whose tensors only change their names

FINAL_LAYER = {"norm_out.linear": "final_layer.adaLN_modulation.1", "proj_out": "final_layer.linear"}  # as in DiT


@dataclass(frozen=True)
class OriginalLayout:
    """How a network's authors name and fuse its tensors.

    `names` gives the original name for the beginning of a diffusers name, and the longest beginning wins. `#` is a
    block's number. Names that share an original are stacked in it, in the table's order.
    """

    names: Names
    other_names: tuple[Names, ...] = ()  # further tables, where files come in more than one original layout

    def has_swapped_halves(self, key: str, original: str, shapes: Shapes) -> bool:
        """Whether the tensor is of a closing modulation: diffusers has its scale first, and the originals its shift."""
        return key.startswith("norm_out.linear.")

    def rows_per_turn(self, original: str, config: Mapping[str, Any]) -> int | None:
        """Where the tensors that share an original take turns, as a head's query, key and value may: a turn's rows."""
        return None


def within(ours: str, theirs: str, names: Names) -> Names:
    """The names inside a module. What is not listed keeps its name there."""
    return {ours: theirs} | {f"{ours}.{name}": f"{theirs}.{original}" for name, original in names.items()}


def two_layers(ours: str, theirs: str, first: str, second: str) -> Names:
    """The names inside an embedder of two linear layers."""
    return within(ours, theirs, {"linear_1": first, "linear_2": second})


def renamed(name: str, rules: Renaming) -> str:
    """The name after every rule, in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
