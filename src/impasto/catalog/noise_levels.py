"""Tells from an adapter's name which of Wan 2.2's transformers it is for. The weights of the two look alike."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Literal

NoiseLevel = Literal["high", "low", "unclear", "unsaid"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_BEFORE_NOISE = re.compile(r"([a-z]*?)(high|low)[-_. ]?noise", re.IGNORECASE)
_ENDS_AN_ORDINARY_WORD = re.compile(r"[bfglps]low$|below$|thigh$")  # flow, slow, yellow
_TECHNICAL = re.compile(r"b?fp?|[a-z]|ep|epochs?|steps?|rank|dim|lora|lo|ra|model|wan|final|comfy|ui|scaled|fn")
_LEVELS = ("high", "low")


def noise_level(path: Path) -> NoiseLevel:
    """What the file's name says; or, if that is nothing, a folder's name such as `low_noise_model`."""
    level = _level_in(path.stem)
    if level != "unsaid":
        return level
    folder = path.parent.name
    return _only({folder.lower()}.intersection(_LEVELS) or _levels_before_noise(folder))


def _level_in(name: str) -> NoiseLevel:
    words = _WORD.findall(name)
    if levels := _levels_before_noise(name) or _levels_as_labels(words):
        return _only(levels)
    # A lone `high` needs no answer, since an adapter that says nothing goes to the high-noise transformer too.
    may_mean_low = any(word.lower() == "low" or word in ("L", "LN") for word in words)
    ends_in_low = any(match[2].lower() == "low" for match in _BEFORE_NOISE.finditer(name))
    return "unclear" if may_mean_low or ends_in_low else "unsaid"


def _levels_before_noise(name: str) -> set[str]:
    """As in `low_noise` and `styleLowNoise`, but not `flow_noise`."""
    levels = set()
    for match in _BEFORE_NOISE.finditer(name):
        last_word = _WORD.findall(match[1] + match[2])[-1].lower()
        if not _ENDS_AN_ORDINARY_WORD.search(last_word):
            levels.add(match[2].lower())
    return levels


def _levels_as_labels(words: list[str]) -> set[str]:
    """As in `ink_low_fp16` and `LOW_ink`, but not `low_poly`."""
    telling = [word for word in words if not _TECHNICAL.fullmatch(word.lower())]
    shouted = [word for word, following in pairwise(telling) if word.isupper() and not following.isupper()]
    return {word.lower() for word in shouted + telling[-1:]}.intersection(_LEVELS)


def _only(levels: set[str]) -> NoiseLevel:
    if len(levels) > 1:
        return "unclear"
    if not levels:
        return "unsaid"
    return "low" if "low" in levels else "high"
