"""The clues to which released model a checkpoint or a file is, and what they leave open."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from impasto.catalog.checkpoint import Facts
from impasto.catalog.headers import read_header
from impasto.catalog.releases import Releases, plain_name
from impasto.catalog.sources import WEIGHT_SUFFIXES, Source

_TITLES = ("modelspec.title", "general.name")  # in a safetensors and in a GGUF header


@dataclass(frozen=True)
class Clue:
    """One piece of evidence, and the releases that agree with it."""

    reason: str  # follows the word "by" in the log
    ids: frozenset[str]  # of the releases that it allows
    name: str = ""  # if it is one


@dataclass
class Shortlist:
    """The releases that the clues so far allow. An earlier clue beats a later one that contradicts it."""

    ids: list[str]
    reasons: list[str] = field(default_factory=list)
    overruled: list[Clue] = field(default_factory=list)

    def narrow(self, clues: Iterable[Clue]) -> None:
        for clue in clues:
            if not (kept := [each for each in self.ids if each in clue.ids]):
                self.overruled.append(clue)
            elif kept != self.ids or (clue.name and not self.reasons):
                self.ids = kept
                self.reasons.append(clue.reason)


def fact_clues(facts: Facts, releases: Releases) -> Iterator[Clue]:
    """A clue for each fact. The size comes last, since a pruned or a small copy has no released one."""
    for name, value in sorted(facts.items(), key=lambda fact: fact[0] == "blocks"):
        agreeing = frozenset(each for each, release in releases.items() if release.agrees_with(name, value))
        yield Clue(f"its {value} blocks" if name == "blocks" else f"{name}={value!r:.40}", agreeing)


def name_clues(what: str, path: Any, releases: Releases) -> Iterator[Clue]:
    """The clues in a path or a hub id: its last part, then each earlier part that names the family too."""
    parts = [part for part in reversed(re.split(r"[/\\]", path)) if part] if isinstance(path, str) else []
    for part in parts:
        if part is parts[0] or any(re.search(release.brand, plain_name(part)) for release in releases.values()):
            named = frozenset(each for each, release in releases.items() if release.is_named(part))
            yield Clue(f"{what} {part!r:.100}", named, part)


def source_clues(source: Source, releases: Releases, with_folders: bool = True) -> Iterator[Clue]:
    """The clues in a file's title, and then in where the file or folder lies."""
    if source.path.suffix in WEIGHT_SUFFIXES and source.path.is_file():
        metadata = read_header(source.path).metadata
        for key in _TITLES:
            yield from name_clues(f"the file's {key}", metadata.get(key), releases)
    paths = [str(source)] if source.repo else [str(source), str(source.path.resolve())]  # and where a link leads
    for path in paths:
        yield from name_clues("the name", path if with_folders else path.rpartition("/")[2], releases)


def weights_clues(source: Source, releases: Releases) -> Iterator[Clue]:
    """The clues to weights that replace a base model's.

    A local file's folder is often the whole family's, so it is left out.
    """
    return source_clues(source, releases, with_folders=bool(source.repo) or not source.is_file)
