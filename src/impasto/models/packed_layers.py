"""Linear layers and vocabularies whose weights stay as small as their file holds them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.linear import suits_onednn
from impasto.weights.packed import Cast, Packed, join
from impasto.weights.placeholders import Piece, pieces_of
from impasto.weights.reader import read_piece

_FEWEST_WORDS = 512  # in a vocabulary; a smaller table is of positions, whose weights library code reads directly


class PackedLinear(nn.Linear):
    """A linear layer that widens its weights for each product."""

    parts: Any  # runs of its rows, each `Packed`
    adapters: nn.Module | None  # the start-up ones, which cannot be merged into the codes
    uses_onednn: bool

    def forward(self, input: Tensor) -> Tensor:
        if len(self.parts) == 1 and self.adapters is None:
            return self._product(self.parts[0], input, self.bias)
        output = self._multiply(input)
        if self.adapters is not None:
            output = self.adapters(input, output, self._multiply)
        return output if self.bias is None else output + self.bias

    def _multiply(self, features: Tensor) -> Tensor:
        return torch.cat([self._product(part, features, None) for part in self.parts], dim=-1)

    def _product(self, part: Packed, features: Tensor, bias: Tensor | None) -> Tensor:
        features = part.inputs(features)
        matrix = part.matrix(self.weight.dtype)
        if self.uses_onednn and features.numel():
            return torch.ops.impasto.linear(features, matrix, bias)
        return F.linear(features, matrix, bias)


class PackedEmbedding(nn.Embedding):
    """A vocabulary that widens only the rows that are looked up."""

    parts: Any

    def forward(self, input: Tensor) -> Tensor:
        return self.parts[0].values(self.weight.dtype, input)


def is_packable(layer: nn.Module, keep_16_bits: bool) -> bool:
    """Whether the layer is not loaded yet, and some of its weights are stored in a small form that can be kept."""
    is_vocabulary = isinstance(layer, nn.Embedding) and layer.num_embeddings > _FEWEST_WORDS
    if not (type(layer) is nn.Linear or is_vocabulary):
        return False
    weight = layer.get_parameter("weight")
    return weight.numel() > 0 and any(_stays_small(piece, weight.dtype, keep_16_bits) for piece in pieces_of(weight))


def pack(layer: Any, device: torch.device, keep_16_bits: bool, adapters: nn.Module | None) -> None:
    """Reads a packable layer's weight in its small form. Its bias stays a placeholder."""
    weight = layer.weight
    layer.parts = nn.ModuleList(join(_parts(pieces_of(weight), weight.dtype, keep_16_bits), device))
    # Library code asks a layer's weight for its dtype and device. Any other use of this one fails.
    layer.weight = nn.Parameter(torch.empty(0, 0, dtype=weight.dtype, device=device), requires_grad=False)
    if isinstance(layer, nn.Embedding):
        kind: Any = type(layer)
        layer.__class__ = _packed_embedding(kind)
        return
    layer.__class__ = PackedLinear
    layer.adapters = adapters
    layer.uses_onednn = suits_onednn(weight.numel(), weight.dtype, device)


def _stays_small(piece: Piece, dtype: torch.dtype, keep_16_bits: bool) -> bool:
    if piece.stored is None or not piece.stored.can_pack:
        return False
    is_narrower = piece.stored.raw.entry.dtype in ("F16", "BF16") and dtype == torch.float32
    return piece.stored.format is not None or (keep_16_bits and is_narrower)


def _parts(pieces: Sequence[Piece], dtype: torch.dtype, keep_16_bits: bool) -> list[Packed]:
    parts: list[Packed] = []
    for piece in pieces:
        if not piece.index[0]:
            continue
        if piece.stored is not None and _stays_small(piece, dtype, keep_16_bits):
            parts += piece.stored.pack(*piece.index)
        else:
            parts.append(Cast(read_piece(piece).to(dtype)))
    return parts


@cache
def _packed_embedding(kind: Any) -> Any:
    """The packed class for an embedding of this class. A subclass, such as Gemma's, keeps its own forward."""
    return PackedEmbedding if kind is nn.Embedding else type(kind.__name__, (kind, PackedEmbedding), {})
