"""The least time for one step, from a model's counts and a card's rates."""

from dataclasses import dataclass
from typing import Self

from impasto.costs.census import Census

_PASSES = 30  # of a block's tokens through memory, in pointwise kernels and copies


@dataclass(frozen=True)
class Rates:
    """What one device does in a second."""

    linear_flops: float
    attention_flops: float
    moved_bytes: float  # read and written


@dataclass(frozen=True)
class StepWork:
    """The work of one step. Modulation is left out, since it can be done once for a whole schedule."""

    linear_flops: float
    attention_flops: float
    moved_bytes: float

    @classmethod
    def of(cls, census: Census, rows: int, tokens: int) -> Self:
        """For so many guidance branches, each of so many tokens with its text."""
        activation_bytes = tokens * census.width * census.item_bytes
        return cls(
            linear_flops=rows * 2 * tokens * census.active_weights,
            attention_flops=rows * 4 * tokens**2 * census.width * census.attentions,
            moved_bytes=rows * _PASSES * activation_bytes * census.blocks,
        )

    def seconds(self, rates: Rates) -> float:
        linear = self.linear_flops / rates.linear_flops
        attention = self.attention_flops / rates.attention_flops
        moving = self.moved_bytes / rates.moved_bytes
        return linear + attention + moving
