"""The blocks' linear layers. On a CPU they run through oneDNN, which on AMD's cores is twice as fast as MKL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.torch_private import onednn_linear, onednn_linear_gelu, onednn_packed

_FEWEST_WEIGHTS = 2**16  # below this, oneDNN's set-up costs more than it saves


def _shape_of_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return features.new_empty(*features.shape[:-1], weight.shape[0])


# As operators of their own, since the compiler lowers oneDNN's only for weights that it has frozen.
_OPERATORS = torch.library.Library("impasto", "FRAGMENT")
for _name, _kernel in dict(linear=onednn_linear, linear_gelu=onednn_linear_gelu).items():
    _OPERATORS.define(f"{_name}(Tensor features, Tensor weight, Tensor? bias) -> Tensor")
    _OPERATORS.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"impasto::{_name}", _shape_of_product)


class Linear(nn.Linear):
    """A linear layer that can run through oneDNN."""

    uses_onednn = False

    def forward(self, input: Tensor) -> Tensor:
        if self.uses_onednn and input.numel():
            return torch.ops.impasto.linear(input, self.weight, self.bias)
        if self.uses_onednn:
            return input.new_empty(*input.shape[:-1], self.weight.shape[0])
        return F.linear(input, self.weight, self.bias)


def suits_onednn(weights: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a layer with this many weights is faster through oneDNN."""
    is_large = weights >= _FEWEST_WEIGHTS
    is_float32_on_cpu = dtype == torch.float32 and device.type == "cpu"
    return is_large and is_float32_on_cpu and torch.backends.mkldnn.is_available()


def use_own_linears(module: nn.Module, pack: bool) -> None:
    """Turns a module's linear layers into `Linear`.

    With `pack`, weights take oneDNN's own layout, after which nothing else can read, shard or move them.
    """
    for layer in module.modules():
        if type(layer) is not nn.Linear:
            continue
        layer.__class__ = Linear
        weight = layer.weight
        if type(weight) is nn.Parameter and suits_onednn(weight.numel(), weight.dtype, weight.device):
            vars(layer)["uses_onednn"] = True
            if pack:
                layer.weight = nn.Parameter(onednn_packed(weight), requires_grad=False)
