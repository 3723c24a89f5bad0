"""A block of one stream, whose family says what happens on either side of its attention."""

from typing import Any

from torch import Tensor, nn

from impasto.models.tokens import Tokens
from impasto.parallel.attention import Attention, Source


class PlainBlock(nn.Module):
    """`layers` has the weights: its `inputs`, and the methods `before_attention` and `after_attention`."""

    def __init__(self, layers: Any, attention: Attention) -> None:
        super().__init__()
        self.layers = layers
        self.attention = attention

    def forward(self, tokens: Tokens, table: Tensor) -> Tokens:
        layers = self.layers
        kind = type(layers)  # whose functions are compiled once for all blocks
        arguments = layers, tokens.values, table, tokens.rows, tokens.rope
        (attended,) = self.attention(layers.inputs.heads, Source(kind.before_attention, arguments, tokens.layout))
        run = self.attention.regions.run
        values = run(kind.after_attention, layers, tokens.values, attended, table, tokens.rows, owners=tokens.owners)
        return tokens.holding(values)
