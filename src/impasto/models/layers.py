"""Layers that the families' blocks have in common, built from a library's layers before those are loaded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.linear import Linear
from impasto.accel.row_adapters import is_adapting
from impasto.attention.kernel import Heads
from impasto.models.rope import rotate
from impasto.parallel.attention import QueryKeyValue
from impasto.parallel.tensor import TensorSplit

_FLOAT16_MAX = 65504


class AttentionInputs(nn.Module):
    """Query, key and value from one fused projection, with a norm for each head and rotary positions."""

    def __init__(self, split: TensorSplit, head_size: int, projections: list[nn.Linear], norms: list[Any]) -> None:
        super().__init__()
        self.project = split.columns(*projections, unit=head_size)
        self.heads = Heads(self.project.out_features // (3 * head_size), head_size)
        self.query_norm = norms[0] or nn.Identity()
        self.key_norm = norms[1] or nn.Identity()

    def forward(self, tokens: Tensor, rope: Tensor | None) -> QueryKeyValue:
        query, key, value = self.project(tokens).unflatten(-1, (3, -1, self.heads.size)).unbind(1)
        return rotate(self.query_norm(query), rope), rotate(self.key_norm(key), rope), value


class GroupedInputs(nn.Module):
    """As `AttentionInputs`, where several query heads share a key and a value.

    Only where tensor parallelism cuts through a group does each query head get a copy of them.
    """

    key_of_head: Tensor | None

    def __init__(self, split: TensorSplit, head_size: int, projections: list[nn.Linear], norms: list[Any]) -> None:
        super().__init__()
        self.project, key_of_head = split.grouped_columns(projections, head_size)
        count = len(key_of_head)
        keys = key_of_head[-1] + 1
        is_even = all(key_of_head.count(key) * keys == count for key in range(keys))
        self.register_buffer("key_of_head", None if is_even else torch.tensor(key_of_head), persistent=False)
        self.heads = Heads(keys, head_size, count // keys) if is_even else Heads(count, head_size)
        self.counts = [count, keys, keys]  # of query, key and value heads
        self.query_norm, self.key_norm = norms

    def forward(self, tokens: Tensor, rope: Tensor | None) -> QueryKeyValue:
        query, key, value = self.projected(tokens)
        return rotate(self.query_norm(query), rope), rotate(self.key_norm(key), rope), value

    def projected(self, tokens: Tensor) -> QueryKeyValue:
        """Query, key and value before any norm or rotation."""
        query, key, value = self.project(tokens).unflatten(-1, (-1, self.heads.size)).split(self.counts, dim=1)
        if self.key_of_head is None:
            return query, key, value
        return query, key[:, self.key_of_head], value[:, self.key_of_head]


class SpanningInputs(nn.Module):
    """Some of query, key and value from one fused projection, where a norm spans all the heads.

    `parts` picks among "qkv". Queries and keys are normalised and rotated; `halves` is how RoPE pairs features.
    """

    def __init__(self, split: TensorSplit, attn: Any, parts: str, halves: bool = False) -> None:
        super().__init__()
        self.head_size = attn.inner_dim // attn.heads
        self.count = len(parts)
        self.halves = halves
        self.project = split.columns(*(getattr(attn, f"to_{part}") for part in parts), unit=self.head_size)
        self.heads = Heads(self.project.out_features // (self.count * self.head_size), self.head_size)
        self.norms = nn.ModuleList(
            split.norm(getattr(attn, f"norm_{part}"), self.head_size) for part in parts.removesuffix("v")
        )

    def forward(self, tokens: Tensor, rope: Tensor | None = None) -> Tensor:
        """The parts, stacked: (tokens, parts, this rank's heads, head size)."""
        return torch.stack(self.parts(tokens, rope), dim=1)

    def query_key_value(self, tokens: Tensor, rope: Tensor | None) -> QueryKeyValue:
        query, key, value = self.parts(tokens, rope)
        return query, key, value

    def parts(self, tokens: Tensor, rope: Tensor | None) -> list[Tensor]:
        parts = self.project(tokens).chunk(self.count, dim=1)
        turned = [rotate(self._heads(norm(parts[index])), rope, self.halves) for index, norm in enumerate(self.norms)]
        return [*turned, *map(self._heads, parts[len(turned) :])]

    def _heads(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (-1, self.head_size))


class PatchLinear(nn.Linear):
    """A convolution whose stride is its size, for patches that are already tokens."""

    def __init__(self, convolution: Any) -> None:
        super().__init__(convolution.weight[0].numel(), len(convolution.weight), device="meta")
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.flatten(1), self.bias)


class GeluLinear(nn.Module):
    """A linear layer, and then GELU in its tanh approximation."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        if not torch.compiler.is_compiling():  # as under an adapter, which must come between the two
            return F.gelu(layer(features), approximate="tanh")
        if isinstance(layer, Linear) and layer.uses_onednn and layer.fuses_gelu and not is_adapting(layer):
            return torch.ops.impasto.linear_gelu(features, layer.weight, layer.bias)
        # The same function, since (1 + tanh u) / 2 = sigmoid 2u; a CPU's exp is several times faster than its tanh.
        x = layer(features)
        return x * torch.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


class SiluGate(nn.Module):
    """SwiGLU's activation: the first half of the features gates the second."""

    def forward(self, gate_and_value: Tensor) -> Tensor:
        gate, value = gate_and_value.chunk(2, dim=-1)
        return F.silu(gate) * value


def swiglu(split: TensorSplit, gate: nn.Linear, value: nn.Linear) -> nn.Module:
    """A gated MLP up to its hidden features, without the output layer."""
    return nn.Sequential(split.columns(gate, value), SiluGate())


def gelu_mlp(split: TensorSplit, stock: Any) -> nn.Module:
    """A GELU MLP, from diffusers' FeedForward."""
    return nn.Sequential(GeluLinear(split.columns(stock.net[0].proj)), split.rows(stock.net[2]))


def layer_norm(tokens: Tensor, eps: float = 1e-6) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=eps)


def modulate(normed: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return normed * (1 + scale) + shift


def clip_float16(tokens: Tensor) -> Tensor:
    """The tokens with any overflow of float16 cut back, as the stock blocks end."""
    return tokens.clip(-_FLOAT16_MAX, _FLOAT16_MAX) if tokens.dtype == torch.float16 else tokens
