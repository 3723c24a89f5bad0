"""The blocks' linear layers. On a CPU they run through oneDNN, which is twice as fast as MKL on AMD's AVX-512."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.torch_private import onednn_linear, onednn_linear_gelu, onednn_packed

_FEWEST_WEIGHTS = 2**16  # below this, oneDNN's set-up costs more than it saves
_FEWEST_THIN_WEIGHTS = 2**14  # the same for a LoRA's first product, at which MKL is slower still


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
    # With AVX2, oneDNN's own GELU takes over half as long as the product, and a compiled one a tenth.
    fuses_gelu = torch.backends.cpu.get_cpu_capability() == "AVX512"

    def forward(self, input: Tensor) -> Tensor:
        if self.uses_onednn and input.numel():
            return torch.ops.impasto.linear(input, self.weight, self.bias)
        if self.uses_onednn:
            return input.new_empty(*input.shape[:-1], self.weight.shape[0])
        return F.linear(input, self.weight, self.bias)


class LowRankProduct:
    """Adds a LoRA's change to a layer's output, in two kernels and with no further tensor of the output's size."""

    def __init__(self, down: Tensor, ups: Tensor) -> None:
        """`ups` is (parts, rank, outputs) of each part of a fused layer, which reads only its own rows of `down`."""
        self._down = down
        self._parts = len(ups)
        self._up = ups[0] if self._parts == 1 else ups
        self._uses_onednn = suits_onednn(down.numel(), down.dtype, down.device, _FEWEST_THIN_WEIGHTS)

    def add_to(self, output: Tensor, features: Tensor, scale: float) -> None:
        multiply = onednn_linear if self._uses_onednn and len(features) else F.linear
        hidden = multiply(features, self._down, None)
        if self._parts == 1:
            output.addmm_(hidden, self._up, alpha=scale)
        else:
            self._by_part(output).baddbmm_(self._by_part(hidden), self._up, alpha=scale)

    def _by_part(self, values: Tensor) -> Tensor:
        tokens, width = values.shape
        return values.view(tokens, self._parts, width // self._parts).transpose(0, 1)


def suits_onednn(weights: int, dtype: torch.dtype, device: torch.device, fewest: int = _FEWEST_WEIGHTS) -> bool:
    """Whether a layer with this many weights is faster through oneDNN."""
    is_large = weights >= fewest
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
