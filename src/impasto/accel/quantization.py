"""Eight-bit linear layers, through torchao.

Each output feature and each token has a scale of its own, so a request's result does not depend on its batch.
"""

from typing import Any

import torch
from torch import nn

from impasto.errors import ConfigError

_ALIGNMENT = 16  # the eight-bit kernels take no other widths


def _recipe(method: str, device: torch.device, dtype: torch.dtype) -> Any:
    try:
        from torchao import quantization
    except ImportError:
        raise ConfigError("quantization needs torchao: pip install 'impasto[quantization]'") from None
    if method == "int8":
        return quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 9):
        rows = quantization.PerRow()
        return quantization.Float8DynamicActivationFloat8WeightConfig(granularity=rows, set_inductor_config=False)
    return quantization.Float8WeightOnlyConfig(set_inductor_config=False)  # saves memory, but no time


def quantize(block: nn.Module, method: str, device: torch.device, dtype: torch.dtype) -> None:
    recipe = _recipe(method, device, dtype)
    from torchao.quantization import quantize_

    def fits(layer: nn.Module, _: str) -> bool:
        if not isinstance(layer, nn.Linear) or layer.weight.dtype != dtype:
            return False
        return all(width and width % _ALIGNMENT == 0 for width in layer.weight.shape)

    quantize_(block, recipe, fits)
