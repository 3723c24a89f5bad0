"""Tensor parallelism: rebuilds layers that are not loaded yet, so that each rank reads only its own part.

Shares are uneven where they must be, so any degree works. On one rank the same calls just fuse projections.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import gcd

import torch
from torch import Tensor, nn

from impasto.parallel.group import Group
from impasto.weights.placeholders import concatenate, narrow

_ALIGNMENT = 8  # tensor cores want widths in multiples of this
_LARGEST_WHOLE_TABLE = 256  # rows; an embedding this small holds position biases, not a vocabulary


def _linear(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = weight
    layer.out_features, layer.in_features = weight.shape
    return layer


class RowLinear(nn.Module):
    """Takes this rank's input features, and sums the outputs of all ranks."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, group: Group) -> None:
        super().__init__()
        self.part = _linear(weight)
        self.bias = bias
        self.group = group

    def forward(self, features: Tensor) -> Tensor:
        output = self.group.sum(self.part(features))
        return output if self.bias is None else output + self.bias


class PairLinear(nn.Module):
    """A `RowLinear` whose input comes in two parts, which it need not join."""

    def __init__(self, first: nn.Parameter, second: nn.Parameter, bias: nn.Parameter | None, group: Group) -> None:
        super().__init__()
        self.first = _linear(first)
        self.second = _linear(second)
        self.bias = bias
        self.group = group

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        output = self.group.sum(self.first(first) + self.second(second))
        return output if self.bias is None else output + self.bias


class Gathered(nn.Module):
    """A layer that computes some of its output features on each rank. Its callers see no difference."""

    def __init__(self, part: nn.Module, sizes: list[int], group: Group) -> None:
        super().__init__()
        self.part = part
        self.sizes = sizes
        self.group = group

    @property
    def weight(self) -> Tensor:
        """This rank's part of the weight, which library code asks for its dtype and device."""
        return self.part.get_parameter("weight")

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat(self.group.gather(self.part(inputs), self.sizes, dim=-1), dim=-1)


class SpanningNorm(nn.Module):
    """RMS norm over features that are spread across the ranks."""

    def __init__(self, weight: nn.Parameter, width: int, eps: float, group: Group) -> None:
        super().__init__()
        self.weight = weight
        self.width = width
        self.eps = eps
        self.group = group

    def forward(self, features: Tensor) -> Tensor:
        squares = self.group.sum(features.float().square().sum(-1, keepdim=True))
        return (features * torch.rsqrt(squares / self.width + self.eps) * self.weight).to(features.dtype)


def fuse(shares: Sequence[tuple[nn.Linear, range]]) -> nn.Linear:
    """One layer that gives these outputs of each, in turn."""
    fused = _linear(concatenate([narrow(layer.weight, 0, share) for layer, share in shares]))
    if shares[0][0].bias is not None:
        fused.bias = concatenate([narrow(layer.bias, 0, share) for layer, share in shares])
    return fused


def unfuse(layer: nn.Linear, widths: Sequence[int]) -> list[nn.Linear]:
    """The layers whose outputs, of these widths, a stored layer gives end to end."""
    parts = [nn.Linear(1, 1, bias=False, device="meta") for _ in widths]
    for part, (start, stop) in zip(parts, pairwise(accumulate(widths, initial=0)), strict=True):
        for name, parameter in layer.named_parameters():
            setattr(part, name, narrow(parameter, 0, range(start, stop)))
    return parts


@dataclass(frozen=True)
class TensorSplit:
    """Cuts layers into this rank's shards. A `unit` is a width that must stay on one rank, such as the head size."""

    group: Group

    def columns(self, *layers: nn.Linear, unit: int | None = None) -> nn.Linear:
        """One layer that gives this rank's share of the outputs of each, in turn."""
        return fuse([(layer, self._share(layer.weight.shape[0], unit)) for layer in layers])

    def grouped_columns(self, projections: Sequence[nn.Linear], head_size: int) -> tuple[nn.Linear, list[int]]:
        """This rank's query heads, then the key and value heads that they use; and which of those each one uses.

        Ranks that share a group of queries each keep its keys, so the degree need not divide the key heads.
        """
        query, key, value = projections
        heads = len(query.weight) // head_size
        key_heads = len(key.weight) // head_size
        used = [head * key_heads // heads for head in self.group.share(heads)]
        kept = range(used[0] * head_size, (used[-1] + 1) * head_size)
        fused = fuse([(query, self._share(heads * head_size, head_size)), (key, kept), (value, kept)])
        return fused, [index - used[0] for index in used]

    def rows(self, layer: nn.Linear, unit: int | None = None) -> nn.Module:
        """A layer that takes this rank's share of the inputs, as `columns` gives them, and sums over the ranks."""
        return layer if self.group.size == 1 else RowLinear(self.row_weight(layer, unit), layer.bias, self.group)

    def row_weight(self, layer: nn.Linear, unit: int | None = None) -> nn.Parameter:
        """The part of a layer's weight that multiplies this rank's share of the inputs."""
        return narrow(layer.weight, 1, self._share(layer.weight.shape[1], unit))

    def paired_rows(self, layer: nn.Linear, width: int, unit: int) -> PairLinear:
        """`rows` for an input that is `width` features from one `columns`, in units, and then the rest from another."""
        first = self._share(width, unit)
        rest = self._share(layer.weight.shape[1] - width, None)
        second = range(width + rest.start, width + rest.stop)
        return PairLinear(narrow(layer.weight, 1, first), narrow(layer.weight, 1, second), layer.bias, self.group)

    def norm(self, norm: nn.RMSNorm, unit: int) -> nn.Module:
        """A norm across all the heads that `columns` gives."""
        (width,) = norm.weight.shape
        return SpanningNorm(narrow(norm.weight, 0, self._share(width, unit)), width, norm.eps or 0.0, self.group)

    def gathered(self, module: nn.Module) -> nn.Module:
        """Splits every linear layer and vocabulary inside, whatever the architecture and its head counts.

        This costs a gather for each layer, so it suits what runs on few tokens: text encoders and modulation.
        """
        if self.group.size == 1:
            return module
        if isinstance(module, nn.Linear):
            width = module.weight.shape[0]
            return Gathered(self.columns(module, unit=1), self.group.sizes(width), self.group)
        if isinstance(module, nn.Embedding) and module.num_embeddings > _LARGEST_WHOLE_TABLE:
            module.weight = narrow(module.weight, 1, self.group.share(module.embedding_dim))
            return Gathered(module, self.group.sizes(module.embedding_dim), self.group)
        for name, child in list(module.named_children()):
            setattr(module, name, self.gathered(child))
        return module

    def _share(self, width: int, unit: int | None) -> range:
        return self.group.share(width, unit or gcd(width, _ALIGNMENT))
