"""Adds an adapter's change to a linear layer's output, whatever form the layer's own weight has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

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
        difference: nn.Module,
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


@contextmanager
def through(layer: nn.Linear, path: SidePath, scale: float) -> Iterator[None]:
    """Puts the path beside the layer for a while. Compiled code does not see it."""

    def without_bias(output: Tensor) -> Tensor:
        return output if layer.bias is None else output - layer.bias

    def add(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        product = output if path.output_growth is None else without_bias(output)  # only that gain reads it
        added = path(inputs[0], product, lambda features: without_bias(layer.forward(features)))
        return output.add(added, alpha=scale)

    with layer.register_forward_hook(add):
        yield
