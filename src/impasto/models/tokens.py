"""One stream of a batch, as this rank holds it while it passes through the blocks."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from impasto.accel.row_adapters import Owners
from impasto.models.family import Branch
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tokens import TokenLayout


@dataclass(frozen=True)
class Tokens:
    """This rank's tokens of every row, packed end to end."""

    values: Tensor  # (local tokens, width)
    rope: Tensor | None
    rows: Tensor  # each token's row of a modulation table
    layout: TokenLayout

    @classmethod
    def of(cls, values: list[Tensor], ropes: list[Tensor], group: SequenceGroup) -> Self:
        """This rank's share of each row's values and rotary table."""
        layout = TokenLayout.of(values, group)
        rope = layout.take(ropes) if ropes else None
        return cls(layout.take(values), rope, layout.row_index(values[0].device), layout)

    @classmethod
    def of_images(cls, branches: list[Branch], group: SequenceGroup) -> Self:
        """The branches' image tokens. Clean ones point to their branch's row in a table's second half, of time zero."""
        tokens = cls.of([each.tokens for each in branches], [each.condition.image_rope for each in branches], group)
        if not any(branch.condition.clean for branch in branches):
            return tokens
        rows = [tokens.rows.new_full((len(branch.tokens),), row) for row, branch in enumerate(branches)]
        for own, branch in zip(rows, branches, strict=True):
            own[branch.condition.clean.start : branch.condition.clean.stop].add_(len(branches))
        return replace(tokens, rows=tokens.layout.take(rows))

    @classmethod
    def of_texts(cls, branches: list[Branch], group: SequenceGroup) -> Self:
        """The branches' text tokens."""
        conditions = [branch.condition for branch in branches]
        ropes = [each.text_rope for each in conditions if each.text_rope is not None]
        return cls.of([each.text for each in conditions], ropes, group)

    @property
    def owners(self) -> Owners:
        """Whose adapters these tokens get."""
        return self.layout.owners

    def holding(self, values: Tensor) -> Self:
        """The same tokens with new values."""
        return replace(self, values=values)

    def __add__(self, other: "Tokens") -> "Tokens":
        """Both streams as one. No token changes rank, since attention does not care for their order."""
        assert self.rope is not None and other.rope is not None
        values = torch.cat([self.values, other.values])
        rope = torch.cat([self.rope, other.rope])
        rows = torch.cat([self.rows, other.rows])
        return Tokens(values, rope, rows, self.layout + other.layout)
