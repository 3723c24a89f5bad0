"""The quantized formats, each as a weight of which any slice can be read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from impasto.catalog.headers import unreadable_format
from impasto.errors import CheckpointError
from impasto.weights.files import RawTensor
from impasto.weights.packed import GgufBlocks, Packed, Rotated, Scaled
from impasto.weights.stored import Index, Plain, Reshaped, Stored, slices_of

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # NVFP4's magnitudes, under a sign bit
NVFP4_BLOCK = 16
_GGUF_DIMENSIONS = 4  # the most that the format has


def _covering(columns: range, width: int) -> tuple[range, tuple[int, int]]:
    """The blocks of this width that hold the columns, and how many more they hold on either side."""
    blocks = range(columns.start // width, -(-columns.stop // width))
    return blocks, (columns.start - blocks.start * width, blocks.stop * width - columns.stop)


def _nibbles(packed: Tensor, high_first: bool) -> Tensor:
    halves = [packed >> 4, packed & 15]
    return torch.stack(halves if high_first else halves[::-1], dim=-1).flatten(-2).int()


@dataclass(frozen=True)
class ScaledWeight(Stored):
    """A matrix of fp8 or int8 codes, with a scale for each tile."""

    code_type: torch.dtype
    scales: RawTensor
    tile: tuple[int, int]
    divisor: float = 1.0  # of the scales
    rotation: int = 0  # ConvRot's group of columns

    @property
    def format(self) -> str | None:
        if self.code_type.itemsize > 1:  # a layer that its quantizer spared
            return None
        return ("scaled fp8" if self.code_type.is_floating_point else "int8") + (" ConvRot" if self.rotation else "")

    @property
    def can_pack(self) -> bool:
        return True

    def read(self, index: Index) -> Tensor:
        (packed,) = self.pack(*index)
        return packed.values(torch.float32)

    def pack(self, rows: range, columns: range) -> list[Packed]:
        if not self.rotation:
            return [self._scaled(rows, columns)]
        groups, margins = _covering(columns, self.rotation)
        whole_groups = range(groups.start * self.rotation, groups.stop * self.rotation)
        return [Rotated(self._scaled(rows, whole_groups), self.rotation, margins)]

    def _scaled(self, rows: range, columns: range) -> Packed:
        codes = self.raw.mapped().view(self.code_type).reshape(self.shape)[slices_of((rows, columns))]
        tile_height, tile_width = self.tile
        tiles_across, (skipped, _) = _covering(columns, tile_width)
        table = self.scales.mapped().float().reshape(-(-self.shape[0] // tile_height), -1)
        tile_of_row = torch.arange(rows.start, rows.stop, rows.step) // tile_height
        scales = table[tile_of_row, tiles_across.start : tiles_across.stop] / self.divisor
        return Scaled(codes, scales, tile_width, skipped)


@dataclass(frozen=True)
class GgufWeight(Stored):
    """One of GGUF's types that are made of blocks, which run along the last dimension."""

    @property
    def format(self) -> str | None:
        return f"GGUF {self.raw.entry.dtype}"

    @property
    def can_pack(self) -> bool:
        from diffusers.quantizers.gguf.utils import dequantize_functions

        return self._has_whole_rows and self._kind in dequantize_functions

    def read(self, index: Index) -> Tensor:
        from gguf.quants import dequantize

        blocks = self.raw.mapped()
        if self._has_whole_rows:
            blocks = blocks.view(self.shape[0], -1)[slices_of(index)[0]]
            index = (range(len(blocks)), index[1])
        try:
            values = torch.from_numpy(dequantize(blocks.contiguous().numpy(), self._kind))
        except NotImplementedError:
            raise unreadable_format(self.raw.file, str(self.format)) from None
        return values.reshape(-1, *self.shape[1:])[slices_of(index)]

    def pack(self, rows: range, columns: range) -> list[Packed]:
        block_width, block_bytes = self._block
        blocks, margins = _covering(columns, block_width)
        kept = rows, range(blocks.start * block_bytes, blocks.stop * block_bytes)
        return [GgufBlocks(self.raw.mapped().view(self.shape[0], -1)[slices_of(kept)], self._kind, margins)]

    @property
    def _kind(self) -> Any:
        from gguf import GGMLQuantizationType

        return GGMLQuantizationType[self.raw.entry.dtype]

    @property
    def _block(self) -> tuple[int, int]:
        """The weights in one block, and its bytes."""
        from gguf import GGML_QUANT_SIZES

        return GGML_QUANT_SIZES[self._kind]

    @property
    def _has_whole_rows(self) -> bool:
        return len(self.shape) == 2 and self.shape[1] % self._block[0] == 0


@dataclass(frozen=True)
class GgufFloats(Plain):
    """A GGUF file's unquantized tensor."""

    def with_shape(self, shape: tuple[int, ...]) -> Stored | None:
        if len(shape) > _GGUF_DIMENSIONS and prod(shape) == prod(self.shape):  # a 3D convolution, folded to fit
            return Reshaped(self.raw, shape, self)
        return super().with_shape(shape)


@dataclass(frozen=True)
class Nvfp4Weight(Stored):
    """Two four-bit floats to a byte, with an fp8 scale for each 16 columns and one scale over those."""

    scales: RawTensor
    overall: RawTensor
    is_comfy: bool  # whose layout differs from ModelOpt's, under the same names

    @property
    def format(self) -> str | None:
        return "NVFP4"

    def read(self, index: Index) -> Tensor:
        rows, columns = slices_of(index)
        magnitudes = torch.tensor(_E2M1)
        values = torch.cat([magnitudes, -magnitudes])[_nibbles(self.raw.mapped()[rows], high_first=self.is_comfy)]
        scales = self._table()[rows].float() * self.overall.mapped().float().reshape(())
        return (values.unflatten(1, (-1, NVFP4_BLOCK)) * scales[..., None]).flatten(1)[:, columns]

    def with_shape(self, shape: tuple[int, ...]) -> Stored | None:
        if self.is_comfy and tuple(size + -size % NVFP4_BLOCK for size in shape) == self.shape:  # it pads
            return replace(self, shape=shape)
        return super().with_shape(shape)

    def _table(self) -> Tensor:
        """The fp8 scales, as (rows, blocks)."""
        height = self.raw.shape[0]
        blocks = 2 * self.raw.shape[1] // NVFP4_BLOCK
        table = self.scales.as_bytes()
        if self.is_comfy:
            # Tiles of 128 rows by 4 blocks, in each of which row 32 a + b lies at 4 b + a.
            tiles = table.view(-(-height // 128), -(-blocks // 4), 32, 4, 4)
            table = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:height, :blocks]
        return table.reshape(height, blocks).view(torch.float8_e4m3fn)


@dataclass(frozen=True)
class BitsAndBytesWeight(Stored):
    """nf4 or fp4: four-bit indices into a table, with a scale for each block of the flattened matrix."""

    state: Mapping[str, Any]
    parts: Mapping[str, RawTensor]

    @property
    def format(self) -> str | None:
        return f"bitsandbytes {self.state['quant_type']}"

    def read(self, index: Index) -> Tensor:
        rows = index[0]
        width = prod(self.shape[1:])
        block = self.state["blocksize"]
        blocks, (skipped, _) = _covering(range(rows.start * width, (rows[-1] + 1) * width), block)
        packed = self.raw.as_bytes()[blocks.start * block // 2 : blocks.stop * block // 2]
        values = self.parts["quant_map"].mapped().float()[_nibbles(packed, high_first=True)]
        values *= self._scales()[blocks.start : blocks.stop].repeat_interleave(block)[: len(values)]
        spanned = values[skipped:][: (rows[-1] + 1 - rows.start) * width].view(-1, *self.shape[1:])
        return spanned[:: rows.step][(slice(None), *slices_of(index[1:]))].to(getattr(torch, self.state["dtype"]))

    def _scales(self) -> Tensor:
        scales = self.parts["absmax"].mapped()
        if "nested_absmax" not in self.parts:
            return scales.float()
        of_scales = self.parts["nested_absmax"].mapped().float().repeat_interleave(self.state["nested_blocksize"])
        codes = self.parts["nested_quant_map"].mapped().float()[scales.int()]
        return codes * of_scales[: len(codes)] + self.state["nested_offset"]


@dataclass(frozen=True)
class TorchAoWeight(Stored):
    """One of torchao's tensor subclasses: pickled, or flattened into `parts` with a `description`."""

    parts: Mapping[str, RawTensor]
    description: str | None

    @property
    def format(self) -> str | None:
        return "torchao"

    def read(self, index: Index) -> Tensor:
        tensor = self.subclass()
        rows = index[0]
        try:
            spanned = tensor[rows.start : rows[-1] + 1].dequantize()
            return spanned[(slice(None, None, rows.step), *slices_of(index[1:]))]
        except (AttributeError, NotImplementedError):  # those that are packed for a GPU's kernels
            raise unreadable_format(self.raw.file, f"torchao {type(tensor).__name__}") from None

    def subclass(self) -> Tensor:
        if self.description is None:
            return self.raw.mapped()
        try:
            from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
        except ImportError:
            raise CheckpointError(f"{self.raw.file} needs torchao: pip install 'impasto[quantization]'") from None
        tensors = {f"layer._weight_{name}": part.mapped() for name, part in self.parts.items()}
        metadata = {"tensor_names": '["layer.weight"]', "layer.weight": self.description}
        return unflatten_tensor_state_dict(tensors, metadata)[0]["layer.weight"]
