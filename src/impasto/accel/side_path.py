"""Adds an adapter's change to a linear layer's output, whatever form the layer's own weight has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from impasto.accel.linear import LowRankProduct

Multiply = Callable[[Tensor], Tensor]  # features @ weight.T


def _frozen(values: Tensor | None) -> nn.Parameter | None:
    return None if values is None else nn.Parameter(values, requires_grad=False)


class SidePath(nn.Module):
    """What a layer's product gains when its weight becomes `(weight + difference) * gain`.

    DoRA's gains are held less 1, which 16 bits keep far better. Each part of a fused layer may have its own gain for
    the inputs, and each of those costs one more product with the layer's weight.
    """

    def __init__(
        self,
        difference: Any,  # a `weights.differences.Difference`
        output_growth: Tensor | None = None,  # (outputs,)
        input_growths: Tensor | None = None,  # (parts, inputs)
        outputs_of_parts: Tensor | None = None,  # (parts, outputs), 1 or 0
    ) -> None:
        super().__init__()
        self.difference = difference
        self.output_growth = _frozen(output_growth)
        self.input_growths = _frozen(input_growths)
        self.outputs_of_parts = _frozen(outputs_of_parts)

    def forward(self, features: Tensor, product: Tensor, multiply: Multiply) -> Tensor:
        added = self.difference(features)
        if self.output_growth is not None:
            added = added + (product + added) * self.output_growth
        if self.input_growths is not None and self.outputs_of_parts is not None:
            for growth, outputs in zip(self.input_growths, self.outputs_of_parts, strict=True):
                grown = features * growth
                added = added + (multiply(grown) + self.difference(grown)) * outputs
        return added

    @cached_property
    def low_rank(self) -> LowRankProduct | None:
        """The quick form of a plain LoRA. It shares the path's weights, which must not move afterwards."""
        has_gain = self.output_growth is not None or self.input_growths is not None
        factors = None if has_gain else self.difference.factors()
        return None if factors is None else LowRankProduct(*factors)


ScaledPaths = Sequence[tuple[SidePath, float]]  # in the order in which they apply


class SidePaths(nn.Module):
    """Several adapters beside one layer, each with its scale. Each acts on the layer as the earlier ones left it."""

    def __init__(self, paths: Sequence[SidePath], scales: Sequence[float]) -> None:
        super().__init__()
        self.paths = nn.ModuleList(paths)
        self.scales = tuple(scales)

    def forward(self, input: Tensor, product: Tensor, multiply: Multiply) -> Tensor:
        """`product` with every adapter's change. It comes as `multiply(input)`: the layer's output before its bias."""
        for path, scale in zip(self.paths, self.scales, strict=True):
            product = product.add(path(input, product, multiply), alpha=scale)
            multiply = partial(_multiply_beside, path, scale, multiply)
        return product


def _multiply_beside(path: nn.Module, scale: float, multiply: Multiply, features: Tensor) -> Tensor:
    product = multiply(features)
    return product.add(path(features, product, multiply), alpha=scale)


def add_paths(paths: ScaledPaths, output: Tensor, features: Tensor, plain: Multiply, bias: Tensor | None) -> None:
    """As `SidePaths`, but in place, on a layer's `output`. That is `plain(features)`, which includes the `bias`."""
    multiply: Multiply = partial(_multiply_without, bias, plain)
    for path, scale in paths:
        if path.low_rank is not None and output.ndim == 2:
            path.low_rank.add_to(output, features, scale)
        else:
            product = output if bias is None or path.output_growth is None else output - bias  # only that gain reads it
            output.add_(path(features, product, multiply), alpha=scale)
        multiply = partial(_multiply_beside, path, scale, multiply)


def _multiply_without(bias: Tensor | None, plain: Multiply, features: Tensor) -> Tensor:
    return plain(features) if bias is None else plain(features) - bias


@contextmanager
def through(layer: nn.Linear, paths: ScaledPaths) -> Iterator[None]:
    """Puts the paths beside the layer for a while. Compiled code does not see them."""

    def add(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        add_paths(paths, output, inputs[0], layer.forward, layer.bias)

    with layer.register_forward_hook(add):
        yield
