"""Tells each weight's format from the tensors beside it. Most quantized files mix formats, layer by layer."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from impasto.catalog.headers import is_gguf, refuse_unreadable_format, unreadable_format
from impasto.errors import CheckpointError, one_line
from impasto.weights.files import TORCHAO, RawTensor, endings_of, metadata_of, tensors_in
from impasto.weights.quantized import (
    NVFP4_BLOCK,
    BitsAndBytesWeight,
    GgufFloats,
    GgufWeight,
    Nvfp4Weight,
    ScaledWeight,
    TorchAoWeight,
)
from impasto.weights.stored import ColumnScaled, Plain, Reshaped, Stored

_SCALE_NAMES = ("weight_scale", "scale_weight", "weight_scale_inv")  # despite the last name, all are multiplied in
_OF_ACTIVATIONS = ("input_scale", "scale_input", "input_zero_point")  # which are not quantized here
_USUAL_TILE = 128
# Scaled codes fill fp8's range, up to 448. No layer's own weights come near, but T5's tables do.
_LARGE_CODE = 128
_LARGE_MEAN = 4
_SAMPLED_ROWS = 16
_TABLES = re.compile("embed_tokens|token_embedding|shared|attention_bias|pos_embedding")
_COMFY_PREFIX = "model.diffusion_model."
_COMFY_CODES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_COMFY_OPTIONS = {"format", "convrot", "convrot_groupsize", "group_size"}
# These describe what the tensors show anyway, or choose a kernel.
_COMFY_REMARKS = {"full_precision_matrix_mult", "per_row", "per_channel", "orig_dtype", "orig_shape", "block_size"}
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def stored_weights(
    files: Sequence[Path], quantization: Any = None, owns: Callable[[str], bool] = lambda _: True
) -> dict[str, Stored]:
    """A component's weights by key, each with its scales. `quantization` is its config's `quantization_config`.

    A tensor that belongs to no format stands for itself, so that it is refused later if the model has no use for it.
    """
    tensors = {key: raw for path in files for key, raw in tensors_in(path).items() if owns(key)}
    refuse_unreadable_format(files[0], quantization, tensors)
    unclaimed = _Unclaimed(tensors, files, quantization if isinstance(quantization, Mapping) else {})
    weights = unclaimed.take_torchao()
    for key in [key for key in tensors if key.endswith(".weight")]:
        with _reporting_damage(tensors[key]):
            weights[key] = unclaimed.take_weight(key)
    return weights | {key: _without_scales(raw) for key, raw in unclaimed.tensors.items()}


@contextmanager
def _reporting_damage(raw: RawTensor) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # of the JSON that describes a weight
        raise CheckpointError(
            f"the quantization of {raw.key!r:.200} in {raw.file} is damaged ({one_line(error)})"
        ) from None


def _without_scales(raw: RawTensor) -> Stored:
    """The weight that a tensor is by itself."""
    if raw.entry.dtype == TORCHAO:
        return TorchAoWeight(raw, raw.shape, {}, None)
    if is_gguf(raw.file):
        return (GgufWeight if raw.dtype is None else GgufFloats)(raw, raw.shape)
    return Plain(raw, raw.shape)


def _json_in(raw: RawTensor) -> Any:
    return json.loads(raw.as_bytes().numpy().tobytes().rstrip(b"\0"))


class _Unclaimed:
    """The tensors that no weight has taken yet."""

    def __init__(self, tensors: Mapping[str, RawTensor], files: Sequence[Path], config: Mapping[str, Any]) -> None:
        self.tensors = dict(tensors)
        self._config = config
        self._has_scales = any(key.endswith((*_SCALE_NAMES, "scaled_fp8", "comfy_quant")) for key in tensors)
        self._metadata = {key: value for path in files for key, value in metadata_of(path).items()}
        try:
            layers = json.loads(self._metadata.get("_quantization_metadata", "{}")).get("layers", {})
            self._comfy_layers = {layer.removeprefix(_COMFY_PREFIX): each for layer, each in layers.items()}
        except (ValueError, AttributeError):
            raise CheckpointError(f"the _quantization_metadata of {files[0]} is damaged") from None

    def take_torchao(self) -> dict[str, Stored]:
        """The weights that torchao has flattened into several tensors, as `L._weight_qdata` and so on."""
        weights: dict[str, Stored] = {}
        for raw in [raw for key, raw in self.tensors.items() if key.endswith("._weight_qdata")]:
            layer = raw.key.removesuffix("._weight_qdata")
            with _reporting_damage(raw):
                description = self._metadata[f"{layer}.weight"]
                names = json.loads(description)["_tensor_data_names"]
                parts = {name: self.tensors.pop(f"{layer}._weight_{name}") for name in names}
                weight = TorchAoWeight(raw, raw.shape, parts, description)
                weights[f"{layer}.weight"] = replace(weight, shape=tuple(weight.subclass().shape))
        return weights

    def take_weight(self, key: str) -> Stored:
        raw = self.tensors.pop(key)
        layer = key.removesuffix(".weight")
        weight = self._bitsandbytes(raw, layer) or self._scaled(raw, layer)
        if weight is None:
            return _without_scales(raw)
        for name in _OF_ACTIVATIONS:
            self._take(layer, name)
        if input_scales := self._take(layer, "pre_quant_scale"):
            if prod(input_scales.shape) != weight.shape[-1]:
                raise ValueError("its pre_quant_scale does not fit it")
            return ColumnScaled(raw, weight.shape, weight, input_scales)
        return weight

    def _take(self, layer: str, name: str) -> RawTensor | None:
        return self.tensors.pop(f"{layer}.{name}", None)

    def _bitsandbytes(self, raw: RawTensor, layer: str) -> Stored | None:
        if scales := self._take(layer, "SCB"):
            if (order := self._take(layer, "weight_format")) and order.mapped().any():
                raise unreadable_format(raw.file, "bitsandbytes int8 (in a GPU's own order)")
            return ScaledWeight(raw, raw.shape, torch.int8, scales, self._tile(raw.shape, scales), divisor=127)
        for kind in ("nf4", "fp4"):
            if described := self._take(raw.key, f"quant_state.bitsandbytes__{kind}"):
                state = _json_in(described)
                names = _BNB_PARTS if "nested_blocksize" in state else _BNB_PARTS[:2]
                parts = {name: self.tensors.pop(f"{raw.key}.{name}") for name in names}
                if raw.entry.nbytes != (prod(state["shape"]) + 1) // 2:
                    raise ValueError(f"it does not have the shape {state['shape']}")
                return BitsAndBytesWeight(raw, tuple(state["shape"]), state, parts)
        return None

    def _scaled(self, raw: RawTensor, layer: str) -> Stored | None:
        options = self._comfy_options(raw, layer)
        scales = next(filter(None, (self._take(layer, name) for name in _SCALE_NAMES)), None)
        if scales is None:
            if options.get("convrot") or self._lacks_its_scale(raw):
                raise ValueError("it has no weight_scale")
            return None
        if overall := self._take(layer, "weight_scale_2"):
            return self._nvfp4(raw, scales, overall, options)
        if scales.dtype is None or not scales.dtype.is_floating_point:
            raise unreadable_format(raw.file, "MXFP8 or MXFP4")
        if (zero_point := self._take(layer, "weight_zero_point")) and zero_point.mapped().float().any():
            raise unreadable_format(raw.file, "asymmetric integer")
        # Files hold fp8's bytes as uint8, too.
        code_type = _COMFY_CODES.get(options.get("format", "")) if raw.dtype == torch.uint8 else raw.dtype
        if code_type is None or not (code_type.is_floating_point or code_type == torch.int8):
            raise unreadable_format(raw.file, f"scaled {raw.entry.dtype}")
        shape = raw.shape[0], prod(raw.shape[1:])
        rotation = int(options.get("convrot_groupsize", 256)) if options.get("convrot") else 0
        if rotation and (rotation not in [4**power for power in range(1, 8)] or shape[1] % rotation):
            raise ValueError(f"ConvRot's group of {rotation} does not fit it")
        tile = self._tile(shape, scales, options.get("group_size"))
        matrix = ScaledWeight(raw, shape, code_type, scales, tile, rotation=rotation)
        return matrix if shape == raw.shape else Reshaped(raw, raw.shape, matrix)

    def _lacks_its_scale(self, raw: RawTensor) -> bool:
        """Whether an fp8 matrix needs the scale that it lacks. ComfyUI's scaled files may hold some plain ones too."""
        if not raw.entry.dtype.startswith("F8") or len(raw.shape) != 2:
            return False
        if self._config:
            return True
        if _TABLES.search(raw.key) or not raw.entry.nbytes:
            return False
        if self._has_scales:
            return bool(raw.mapped().float().abs().max() >= _LARGE_CODE)
        # A tool may have stripped every scale. A few rows of each matrix show that, and cost little to read.
        sample = raw.mapped()[:_SAMPLED_ROWS].float().abs()
        return bool(sample.max() >= _LARGE_CODE and sample.mean() >= _LARGE_MEAN)

    def _nvfp4(self, raw: RawTensor, scales: RawTensor, overall: RawTensor, options: Mapping[str, Any]) -> Stored:
        if options.get("convrot"):
            raise unreadable_format(raw.file, "NVFP4 with ConvRot")
        height = raw.shape[0]
        width = 2 * raw.shape[-1]
        rows = height
        blocks = width // NVFP4_BLOCK
        if options:
            rows = rows + -rows % 128
            blocks = blocks + -blocks % 4
        if raw.dtype != torch.uint8 or scales.entry.nbytes != rows * blocks or prod(overall.shape) != 1:
            raise ValueError(f"NVFP4 scales of shape {list(scales.shape)} do not fit it")
        return Nvfp4Weight(raw, (height, width), scales, overall, is_comfy=bool(options))

    def _comfy_options(self, raw: RawTensor, layer: str) -> dict[str, Any]:
        """What ComfyUI's present scheme says of a layer: in a tensor beside it, or in the file's header."""
        if described := self._take(layer, "comfy_quant"):
            options = _json_in(described)
        else:
            names = [name for name in endings_of(layer) if name in self._comfy_layers]  # with any prefix, or none
            options = self._comfy_layers[names[0]] if names else {}
            if self._comfy_layers and not names and raw.dtype in (torch.int8, torch.uint8):
                raise ValueError("the header's _quantization_metadata leaves it out")
        options = {"format": options} if isinstance(options, str) else dict(options)
        options = options.pop("params", {}) | options
        if options.get("format") not in (None, "nvfp4", *_COMFY_CODES):
            raise unreadable_format(raw.file, f"ComfyUI {options['format']!r:.60}")
        for name in options.keys() - _COMFY_OPTIONS - _COMFY_REMARKS:
            if options[name]:
                raise unreadable_format(raw.file, f"ComfyUI {options.get('format')} (with {name!r:.60})")
        return options

    def _tile(self, shape: tuple[int, ...], scales: RawTensor, side: int | None = None) -> tuple[int, int]:
        """The rows and columns that share a scale. The last tile may be cut short, so a stated size comes first."""
        height, width = shape
        counts = [size for size in scales.shape if size != 1]
        if not counts:
            return height, width
        if counts == [height] and scales.shape[0] == height:
            return 1, width
        # ModelOpt puts a dimension of one after each count.
        down, across = scales.shape[::2] if len(scales.shape) == 4 else (*scales.shape, 1)[:2]
        stated = self._config.get("weight_block_size") or [side or _USUAL_TILE] * 2
        candidates = [tuple(stated), (1, stated[1])] if down != height or width % across else []
        if height % down == 0 and width % across == 0:
            candidates.append((height // down, width // across))
        for tile_height, tile_width in candidates:
            if (-(-height // tile_height), -(-width // tile_width)) == (down, across):
                return tile_height, tile_width
        raise ValueError(f"scales of shape {list(scales.shape)} do not fit it")
