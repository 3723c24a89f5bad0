"""A VAE pass with the picture cut into one band for each rank, exact and with no seams.

Only four operations of a VAE look beyond a pixel: padding, convolution, group norm and attention. While a band runs
through the unchanged network, those calls are intercepted and told what the other bands hold.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from impasto.parallel.group import Group


def run_banded(network: Callable[[Tensor], Tensor], source: Tensor, dim: int, unit: int, group: Group) -> Tensor:
    """`network(source)`, cut along `dim` (-2 or -1) at multiples of `unit`, the network's total downsampling."""
    if group.size == 1 or source.shape[dim] < unit * group.size:
        return network(source)
    units = group.sizes(source.shape[dim] // unit)
    with _Band(group, units, dim) as band:
        output = network(source.split([count * unit for count in units], dim)[group.index])
    return torch.cat(group.gather(output, band.sizes(output.shape[dim]), dim), dim)


class _Band(TorchFunctionMode):
    """Runs one band through a network, and exchanges with the other ranks what each operation needs from theirs."""

    def __init__(self, group: Group, units: list[int], dim: int) -> None:
        super().__init__()
        self._group = group
        self._units = units
        self._dim = dim

    def sizes(self, own: int) -> list[int]:
        """Every band's extent of something that grows in proportion to the band."""
        return [own * count // self._units[self._group.index] for count in self._units]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.conv2d, F.conv3d):
            return self._convolve(func, *args, **kwargs)
        replacements = {F.pad: self._pad, F.group_norm: self._group_norm, F.scaled_dot_product_attention: self._attend}
        return replacements.get(func, func)(*args, **kwargs)  # type: ignore[operator]

    def _with_halo(self, band: Tensor, before: int, after: int) -> Tensor:
        """The band with its neighbours' edges, or with zeros at the picture's border."""
        if not before and not after:
            return band
        index = self._group.index
        dim = self._dim
        first_lines = band.narrow(dim, 0, after)
        last_lines = band.narrow(dim, band.shape[dim] - before, before)
        head = band.new_zeros(last_lines.shape)
        tail = band.new_zeros(first_lines.shape)
        sends = []
        receives = []
        for peer, outgoing, incoming in ((index - 1, first_lines, head), (index + 1, last_lines, tail)):
            if 0 <= peer < self._group.size:
                sends.append((peer, outgoing.contiguous()))
                receives.append((peer, incoming))
        wait = self._group.transfer(sends, receives)
        padded = F.pad(band, (0, 0) * (-1 - dim) + (before, after))  # unlike cat, this keeps the memory format
        wait()
        padded.narrow(dim, 0, before).copy_(head)
        padded.narrow(dim, padded.shape[dim] - after, after).copy_(tail)
        return padded

    def _pad(self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
        if mode not in ("constant", "reflect") or value:
            raise ValueError("a VAE that pads with anything but zeros or a reflection cannot run in bands")
        widths = list(pad)
        at = 2 * (-1 - self._dim)  # two widths for each dimension, the last dimension first
        before, after = widths[at : at + 2]
        widths[at : at + 2] = 0, 0
        padded = self._with_halo(input, before, after)
        dim = self._dim
        if mode == "reflect" and self._group.index == 0:
            padded.narrow(dim, 0, before).copy_(padded.narrow(dim, before + 1, before).flip(dim))
        if mode == "reflect" and self._group.index == self._group.size - 1:
            end = padded.shape[dim] - after
            padded.narrow(dim, end, after).copy_(padded.narrow(dim, end - 1 - after, after).flip(dim))
        return F.pad(padded, widths, mode)

    def _convolve(
        self, convolve: Any, input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Sequence[int], *rest: Any
    ) -> Tensor:
        widths = list(padding)
        halo = widths[self._dim]
        widths[self._dim] = 0
        return convolve(self._with_halo(input, halo, halo), weight, bias, stride, widths, *rest)

    def _group_norm(self, input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        grouped = input.float().unflatten(1, (num_groups, -1))
        variance, mean = torch.var_mean(grouped, dim=tuple(range(2, grouped.ndim)), correction=0, keepdim=True)
        # Pooled in float64, where subtracting the squared mean loses nothing.
        moments = torch.stack([mean.double(), variance.double() + mean.double().square()])
        mean, mean_square = self._group.sum(moments * self._units[self._group.index] / sum(self._units))
        per_channel = (num_groups, -1, *[1] * (input.ndim - 2))
        scale = torch.rsqrt(mean_square - mean.square() + eps) * weight.view(per_channel)
        shift = bias.view(per_channel) - mean * scale
        return torch.addcmul(shift.float(), grouped, scale.float()).flatten(1, 2).to(input.dtype)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        own = torch.stack([key, value])
        key, value = torch.cat(self._group.gather(own, self.sizes(key.shape[-2]), dim=-2), dim=-2)
        return F.scaled_dot_product_attention(query, key, value, **options)
