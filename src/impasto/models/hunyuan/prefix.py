"""All that comes before the picture being drawn, as each layer's keys and values.

Text sees what precedes it, and an input picture also sees all of itself. Every rank reads the whole prefix.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from impasto.models.hunyuan.blocks import Decoder
from impasto.models.rope import grid
from impasto.parallel.kernels import attend


@dataclass(frozen=True)
class Span:
    tokens: Tensor  # (tokens, width)
    sees: Literal["earlier", "all", "itself"] = "earlier"  # of its own span. "itself": alternatives for one place
    grids: tuple[tuple[int, int, int], ...] = ()  # the pictures in it: where each starts, its rows and its columns

    def positions(self, start: int) -> Tensor:
        """(tokens, 2)"""
        device = self.tokens.device
        steps = torch.arange(len(self.tokens), device=device) * (self.sees != "itself")
        positions = (start + steps)[:, None].repeat(1, 2)
        for offset, rows, columns in self.grids:
            positions[offset : offset + rows * columns] = picture_positions(start + offset, rows, columns, device)
        return positions

    def mask(self, start: int) -> Tensor | None:
        if self.sees == "all" or len(self.tokens) == 1:
            return None
        keys = torch.arange(-start, len(self.tokens), device=self.tokens.device)
        queries = keys[start:, None]
        return keys <= queries if self.sees == "earlier" else (keys < 0) | (keys == queries)


def picture_positions(start: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """A picture sits in the middle of the places that its tokens would have as text."""
    top, left = (start + (rows * columns - side) // 2 for side in (rows, columns))
    return grid(range(top, top + rows), range(left, left + columns), device=device)


class Prefix:
    def __init__(self, decoder: Decoder, room: int, like: Tensor) -> None:
        self.decoder, self.length = decoder, 0
        self.keys_and_values = like.new_empty(len(decoder.blocks), room, 2, decoder.key_heads, decoder.head_size)

    def read(self, spans: list[Span]) -> Tensor:
        """Adds the spans, in one pass, and returns the last token's hidden state."""
        first, plans, positions = self.length, [], []
        for span in spans:
            positions.append(span.positions(self.length))
            plans.append((len(span.tokens), self.length + len(span.tokens), span.mask(self.length)))
            self.length += len(span.tokens)

        def attention(layer: int, inputs: Tensor, key_of_head: Tensor) -> Tensor:
            kept = self.keys_and_values[layer, : self.length]
            any_head = torch.searchsorted(key_of_head, torch.arange(kept.shape[2], device=kept.device))
            kept[first:] = inputs[:, 1:, any_head]
            keys, values = kept[:, :, key_of_head].unbind(1)
            queries = inputs[:, 0].split([count for count, _, _ in plans])
            results = [
                attend(query, keys[:end], values[:end], mask)
                for query, (_, end, mask) in zip(queries, plans, strict=True)
            ]
            return torch.cat(results).flatten(1)

        tokens = torch.cat([span.tokens for span in spans])
        return self.decoder(tokens, self.decoder.rope_at(torch.cat(positions)), attention, everywhere=True)[-1]
