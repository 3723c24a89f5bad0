"""Matrices that stay on the device as small as their file holds them, and are widened at each use.

Every tensor has a row for each row of the matrix, so rows can be picked, joined and sharded whatever the format.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, reduce
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EVERY_ROW = slice(None)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Packed(nn.Module, ABC):
    """A matrix in a small form. Its product with `features` is `inputs(features) @ matrix(dtype).T`."""

    form: tuple[object, ...]  # matrices of the same form can be joined
    can_replay = True  # in a CUDA graph

    @abstractmethod
    def matrix(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor: ...

    def inputs(self, features: Tensor) -> Tensor:
        return features

    def values(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        """The weights that it stands for."""
        return self.matrix(dtype, rows)


def join(parts: Sequence[Packed], device: torch.device) -> list[Packed]:
    """Copies of the parts on the device. Neighbours of one form become one, which takes one matrix product."""
    joined = []
    for _form, neighbours in groupby(parts, key=lambda part: part.form):
        first, *others = neighbours
        for name, tensor in list(first.named_parameters()):
            tensors: list[Tensor] = [tensor, *(other.get_parameter(name) for other in others)]
            owner, _, leaf = name.rpartition(".")
            setattr(first.get_submodule(owner), leaf, _frozen(torch.cat(tensors).to(device)))
        joined.append(first.to(device))
    return joined


class Cast(Packed):
    """Codes that need only a wider type: fp8, int8 or 16 bits."""

    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.code_type = codes.dtype
        self.codes = _frozen(codes.view(torch.int8) if codes.dtype in _FLOAT8 else codes)
        self.form = (Cast, self.code_type)

    def matrix(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        codes = self.codes[rows]
        if self.code_type == torch.float8_e4m3fn and torch.compiler.is_compiling():
            # Triton lacks this type before compute capability 8.9. Its bits fit float16's, 2 ** 8 too small.
            bits = (codes.to(torch.int16) << 7) & ~0x4000
            return bits.view(torch.float16).to(dtype) * 256
        if self.code_type in _FLOAT8:
            return codes.view(self.code_type).to(dtype)
        return codes.to(dtype)


class Scaled(Cast):
    """Codes times a scale for each row, or for each `block` columns of it. The first block lacks `skipped` columns."""

    def __init__(self, codes: Tensor, scales: Tensor, block: int, skipped: int) -> None:
        super().__init__(codes)
        self.scales = _frozen(scales.float())
        has_blocks = scales.shape[1] > 1
        self.block = block if has_blocks else 0
        self.skipped = skipped if has_blocks else 0
        self.form = (Scaled, self.code_type, self.block, self.skipped)

    def matrix(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        codes = super().matrix(dtype, rows)
        scales = self.scales[rows]
        if self.block:
            scales = scales.repeat_interleave(self.block, dim=-1).narrow(-1, self.skipped, codes.shape[-1])
        if self.code_type.itemsize > 1:
            return (codes * scales).to(dtype)
        # An eight-bit code is exact in any wider type, so this rounds once, and needs no copy in float32.
        return codes.mul_(scales)


@cache
def _hadamard(size: int) -> Tensor:
    """ConvRot's rotation, which is its own inverse. `size` is a power of 4."""
    smallest = 0.5 - torch.eye(4).flip(0)
    return reduce(torch.kron, [smallest] * (size.bit_length() // 2))


class Rotated(Packed):
    """ConvRot: each `group` columns were rotated before they were quantized.

    `codes` holds whole groups, with `margins` columns on either side that belong to other ranks.
    """

    rotation: Tensor

    def __init__(self, codes: Packed, group: int, margins: tuple[int, int]) -> None:
        super().__init__()
        self.codes = codes
        self.group = group
        self.margins = margins
        self.register_buffer("rotation", _hadamard(group), persistent=False)
        self.form = (Rotated, codes.form, group, margins)

    def matrix(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        return self.codes.matrix(dtype, rows)

    def inputs(self, features: Tensor) -> Tensor:
        """The features, rotated, which costs less than rotating the weights back."""
        return self._rotate(F.pad(features, self.margins))

    def values(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        whole_groups = self._rotate(self.matrix(torch.float32, rows))
        return _without_margins(whole_groups, self.margins).to(dtype)

    def _rotate(self, features: Tensor) -> Tensor:
        return (features.unflatten(-1, (-1, self.group)) @ self.rotation.to(features.dtype)).flatten(-2)


class GgufBlocks(Packed):
    """Rows of GGUF's blocks, with `margins` columns on either side that belong to other ranks."""

    can_replay = False  # diffusers' functions upload their constants at each call

    def __init__(self, blocks: Tensor, kind: int, margins: tuple[int, int]) -> None:
        from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

        super().__init__()
        self.blocks = _frozen(blocks)
        self.margins = margins
        self.block_width, self.block_bytes = GGML_QUANT_SIZES[kind]
        self.dequantize = dequantize_functions[kind]
        self.form = (GgufBlocks, kind, margins)

    def matrix(self, dtype: torch.dtype, rows: slice | Tensor = EVERY_ROW) -> Tensor:
        blocks = self.blocks[rows]
        values = self.dequantize(
            blocks.reshape(-1, self.block_bytes), self.block_width, self.block_bytes, torch.float32
        )
        return _without_margins(values.reshape(*blocks.shape[:-1], -1), self.margins).to(dtype)


def _without_margins(matrix: Tensor, margins: tuple[int, int]) -> Tensor:
    return matrix[..., margins[0] : matrix.shape[-1] - margins[1]]
