"""Eight-bit linear layers, through torchao.

Each output feature and each token has a scale of its own, so a request's result does not depend on its batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.errors import ConfigError

_ALIGNMENT = 16  # the eight-bit kernels take no other widths
_FEWEST_ROWS = 17  # that CUDA's int8 product takes; a short prompt has fewer
_LEAST_ACTIVATION = 1e-12  # torchao's fp8 divides each row by its largest value, even if that is zero


class _PaddedLinear(nn.Linear):
    """A linear layer that pads its input to the rows that CUDA's int8 product needs.

    It always adds the rows, since choosing by the input's length would take a second compiled graph.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        output = F.linear(F.pad(rows, (0, 0, 0, _FEWEST_ROWS)), self.weight, self.bias)
        return output[: rows.shape[0]].reshape(*input.shape[:-1], output.shape[-1])


def _multiplies_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _recipe(method: str, device: torch.device, dtype: torch.dtype) -> Any:
    """torchao's config for this method on this device."""
    try:
        from torchao import quantization
    except ImportError:
        raise ConfigError("quantization needs torchao: pip install 'impasto[quantization]'") from None
    if method == "int8":
        return quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    if dtype == torch.bfloat16 and _multiplies_fp8(device):
        return quantization.Float8DynamicActivationFloat8WeightConfig(
            granularity=quantization.PerRow(), activation_value_lb=_LEAST_ACTIVATION, set_inductor_config=False
        )
    return quantization.Float8WeightOnlyConfig(set_inductor_config=False)  # saves memory, but no time


def quantize(block: nn.Module, method: str, device: torch.device, dtype: torch.dtype) -> None:
    """Quantizes, in place, each of the block's linear layers that the eight-bit kernels can take."""
    recipe = _recipe(method, device, dtype)
    from torchao.quantization import quantize_

    def fits(layer: nn.Module, _: str) -> bool:
        if not isinstance(layer, nn.Linear) or layer.weight.dtype != dtype:
            return False
        return all(width and width % _ALIGNMENT == 0 for width in layer.weight.shape)

    layers: list[Any] = [layer for name, layer in block.named_modules() if fits(layer, name)]
    quantize_(block, recipe, fits)
    for layer in layers:
        if method == "fp8":  # an output whose weights are all zero has become NaN
            layer.weight.qdata.view(torch.uint8).masked_fill_(layer.weight.scale == 0, 0)
        elif device.type == "cuda" and type(layer) is nn.Linear:
            layer.__class__ = _PaddedLinear
