"""One stream of a batch, as this rank holds it while it passes through the blocks."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from impasto.models.family import Branch
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tokens import TokenLayout


@dataclass(frozen=True)
class Tokens:
    values: Tensor  # (local tokens, width)
    rope: Tensor | None
    rows: Tensor  # each token's row of `times_of`, which picks its modulation
    layout: TokenLayout

    @classmethod
    def of(cls, values: list[Tensor], ropes: list[Tensor], group: SequenceGroup) -> Self:
        layout = TokenLayout.of(values, group)
        rope = layout.take(ropes) if ropes else None
        return cls(layout.take(values), rope, layout.row_index(values[0].device), layout)

    @classmethod
    def of_images(cls, branches: list[Branch], group: SequenceGroup) -> Self:
        tokens = cls.of([each.tokens for each in branches], [each.condition.image_rope for each in branches], group)
        if not any(branch.condition.clean for branch in branches):
            return tokens
        rows = [tokens.rows.new_full((len(branch.tokens),), row) for row, branch in enumerate(branches)]
        for own, branch in zip(rows, branches, strict=True):
            own[branch.condition.clean.start : branch.condition.clean.stop].fill_(len(branches))
        return replace(tokens, rows=tokens.layout.take(rows))

    @classmethod
    def of_texts(cls, branches: list[Branch], group: SequenceGroup) -> Self:
        conditions = [branch.condition for branch in branches]
        ropes = [each.text_rope for each in conditions if each.text_rope is not None]
        return cls.of([each.text for each in conditions], ropes, group)

    def holding(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def __add__(self, other: "Tokens") -> "Tokens":
        """Both streams as one. No token changes rank, since attention does not care for their order."""
        assert self.rope is not None and other.rope is not None
        pairs = ((self.values, other.values), (self.rope, other.rope), (self.rows, other.rows))
        values, rope, rows = map(torch.cat, pairs)
        return Tokens(values, rope, rows, self.layout + other.layout)
