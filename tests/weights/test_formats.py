"""One matrix in each quantized format: any slice of it has the values that the format's own library gives."""

import json
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from impasto.errors import CheckpointError
from impasto.weights.formats import stored_weights
from impasto.weights.packed import Cast, join
from impasto.weights.reader import attach
from impasto.weights.stored import Rows, slices_of
from tests.support.quantized import FORMATS, FP8, SMALL, Blocks, json_tensor, quantize, save_gguf

SHAPE = (136, 288)  # no multiple of a tile of 128, and its rows are no multiple of 16
CPU = torch.device("cpu")


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def product(parts, features):
    return torch.cat([part.inputs(features) @ part.matrix(torch.float32).T for part in join(parts, CPU)], dim=1)


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    @cache
    def write(name):
        weight = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, SHAPE[1])
        written = quantize({"layer.weight": weight / 8}, name)
        stored = stored_weights([written.save(tmp_path_factory.mktemp(name) / "model")])
        assert stored.keys() - {"scaled_fp8"} == {"layer.weight"}
        return stored["layer.weight"].with_shape(SHAPE), written.values["layer.weight"]

    return write


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=12)
@given(rows=spans(SHAPE[0]), columns=spans(SHAPE[1]), step=st.integers(1, 2))
def test_any_slice_has_the_librarys_values(name, matrix, rows, columns, step):
    stored, values = matrix(name)
    index = rows[::step], columns
    expected = values[slices_of(index)]
    assert_close(stored.read(index).float(), expected)
    assert stored.can_pack == (name in SMALL)
    if stored.can_pack:
        features = torch.randn(3, len(columns), generator=torch.Generator().manual_seed(1))
        assert_close(product(stored.pack(*index), features), features @ expected.T)


@given(runs=st.lists(spans(SHAPE[0]), min_size=1, max_size=4), data=st.data())
def test_scales_follow_their_rows_when_a_fused_layer_is_cut_and_reordered(matrix, runs, data):
    stored, values = matrix("fp8-blockwise")
    rearranged, expected = Rows.of(stored, tuple(runs)), torch.cat([values[run.start : run.stop] for run in runs])
    index = data.draw(spans(len(expected))), range(SHAPE[1])
    assert_close(rearranged.read(index), expected[slices_of(index)])
    assert_close(product(rearranged.pack(*index), torch.eye(SHAPE[1])).T, expected[slices_of(index)])


def test_convrot_takes_groups_of_256_unless_the_file_says_otherwise(tmp_path):
    from comfy_kitchen.tensor import TensorWiseINT8Layout as Int8

    weight = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    codes, parameters = Int8.quantize(weight, per_channel=True, convrot=True)
    tensors = {"a.weight": codes, "a.weight_scale": parameters.scale, "a.comfy_quant": json_tensor({"convrot": True})}
    save_file(tensors, file := tmp_path / "model.safetensors")
    assert_close(stored_weights([file])["a.weight"].read((range(8), range(512))), Int8.dequantize(codes, parameters))


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ2_XXS"]
)
def test_ggufs_other_types_have_its_librarys_values(kind, tmp_path):
    """The library cannot write most of them, so the blocks are random bytes. Some scales are then not finite."""
    kind = gguf.GGMLQuantizationType[kind]
    width, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (16, 768 // width * size), dtype=np.uint8)
    stored = stored_weights([save_gguf({"a.weight": Blocks(data, kind)}, tmp_path / "a.gguf", "flux")])["a.weight"]
    index = range(2, 15), range(300, 700)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(data, kind))[slices_of(index)]
        results = [stored.read(index)]
    assert stored.can_pack == (kind.name not in ("IQ3_S", "IQ2_XXS"))
    results += [part.values(torch.float32) for part in stored.pack(*index)] if stored.can_pack else []
    for values in results:
        torch.testing.assert_close(values, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_compiled_code_widens_every_finite_fp8_code_as_torch_does(dtype):
    codes = torch.arange(256).to(torch.uint8).view(FP8)
    codes = codes[codes.float().isfinite()].view(2, -1)
    traced = torch.compile(Cast(codes).matrix, backend="eager", fullgraph=True)
    assert torch.equal(traced(dtype), codes.to(dtype))


def layer_with(weight=None, **tensors):
    weight = torch.zeros(32, 32, dtype=FP8) if weight is None else weight
    return {"0.weight": weight} | {f"0.{name}": tensor for name, tensor in tensors.items()}


INT8, ONE = torch.zeros(32, 32, dtype=torch.int8), torch.tensor(1.0)


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({"0.qweight": INT8, "0.wscales": ONE}, None, "Nunchaku"),
        (layer_with(), {"quant_method": "nunchaku_lite"}, "Nunchaku"),
        (layer_with(), {"quant_method": "sdnq"}, "'sdnq'"),
        (layer_with(), {"quant_method": "modelopt", "swap_weight_nibbles": True}, "swap_weight_nibbles"),
        (layer_with(), {"quant_method": "modelopt"}, "no weight_scale"),
        (layer_with(torch.full((32, 32), 448.0).to(FP8)) | {"scaled_fp8": ONE}, None, "no weight_scale"),
        (layer_with(torch.linspace(-448, 448, 1024).view(32, 32).to(FP8)), None, "no weight_scale"),
        (layer_with(INT8), None, "unscaled I8"),
        (layer_with(weight_scale=ONE, comfy_quant=json_tensor({"format": "mxfp8"})), None, "'mxfp8'"),
        (layer_with(INT8, weight_scale=ONE, comfy_quant=json_tensor({"format": "convrot_w4a4"})), None, "convrot_w4a4"),
        (layer_with(INT8, weight_scale=ONE, comfy_quant=json_tensor({"shuffled": True})), None, "'shuffled'"),
        (layer_with(INT8, weight_scale=ONE, comfy_quant=json_tensor({"convrot": True})), None, "group of 256"),
        (layer_with(INT8, weight_scale=ONE, weight_zero_point=ONE.clone()), None, "asymmetric"),
        (layer_with(weight_scale=torch.ones(32, 1, dtype=torch.uint8)), None, "MXFP8"),
        (layer_with(weight_scale=torch.ones(5, 7)), None, r"scales of shape \[5, 7\]"),
        (layer_with(weight_scale=ONE, comfy_quant=torch.ones(4, dtype=torch.uint8)), None, "is damaged"),
        (layer_with(weight_scale=ONE, scale_weight=ONE.clone()), None, "'0.scale_weight'"),
        (layer_with(scale=ONE), None, "'0.scale'"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tensors, config, named, tmp_path):
    save_file(tensors, file := tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=named):
        attach(nn.Sequential(nn.Linear(32, 32, bias=False)), stored_weights([file], config), lambda _: torch.float32)


@pytest.mark.parametrize("name", ["fp8-bfl", "gguf-Q8_0"])
def test_a_file_with_no_suffix_is_told_by_its_content(name, tmp_path):
    written = quantize({"a.weight": torch.linspace(-1, 1, 64).view(2, 32)}, name)
    blob = written.save(tmp_path / "model").rename(tmp_path / "0a1b2c")
    assert_close(stored_weights([blob])["a.weight"].read((range(2), range(32))), written.values["a.weight"])


def test_a_git_lfs_pointer_is_named(tmp_path):
    (file := tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        stored_weights([file])


def test_an_int8_layer_that_the_header_leaves_out_is_refused_since_it_may_be_rotated(tmp_path):
    layers = {"layers": {"another.name": {"format": "int8_tensorwise", "convrot": True}}}
    file = tmp_path / "model.safetensors"
    save_file(layer_with(INT8, weight_scale=ONE), file, {"_quantization_metadata": json.dumps(layers)})
    with pytest.raises(CheckpointError, match="leaves it out"):
        stored_weights([file])
