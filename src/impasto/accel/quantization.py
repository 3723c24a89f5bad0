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
    """A linear layer whose weight has zeros up to aligned widths. Its callers and its bias keep the true ones."""

    # For CUDA's int8 product. They are always added, since choosing by the input's length would take a second graph.
    spare_rows: int

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() == 0:  # a rank may have no tokens, for which torchao finds no scales
            return input.new_empty(*input.shape[:-1], self.out_features)
        spare_inputs = -self.in_features % _ALIGNMENT
        spare_outputs = -self.out_features % _ALIGNMENT
        rows = input.reshape(-1, self.in_features)
        padded = F.pad(rows, (0, spare_inputs, 0, self.spare_rows)) if spare_inputs or self.spare_rows else rows
        bias = F.pad(self.bias, (0, spare_outputs)) if spare_outputs and self.bias is not None else self.bias
        output = F.linear(padded, self.weight, bias)[: rows.shape[0], : self.out_features]
        return output.contiguous().view(*input.shape[:-1], self.out_features)  # as a collective needs it


def _is_aligned(layer: nn.Linear) -> bool:
    return all(width % _ALIGNMENT == 0 for width in layer.weight.shape)


def _pad(layer: Any, spare_rows: int) -> None:
    """Turns a layer into a `_PaddedLinear`. Zeros change no scale, so the result is as with the true widths."""
    layer.out_features, layer.in_features = layer.weight.shape
    if not _is_aligned(layer):
        padding = (0, -layer.in_features % _ALIGNMENT, 0, -layer.out_features % _ALIGNMENT)
        layer.weight = nn.Parameter(F.pad(layer.weight, padding), requires_grad=False)
    layer.__class__ = _PaddedLinear
    layer.spare_rows = spare_rows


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
    """Quantizes the block's linear layers in place, whatever widths an uneven tensor split has left them."""
    recipe = _recipe(method, device, dtype)
    from torchao.quantization import quantize_

    linears = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
    linears = [layer for layer in linears if layer.weight.dtype == dtype and layer.weight.numel()]
    spare_rows = _FEWEST_ROWS if method == "int8" and device.type == "cuda" else 0
    for layer in linears:
        if type(layer) is nn.Linear:  # a subclass keeps its own forward
            _pad(layer, spare_rows)
    chosen: set[Any] = set(filter(_is_aligned, linears))
    quantize_(block, recipe, lambda layer, _: layer in chosen)
    if method == "fp8":
        for each in chosen:  # an output whose weights are all zero has become NaN
            each.weight.qdata.view(torch.uint8).masked_fill_(each.weight.scale == 0, 0)
