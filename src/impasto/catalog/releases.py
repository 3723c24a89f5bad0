"""How to know a released model: by what its configs and weights say, and by the names that its copies go under."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from impasto.catalog.checkpoint import Facts

# Words of a file's name that say how it is stored, and not which model it is.
_FORMAT_WORDS = re.compile(
    r"(?<![a-z0-9])(b?fp?\d+|e\dm\d(fn)?|int\d|nf4|nvfp4|i?q\d(_[0-9a-z]{1,2})*|\dbit|bnb|scaled|mixed|convrot"
    r"|comfy(ui)?|diffusers|gguf|safetensors|sft)(?![a-z0-9])"
)
UNDISTILLED = "base|deturbo|(de|un|non)distill"
_DISTILLED = "turbo|distill|schnell|lightning|lightx2v"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These say nothing inside another word, as in "based" or "edition", unless that is only known words run together.
_SHORT_WORDS = re.compile("base|edit|dev")
_RUN_TOGETHER = re.compile("(z|image|qwen|flux|klein|longcat|turbo|base|edit(ing|or)?|dev|plus|b|v|fp?)+")


def plain_name(name: str) -> str:
    """A name without its case, its separators and its format: `zimageturbo`, of `Z_Image-Turbo-Q4_K_M.gguf`."""
    return re.sub(r"[^a-z0-9]", "", _FORMAT_WORDS.sub("", name.lower()))


def words_of(name: str) -> list[str]:
    """A name's words, in lower case: `flux`, `fill` and `v`, of `fluxFill_v2`."""
    return [word.lower() for word in _WORD.findall(name)]


def _searchable(name: str) -> str:
    """The plain name, less the short words that are only parts of longer ones."""

    def masked(match: re.Match[str]) -> str:
        word = match[0].lower()
        return word if _RUN_TOGETHER.fullmatch(word) else _SHORT_WORDS.sub("x", word)

    return plain_name(_WORD.sub(masked, name))


def sounds_distilled(name: str) -> bool:
    return bool(re.search(_DISTILLED, _searchable(name))) and not re.search(UNDISTILLED, _searchable(name))


@dataclass(frozen=True, kw_only=True)
class Release:
    """A released model: its defaults, and what tells it from its relatives. Patterns search a `plain_name`."""

    brand: str  # the word that the names of all its relatives have
    named: str  # a pattern in the plain names of its copies, and of its later releases
    unless: str = "(?!)"  # a pattern that says that a name is a relative's
    needs_evidence: bool = False  # a file that may as well be a relative's is taken for the relative's
    facts: Facts = field(default_factory=dict)
    distilled: bool = False
    base: str | None = None  # the hub id that supplies the rest for a lone file of its transformer, if not its own
    shift: float | None = None  # its scheduler's, where a relative's differs. A fine-tune may have either
    card: dict[str, Any] = field(default_factory=dict)  # what its model card sets differently from the pipeline

    def is_named(self, name: str) -> bool:
        return bool(re.search(self.named, _searchable(name))) and not re.search(self.unless, _searchable(name))

    def is_vague(self, name: str) -> bool:
        """Whether a name ends with the family and gives no model of it, as `photo_zImage_fp8` does."""
        plain = _searchable(name)
        return bool(re.search(f"({self.brand})$", plain)) and not re.search(f"{_DISTILLED}|{UNDISTILLED}", plain)

    def agrees_with(self, name: str, value: object) -> bool:
        return self.facts.get(name, value) == value


Releases = Mapping[str, Release]  # by hub id
