"""Tells from an adapter's name which of Wan 2.2's transformers it is for. The weights of the two look alike."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Literal

NoiseLevel = Literal["high", "low", "unclear", "unsaid"]
TRANSFORMERS: dict[NoiseLevel, str] = {"high": "transformer", "low": "transformer_2"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_BEFORE_NOISE = re.compile(r"([a-z]*?)(high|low)[-_. ]?noise", re.IGNORECASE)
_ENDS_AN_ORDINARY_WORD = re.compile(r"[bfglps]low$|(bunga|bar|har|mar)low$|below$|thigh$")  # flow, slow, yellow
_SHORT_BEFORE_NOISE = re.compile(r"((?<![A-Za-z])(?i:lo|hi)|Lo|Hi)(?=[-_. ]?(?i:noise))")
_JARGON = re.compile(r"(?i:ti2v|[tisv]2v|a?14b)|LoRA|LoKr|LoHa|DoRA")  # which would fall apart, or stick to a word
_PRECISION = re.compile(r"b?fp?|q|int|nf")
_TECHNICAL = re.compile(
    rf"{_PRECISION.pattern}|[a-z]|ep|epochs?|steps?|rank|dim|lora|model|wan|final|comfy|ui|scaled|fn|kj"
    r"|adapter|pytorch|weights|checkpoint|ckpt|last|best"
)
_LEVELS = ("high", "low")
_LONG_FORMS = {"hi": "high", "lo": "low"}
_LABELS = {"high": "high", "low": "low", "hn": "high", "ln": "low"}


def noise_level(path: Path, named: Path | None = None, root: Path | None = None) -> NoiseLevel:
    """What the file's name says; or, if that is nothing, the names of the folders around it, up to `root`.

    A folder is the adapter's own, and is read like a file, if the user `named` it or if it has every telling word of
    what it holds, as in `ink_low/epoch10`. The first other folder counts only if it is as plain as `low_noise_model`.
    """
    level = _level_in(path.stem)
    subject = _subject(path.stem)
    for folder in path.parents:
        if level != "unsaid":
            break
        words = _subject(folder.name)
        is_root = root is not None and folder.resolve() == root.resolve()
        is_adapters_own = not words or folder == named or subject <= words
        if is_root or not is_adapters_own:
            plain_levels = words if words <= set(_LEVELS) else set()
            return _only(_levels_before_noise(folder.name) or plain_levels)
        level = _level_in(folder.name)
        subject |= words
    return level


def _words(name: str) -> list[str]:
    return _WORD.findall(_JARGON.sub("_", name))


def _subject(name: str) -> set[str]:
    """The words that tell one adapter from another."""
    return {word for word in map(str.lower, _words(name)) if not _TECHNICAL.fullmatch(word)}


def _level_in(name: str) -> NoiseLevel:
    words = _words(name)
    if levels := _levels_before_noise(name) or _levels_as_labels(words):
        return _only(levels)
    # A lone `high` needs no answer, since an adapter that says nothing goes to the high-noise transformer too.
    lowered = [word.lower() for word in words]
    may_mean_low = "L" in words or "ln" in lowered or lowered[-1:] in (["l"], ["lo"])
    has_low = any(word.endswith("low") and not _ENDS_AN_ORDINARY_WORD.search(word) for word in lowered)
    ends_in_low = any(match[2].lower() == "low" for match in _BEFORE_NOISE.finditer(name))
    return "unclear" if may_mean_low or has_low or ends_in_low else "unsaid"


def _levels_before_noise(name: str) -> set[str]:
    """The levels that stand before the word noise, as in `low_noise` and `styleLoNoise`, but not `flow_noise`."""
    name = _SHORT_BEFORE_NOISE.sub(lambda match: f"_{_LONG_FORMS[match[1].lower()]}", name)
    levels = set()
    for match in _BEFORE_NOISE.finditer(name):
        last_word = _WORD.findall(match[1] + match[2])[-1].lower()
        if not _ENDS_AN_ORDINARY_WORD.search(last_word):
            levels.add(match[2].lower())
    return levels


def _levels_as_labels(words: list[str]) -> set[str]:
    """The levels that are used as labels, as in `ink_low_fp16` and `LOW_ink`, but not `low_poly`."""
    telling = [word for word in words if not _TECHNICAL.fullmatch(word.lower())]
    in_capitals = [word for word, following in pairwise(telling) if word.isupper() and not following.isupper()]
    before_precision = [word for word, following in pairwise(words) if _PRECISION.fullmatch(following.lower())]
    return {_LABELS[word] for word in map(str.lower, in_capitals + before_precision + telling[-1:]) if word in _LABELS}


def _only(levels: set[str]) -> NoiseLevel:
    if len(levels) > 1:
        return "unclear"
    if not levels:
        return "unsaid"
    return "low" if "low" in levels else "high"
