"""All that comes before the picture being drawn, as each layer's keys and values.

Text sees what precedes it, and an input picture also sees all of itself. Every rank reads the whole prefix.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from impasto.attention.pytorch import masked_attention
from impasto.families.hunyuan.blocks import Layers, Transformer
from impasto.models.rope import grid


@dataclass(frozen=True)
class Span:
    """A run of embedded tokens that attend by one rule."""

    tokens: Tensor  # (tokens, width)
    sees: Literal["earlier", "all", "itself"] = "earlier"  # of its own span. "itself": alternatives for one place
    grids: tuple[tuple[int, int, int], ...] = ()  # the pictures in it: where each starts, its rows and its columns

    def positions(self, start: int) -> Tensor:
        """Each token's row and column, as (tokens, 2), if the span begins at `start`."""
        device = self.tokens.device
        steps = torch.arange(len(self.tokens), device=device)
        if self.sees == "itself":
            steps = torch.zeros_like(steps)
        positions = (start + steps)[:, None].repeat(1, 2)
        for offset, rows, columns in self.grids:
            positions[offset : offset + rows * columns] = picture_positions(start + offset, rows, columns, device)
        return positions

    def mask(self, start: int) -> Tensor | None:
        """Which keys each token attends to, after `start` earlier ones; None for all of them."""
        if self.sees == "all" or len(self.tokens) == 1:
            return None
        keys = torch.arange(-start, len(self.tokens), device=self.tokens.device)
        queries = keys[start:, None]
        return keys <= queries if self.sees == "earlier" else (keys < 0) | (keys == queries)


def picture_positions(start: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """A picture's positions: in the middle of the places that its tokens would have as text."""
    top = start + (rows * columns - rows) // 2
    left = start + (rows * columns - columns) // 2
    return grid(range(top, top + rows), range(left, left + columns), device=device)


class Prefix:
    """A cache of keys and values, for up to `capacity` tokens."""

    def __init__(self, transformer: Transformer, capacity: int, like: Tensor) -> None:
        self.transformer = transformer
        self.length = 0
        self.keys_and_values = like.new_empty(
            len(transformer.blocks), capacity, 2, transformer.key_heads, transformer.head_size
        )

    def read(self, spans: list[Span]) -> Tensor:
        """Adds the spans, in one pass, and returns the last token's hidden state."""
        first = self.length
        plans = []
        positions = []
        for span in spans:
            positions.append(span.positions(self.length))
            plans.append((len(span.tokens), self.length + len(span.tokens), span.mask(self.length)))
            self.length += len(span.tokens)
        rope = self.transformer.rope_at(torch.cat(positions))

        def attend(index: int, layers: Layers, tokens: Tensor) -> Tensor:
            query, key, value = self.transformer.regions.run(Layers.before_attention, layers, tokens, rope)
            keys, values = self.keys_and_values[index, : self.length].unbind(1)
            keys[first:] = key
            values[first:] = value
            queries = query.split([count for count, _, _ in plans])
            results = [
                masked_attention(own, keys[:end], values[:end], mask)
                for own, (_, end, mask) in zip(queries, plans, strict=True)
            ]
            return torch.cat(results).flatten(1)

        return self.transformer(torch.cat([span.tokens for span in spans]), attend, everywhere=True)[-1]
