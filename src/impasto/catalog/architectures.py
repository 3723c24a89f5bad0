"""What a family says of its transformer's weights, so that a file of them is known by its keys and shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.original_names import OriginalLayout, Renaming, Shapes
from impasto.catalog.releases import plain_name


def keys_like(pattern: str, shapes: Shapes) -> list[str]:
    """The keys that have the pattern as whole parts between their dots."""
    return list(filter(re.compile(rf"(?:^|\.)(?:{pattern})(?:\.|$)").search, shapes))


@dataclass(frozen=True)
class BundledPart:
    """A component that an all-in-one file holds beside the transformer."""

    component: str
    prefix: str  # a pattern that its keys begin with
    whole_if: str = ""  # the beginning of a key without which the file holds only a piece of it


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A kind of transformer. Several families may share one.

    Its patterns are for `keys_like`, and have the original layout's name and then diffusers'.
    """

    name: str
    signs: tuple[str, ...]  # a key matches each of these patterns, and no other architecture has them all
    blocks: str = "transformer_blocks"  # the list whose length tells its sizes apart
    blocks_key: str = "num_layers"  # that length, in its config
    switches: Mapping[str, str] = field(default_factory=dict)  # config keys, each with a pattern that shows it is on
    original_layouts: Mapping[str, OriginalLayout] = field(default_factory=dict)  # by the network's class
    renamings: Mapping[str, Renaming] = field(default_factory=dict)  # by the class of another component
    bundled: tuple[BundledPart, ...] = ()  # besides a VAE and text encoders
    accessories: Mapping[str, str] = field(default_factory=dict)  # files that go with it, in words, each with its sign
    # Where each request runs one of several transformers: by component, a pattern in the plain names of its files.
    named_transformers: Mapping[str, str] = field(default_factory=dict)
    unserved: tuple[str, ...] = ()  # words for its released models that need inputs which no family gives them

    def matches(self, shapes: Shapes) -> bool:
        return all(keys_like(sign, shapes) for sign in self.signs)

    def transformer_named(self, file_name: str) -> str | None:
        """Which of `named_transformers` a file's name speaks of, if it speaks of just one."""
        named = [part for part, word in self.named_transformers.items() if re.search(word, plain_name(file_name))]
        return named[0] if len(named) == 1 else None

    def facts_of_weights(self, shapes: Shapes) -> Facts:
        """What a transformer's keys say of it. Shapes count only in layers that no format packs."""
        numbered = re.compile(rf"(?:^|\.)(?:{self.blocks})\.(\d+)\.")
        blocks = {match[1] for key in shapes if (match := numbered.search(key))}
        return {"blocks": len(blocks)} | {name: bool(keys_like(sign, shapes)) for name, sign in self.switches.items()}

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        """The same facts, from a transformer's config."""
        facts: Facts = {name: bool(config.get(name)) for name in self.switches}
        if config.get(self.blocks_key) is not None:
            facts["blocks"] = config[self.blocks_key]
        return facts

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        """The facts of its transformer's config, and any that its index adds."""
        return self.facts_of_config(checkpoint.config("transformer"))

    def describe_mismatch(self, fact: str, in_weights: object, in_config: object) -> str:
        """The refusal of a file that contradicts its config, to follow the file's name."""
        return (
            f"is another {self.name} model than its config describes: {fact} is {in_weights} in the"
            f" weights, and {in_config} in the config. Name its own base model, or serve the file alone"
        )
