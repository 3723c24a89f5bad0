"""The layers of a picture's decoder. Features are (height, width, channels), and may be one band of the picture.

Convolutions are left to cuDNN or oneDNN. The passes between them are compiled over (pixels, channels), so a graph for
each width serves every size, band and tile.

cuDNN adds a bias in a pass of its own. So a convolution here leaves its bias out, and the features *owe* it: the next
layer that reads them is built with that bias, and adds it as it goes.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.channel_norm import EPS
from impasto.accel.compiler import Compiler
from impasto.accel.linear import suits_onednn
from impasto.attention import cpu as cpu_attention
from impasto.parallel.bands import Band
from impasto.torch_private import onednn_linear

_VECTOR = 16  # values of float32 in an AVX-512 register
_NARROWEST_ONEDNN_HEAD = 64  # in a narrower one the softmax takes the time, and PyTorch's fused kernel is faster


def _weight(values: Tensor) -> nn.Parameter:
    """A parameter, since those are what sleep takes off the device."""
    return nn.Parameter(values.detach(), requires_grad=False)


class Pointwise(nn.Module):
    """A 1 x 1 convolution, as a matrix product."""

    def __init__(self, kernel: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = _weight(kernel.flatten(1))
        self.bias = None if bias is None else _weight(bias)

    def forward(self, features: Tensor) -> Tensor:
        if suits_onednn(features.numel(), features.dtype, features.device):  # many pixels also repay its set-up
            return onednn_linear(features, self.weight, self.bias)
        return F.linear(features, self.weight, self.bias)


class Convolution(nn.Module):
    """A 3 x 3 convolution, padded with zeros."""

    full_padding = 2  # with which the output has every line that the input reaches

    def __init__(self, kernel: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = _weight(kernel.contiguous(memory_format=torch.channels_last))
        self.bias = None if bias is None else _weight(bias)

    def forward(self, features: Tensor, band: Band) -> Tensor:
        """A band is convolved as if it were alone, while its neighbours' edges travel. Their share is added after."""
        if band.is_whole:
            return self._convolve(features, self.bias, [1, 1])
        dim = band.dim + 2
        first_line = features.select(dim, 0)
        edges = first_line.new_zeros(2, *first_line.shape)
        # With the next band's line first, each outermost line of `spill` comes from one neighbour alone.
        wait = band.trade_edges(first_line, features.select(dim, -1), before=edges[1], after=edges[0])
        output = self._convolve(features, self.bias, [1, 1])
        wait()
        padding = [1, 1]
        padding[dim] = self.full_padding
        spill = self._convolve(edges.movedim(0, dim).contiguous(), None, padding)
        output.select(dim, 0).add_(spill.select(dim, -1))
        output.select(dim, -1).add_(spill.select(dim, 0))
        return output

    def _convolve(self, features: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
        return self._kernel(features[None].permute(0, 3, 1, 2), bias, padding)[0].permute(1, 2, 0).contiguous()

    def _kernel(self, picture: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
        return F.conv2d(picture, self.weight, bias, padding=padding)


class Upsample(Convolution):
    """Nearest-neighbour doubling and then a 3 x 3 convolution, as one transposed convolution.

    Of the nine doubled pixels under the kernel only four differ, so the taps that meet the same one are summed.
    """

    full_padding = 0

    def __init__(self, kernel: Tensor, owed: Tensor) -> None:
        padded = F.pad(kernel.float(), (1, 1, 1, 1))
        rows = padded[:, :, :-1] + padded[:, :, 1:]
        summed = rows[..., :-1] + rows[..., 1:]
        super().__init__(summed.flip(2, 3).transpose(0, 1).to(kernel.dtype))
        self.owed = _weight(owed.to(kernel.dtype))

    def forward(self, features: Tensor, band: Band) -> Tensor:
        return super().forward(features.add_(self.owed), band)

    def _kernel(self, picture: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
        return F.conv_transpose2d(picture, self.weight, bias, stride=2, padding=padding)


class RmsNorm(nn.Module):
    """RMS norm over each pixel's channels."""

    def __init__(self, gamma: Tensor, owed: Tensor, compiler: Compiler) -> None:
        super().__init__()
        self.gamma = _weight(gamma.flatten())
        self.owed = _weight(owed.to(gamma.dtype))
        self._compiler = compiler

    def forward(self, features: Tensor, band: Band) -> Tensor:
        return self._normed(features)

    def with_silu(self, features: Tensor, band: Band) -> Tensor:
        return self._compiler.run(RmsNorm._activated, self, features.flatten(0, 1)).view(features.shape)

    def _normed(self, pixels: Tensor) -> Tensor:
        return F.rms_norm(pixels + self.owed, self.gamma.shape, self.gamma, EPS)

    def _activated(self, pixels: Tensor) -> Tensor:
        return F.silu(self._normed(pixels), inplace=True)


class NarrowRmsNorm(RmsNorm):
    """The same for fewer channels than fill a CPU's vector, which compiled code would load at half the speed.

    Several pixels share a row of one vector, and masks tell them apart. Only small models are so narrow.
    """

    def __init__(self, gamma: Tensor, owed: Tensor, compiler: Compiler) -> None:
        super().__init__(gamma, owed, compiler)
        pixels = _VECTOR // len(self.gamma)
        self.row_gamma = _weight(self.gamma.repeat(pixels))
        self.row_owed = _weight(self.owed.repeat(pixels))
        self.masks = _weight(torch.eye(pixels, device=gamma.device).repeat_interleave(len(self.gamma), dim=1))

    def with_silu(self, features: Tensor, band: Band) -> Tensor:
        if not self._compiler.enabled or features.numel() % _VECTOR:
            return self._activated(features)
        return self._compiler.run(NarrowRmsNorm._activated_rows, self, features.view(-1, _VECTOR)).view(features.shape)

    def _activated_rows(self, rows: Tensor) -> Tensor:
        values = rows.float() + self.row_owed
        squares = torch.zeros_like(values)  # of the pixel that each value belongs to
        for mask in self.masks.unbind():
            squares = squares + mask * (mask * values.square()).sum(1, keepdim=True)
        return F.silu(values * torch.rsqrt(squares / len(self.gamma) + EPS) * self.row_gamma).to(rows.dtype)


def rms_norm(gamma: Tensor, owed: Tensor, compiler: Compiler) -> RmsNorm:
    """The faster norm for this many channels."""
    is_narrow = len(gamma) < _VECTOR and _VECTOR % len(gamma) == 0
    return (NarrowRmsNorm if is_narrow else RmsNorm)(gamma, owed, compiler)


class GroupNorm(nn.Module):
    """Group norm as two passes, between which the bands pool their statistics."""

    def __init__(self, stock: nn.GroupNorm, owed: Tensor, compiler: Compiler) -> None:
        super().__init__()
        self.weight, self.bias, self.owed = (
            _weight(each.float().view(stock.num_groups, -1)) for each in (stock.weight, stock.bias, owed)
        )
        self._eps = stock.eps
        self._compiler = compiler

    def forward(self, features: Tensor, band: Band) -> Tensor:
        return _scaled(features, self._affine(features.flatten(0, 1), band)).to(features.dtype)

    def with_silu(self, features: Tensor, band: Band) -> Tensor:
        pixels = features.flatten(0, 1)
        return self._compiler.run(_scaled_and_activated, pixels, self._affine(pixels, band)).view(features.shape)

    def _affine(self, pixels: Tensor, band: Band) -> Tensor:
        """The scale and the shift of each channel that make up this picture's norm, as (2, channels)."""
        mean, mean_square = band.mean(self._compiler.run(GroupNorm._moments, self, pixels))
        scale = self.weight * torch.addcmul(mean_square + self._eps, mean, mean, value=-1).rsqrt()
        shift = torch.addcmul(self.bias, self.owed - mean, scale)
        return torch.stack([scale, shift]).flatten(1).float()

    def _moments(self, pixels: Tensor) -> Tensor:
        """Each group's mean and mean square. In float64, where subtracting the squared mean loses nothing."""
        variance, mean = (each.double().view_as(self.owed) for each in _variance_and_mean(pixels.float()))
        mean = mean + self.owed
        return torch.stack([mean, variance + mean.square()]).mean(2, keepdim=True)


def _variance_and_mean(pixels: Tensor) -> tuple[Tensor, Tensor]:
    if pixels.is_cpu and not torch.compiler.is_compiling():  # where `var_mean` is not vectorised
        mean = pixels.mean(0)
        return (pixels - mean).square_().mean(0), mean
    return torch.var_mean(pixels, dim=0, correction=0)  # compiled, a plain sum needs a second graph for few pixels


def _scaled(pixels: Tensor, affine: Tensor) -> Tensor:
    return torch.addcmul(affine[1], pixels, affine[0])


def _scaled_and_activated(pixels: Tensor, affine: Tensor) -> Tensor:
    return F.silu(_scaled(pixels, affine), inplace=True).to(pixels.dtype)


Norm = RmsNorm | GroupNorm


class Residual(nn.Module):
    """Two rounds of norm, SiLU and convolution, added to the input."""

    def __init__(self, norms: Sequence[Norm], convolutions: Sequence[Convolution], shortcut: nn.Module) -> None:
        super().__init__()
        self.norm1, self.norm2 = norms
        self.conv1, self.conv2 = convolutions
        self.shortcut = shortcut

    def forward(self, features: Tensor, band: Band) -> Tensor:
        change = self.conv1(self.norm1.with_silu(features, band), band)
        change = self.norm2.with_silu(change, band)
        return self.conv2(change, band).add_(self.shortcut(features))


class Bypassed(nn.Module):
    """Layers that double the picture, added to their input, some of whose channels become each pixel's 2 x 2."""

    source: Tensor

    def __init__(self, layers: Sequence[nn.Module], source: Tensor, owed: Tensor) -> None:
        """`source` is the input's channel for each of (2, 2, the output's channels)."""
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.register_buffer("source", source, persistent=False)
        self.owed = _weight(owed)

    def forward(self, features: Tensor, band: Band) -> Tensor:
        output = features
        for layer in self.layers:
            output = layer(output, band)
        height, width, _ = features.shape
        spread = (features + self.owed).index_select(2, self.source.flatten()).view(height, width, 2, 2, -1)
        output.view(height, 2, width, 2, -1).add_(spread.transpose(1, 2))
        return output


class Attention(nn.Module):
    """One head of self-attention over the whole picture, added to the input."""

    def __init__(self, norm: Norm, inputs: Sequence[nn.Module], output: nn.Module) -> None:
        """`inputs` project the queries, the keys and the values."""
        super().__init__()
        self.norm = norm
        self.to_query, self.to_key, self.to_value = inputs
        self.output = output

    def forward(self, features: Tensor, band: Band) -> Tensor:
        own = self.norm(features, band).flatten(0, 1)
        whole = band.join(own, dim=0)  # half the bytes of the keys and the values
        attended = _attend(self.to_query(own), self.to_key(whole), self.to_value(whole))
        return features + self.output(attended).view(features.shape)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One head's attention over (pixels, channels)."""
    if query.shape[1] >= _NARROWEST_ONEDNN_HEAD and cpu_attention.is_faster(query, key):
        return cpu_attention.attend_by_head(query[:, None], key[:, None], value[:, None], with_lse=False).output[:, 0]
    return F.scaled_dot_product_attention(query[None, None], key[None, None], value[None, None])[0, 0]
