"""A VAE pass with the picture cut into one band for each rank, exact and with no seams.

Only four operations of a VAE look beyond a pixel: padding, convolution, group norm and attention. A network of our own
asks its `Band` for what the other bands hold. In a library's unchanged network, those calls are intercepted.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from impasto.parallel.group import Group


@dataclass(frozen=True)
class Band:
    """This rank's part of a picture. The default is all of it."""

    group: Group = Group()
    units: tuple[int, ...] = (1,)  # the thickness of each rank's band
    dim: int = -2  # that is cut: the rows, or with -1 the columns

    @property
    def is_whole(self) -> bool:
        return self.group.size == 1

    def join(self, own: Tensor, dim: int) -> Tensor:
        """All bands' tensors, end to end along a dimension that grows in proportion to the band."""
        if self.is_whole:
            return own
        sizes = [own.shape[dim] * count // self.units[self.group.index] for count in self.units]
        return torch.cat(self.group.gather(own, sizes, dim), dim)

    def mean(self, own: Tensor) -> Tensor:
        """A mean over the picture, from each band's over itself."""
        if self.is_whole:
            return own
        return self.group.sum(own * (self.units[self.group.index] / sum(self.units)))

    def trade_edges(self, first_lines: Tensor, last_lines: Tensor, before: Tensor, after: Tensor) -> Callable[[], None]:
        """Starts to fill `before` and `after` with the neighbours' edges, and returns the function that waits.

        At the picture's border there is no neighbour, and that tensor stays as it is.
        """
        index = self.group.index
        sends = []
        receives = []
        for peer, outgoing, incoming in ((index - 1, first_lines, before), (index + 1, last_lines, after)):
            if 0 <= peer < self.group.size:
                sends.append((peer, outgoing.contiguous()))
                receives.append((peer, incoming))
        return self.group.transfer(sends, receives)


BandNetwork = Callable[[Tensor, Band], Tensor]


def run_in_bands(network: BandNetwork, source: Tensor, dim: int, unit: int, group: Group) -> Tensor:
    """The network's output, from bands cut along `dim` (-2 or -1) at multiples of `unit`, its total downsampling."""
    units, left_over = divmod(source.shape[dim], unit)
    if group.size == 1 or units < group.size or left_over:
        return network(source, Band())
    band = Band(group, tuple(group.sizes(units)), dim)
    own = source.split([count * unit for count in band.units], dim)[group.index]
    return band.join(network(own, band), dim)


def run_banded(network: Callable[[Tensor], Tensor], source: Tensor, dim: int, unit: int, group: Group) -> Tensor:
    """The same for a network that knows nothing of bands."""
    return run_in_bands(intercepted(network), source, dim, unit, group)


def intercepted(network: Callable[[Tensor], Tensor]) -> BandNetwork:
    """A network that knows nothing of bands, made to run on one. It must hold no compiled code."""

    def run(source: Tensor, band: Band) -> Tensor:
        with nullcontext() if band.is_whole else _Interceptor(band):
            return network(source)

    return run


class _Interceptor(TorchFunctionMode):
    """Exchanges with the other ranks what each operation on a band needs from theirs."""

    def __init__(self, band: Band) -> None:
        super().__init__()
        self._band = band
        self._group = band.group
        self._dim = band.dim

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
        dim = self._dim
        first_lines = band.narrow(dim, 0, after)
        last_lines = band.narrow(dim, band.shape[dim] - before, before)
        head = band.new_zeros(last_lines.shape)
        tail = band.new_zeros(first_lines.shape)
        wait = self._band.trade_edges(first_lines, last_lines, head, tail)
        padded = F.pad(band, (0, 0) * (-1 - dim) + (before, after))  # unlike cat, this keeps the memory format
        wait()
        padded.narrow(dim, 0, before).copy_(head)
        padded.narrow(dim, padded.shape[dim] - after, after).copy_(tail)
        return padded

    def _pad(self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
        if mode not in ("constant", "reflect", "replicate") or value:
            raise ValueError("a VAE that pads with anything but zeros, a reflection or its edge cannot run in bands")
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
        if mode == "replicate" and self._group.index == 0:
            padded.narrow(dim, 0, before).copy_(input.narrow(dim, 0, 1))
        if mode == "replicate" and self._group.index == self._group.size - 1:
            padded.narrow(dim, padded.shape[dim] - after, after).copy_(input.narrow(dim, -1, 1))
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
        mean, mean_square = self._band.mean(moments)
        per_channel = (num_groups, -1, *[1] * (input.ndim - 2))
        scale = torch.rsqrt(mean_square - mean.square() + eps) * weight.view(per_channel)
        shift = bias.view(per_channel) - mean * scale
        return torch.addcmul(shift.float(), grouped, scale.float()).flatten(1, 2).to(input.dtype)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        key, value = self._band.join(torch.stack([key, value]), dim=-2)
        return F.scaled_dot_product_attention(query, key, value, **options)
