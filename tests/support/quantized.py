"""Writes weights in each quantized format. Where the format's own library installs, that gives the true values."""

import json
import shutil
from dataclasses import dataclass, field
from functools import partial

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn


@dataclass
class Encoded:
    """One layer: its tensors by the ends of their keys, what they stand for, and what ComfyUI's header says of it."""

    tensors: dict
    values: torch.Tensor
    described: dict | None = None


@dataclass
class Blocks:
    """A tensor of one of GGUF's types."""

    data: np.ndarray
    kind: gguf.GGMLQuantizationType


@dataclass
class Quantized:
    """A whole component."""

    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)

    def save(self, stem, architecture="lumina2"):
        if any(isinstance(tensor, Blocks) for tensor in self.tensors.values()):
            return save_gguf(self.tensors, stem.with_name(f"{stem.name}.gguf"), architecture)
        path = stem.with_name(f"{stem.name}.safetensors")
        save_file({key: tensor.contiguous() for key, tensor in self.tensors.items()}, path, self.metadata or None)
        return path


def save_gguf(tensors, path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    for key, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(key, tensor.data, raw_dtype=tensor.kind)
        else:
            writer.add_tensor(key, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def json_tensor(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def _cast(weight, kind=FP8):
    return Encoded({"weight": weight.to(kind)}, weight.to(kind).float())


def _per_tensor(weight, kind=FP8):
    import comfy_kitchen

    scale = weight.abs().max() / torch.finfo(kind).max
    codes = comfy_kitchen.quantize_per_tensor_fp8(weight, scale, kind)
    return codes, scale, comfy_kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)


def _comfy_older(weight, kind=FP8):
    codes, scale, values = _per_tensor(weight, kind)
    return Encoded({"weight": codes, "scale_weight": scale, "scale_input": torch.tensor(0.5)}, values)


def _comfy_fp8(weight):
    codes, scale, values = _per_tensor(weight)
    tensors = {"weight": codes.view(torch.uint8), "weight_scale": scale, "input_scale": torch.tensor(0.5)}
    return Encoded(tensors | {"comfy_quant": json_tensor({"format": "float8_e4m3fn"})}, values)


def _comfy_smoothed(weight):
    smoothing = torch.linspace(0.5, 2, weight.shape[1])
    codes, scale, values = _per_tensor(weight / smoothing)
    tensors = {"weight": codes, "weight_scale": scale, "pre_quant_scale": smoothing}
    return Encoded(tensors, values * smoothing, {"format": "float8_e4m3fn"})


def _per_row(weight, shape=(-1,)):
    from diffusers.quantizers.bfl.utils import dequantize_fp8r, quantize_fp8r

    codes, scales = quantize_fp8r(weight)
    return Encoded({"weight": codes, "weight_scale": scales.view(shape)}, dequantize_fp8r(codes, scales))


def _blockwise(weight, side=128):
    codes, values = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight)
    scales = torch.empty([-(-size // side) for size in weight.shape])
    for down, across in np.ndindex(*scales.shape):
        tile = slice(down * side, (down + 1) * side), slice(across * side, (across + 1) * side)
        scales[down, across] = weight[tile].abs().max() / 448 * (1 + down + 2 * across)  # so that they all differ
        codes[tile] = (weight[tile] / scales[down, across]).to(FP8)
        values[tile] = codes[tile].float() * scales[down, across]
    return Encoded({"weight": codes, "weight_scale_inv": scales}, values)


def _comfy_int8(weight, in_header=False, **options):
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    codes, parameters = TensorWiseINT8Layout.quantize(weight, **options)
    described = {"format": "int8_tensorwise"} | {key: value for key, value in options.items() if "convrot" in key}
    tensors = {"weight": codes, "weight_scale": parameters.scale}
    values = TensorWiseINT8Layout.dequantize(codes, parameters)
    if in_header:
        return Encoded(tensors, values, described)
    return Encoded(tensors | {"comfy_quant": json_tensor(described)}, values)


def _comfy_nvfp4(weight):
    from comfy_kitchen.tensor import TensorCoreNVFP4Layout

    codes, parameters = TensorCoreNVFP4Layout.quantize(weight)
    values = TensorCoreNVFP4Layout.dequantize(codes, parameters)[: weight.shape[0], : weight.shape[1]]
    tensors = {"weight": codes, "weight_scale": parameters.block_scale, "weight_scale_2": parameters.scale}
    return Encoded(tensors, values, {"format": "nvfp4"})


def _modelopt_nvfp4(weight):
    from diffusers.quantizers.bfl.utils import dequantize_nvfp4, quantize_nvfp4

    parts = quantize_nvfp4(weight)
    tensors = dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True))
    return Encoded(tensors | {"input_scale": torch.tensor(0.5)}, dequantize_nvfp4(*parts))


def _bitsandbytes_4(weight, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, **options)
    tensors = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return Encoded(tensors | {"weight": codes}, dequantize_4bit(codes, state).view(weight.shape))


def _bitsandbytes_8(weight):
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    codes, scales, _ = int8_vectorwise_quant(weight.half())
    tensors = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return Encoded(tensors, int8_vectorwise_dequant(codes, scales))


def _gguf(weight, kind):
    kind = gguf.GGMLQuantizationType[kind]
    data = gguf.quants.quantize(weight.numpy(), kind)
    return Encoded({"weight": Blocks(data, kind)}, torch.from_numpy(gguf.quants.dequantize(data, kind)))


# The formats that stay small in memory, and those that are widened as they load.
SMALL = {
    "fp8-cast": _cast,
    "fp8-e5m2-cast": partial(_cast, kind=torch.float8_e5m2),
    "fp8-comfy-older": _comfy_older,
    "fp8-e5m2-comfy-older": partial(_comfy_older, kind=torch.float8_e5m2),
    "fp8-comfy": _comfy_fp8,
    "fp8-bfl": _per_row,
    "fp8-per-channel": partial(_per_row, shape=(-1, 1)),
    "fp8-blockwise": _blockwise,
    "int8": _comfy_int8,
    "int8-per-row": partial(_comfy_int8, per_channel=True),
    "int8-convrot": partial(_comfy_int8, per_channel=True, convrot=True, convrot_groupsize=16),
    "int8-convrot-header": partial(_comfy_int8, in_header=True, per_channel=True, convrot=True, convrot_groupsize=16),
    "int8-bitsandbytes": _bitsandbytes_8,
    **{f"gguf-{kind}": partial(_gguf, kind=kind) for kind in ("Q8_0", "Q5_1", "Q4_0")},
}
WIDENED = {
    "fp8-smoothed": _comfy_smoothed,
    "nvfp4-comfy": _comfy_nvfp4,
    "nvfp4-modelopt": _modelopt_nvfp4,
    "nf4": partial(_bitsandbytes_4, quant_type="nf4"),
    "nf4-nested": partial(_bitsandbytes_4, quant_type="nf4", compress_statistics=True),
    "fp4": partial(_bitsandbytes_4, quant_type="fp4"),
}
FORMATS = SMALL | WIDENED


def quantize(weights, *formats, prefix=""):
    """Every matrix that the formats can hold, in each of them by turns."""
    result, described = Quantized(), {}
    for index, (key, weight) in enumerate(weights.items()):
        layer = key.removesuffix(".weight")
        if layer == key or weight.ndim != 2 or weight.shape[1] % 32:
            result.tensors[prefix + key] = result.values[key] = weight
            continue
        encoded = FORMATS[formats[index % len(formats)]](weight.float())
        result.tensors |= {f"{prefix}{layer}.{name}": tensor for name, tensor in encoded.tensors.items()}
        result.values[key] = encoded.values.contiguous()
        described |= {layer: encoded.described} if encoded.described else {}
    if any(name.endswith("comfy-older") for name in formats):
        result.tensors[f"{prefix}scaled_fp8"] = torch.empty(0, dtype=FP8)
    if described:
        result.metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": described})
    return result


def weights_file(folder, component):
    (path,) = (folder / component).glob("*.safetensors")
    return path


def quantized_copies(folder, root, *formats, components=("transformer", "text_encoder")):
    """Two copies of a checkpoint: one that is quantized, and one with the values that it stands for."""
    quantized, truth = (shutil.copytree(folder, root / name) for name in ("quantized", "truth"))
    for component in components:
        path = weights_file(quantized, component)
        result = quantize(load_file(weights_file(folder, component)), *formats)
        path.unlink()
        result.save(path.with_suffix(""))
        save_file(result.values, weights_file(truth, component), {"format": "pt"})
    return quantized, truth
