import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization.quantize_.workflows.int8 import int8_tensor

from impasto.accel.compiler import Compiler
from impasto.accel.parking import held_bytes
from impasto.accel.quantization import quantize
from impasto.worker.warm_up import warm_up
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow_except

DEVICES = [("cpu", "float32"), pytest.param("cuda:0", "bfloat16", marks=pytest.mark.gpu(1))]


def distance(picture, reference):
    return np.abs(picture.astype(int) - reference).mean()


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize(
    "family", slow_except(["qwen-image", "flux1", "z-image", "wan21", "ltx2", "dreamid"], "z-image")
)
def test_the_blocks_shrink_and_the_picture_stays_near(family, method, device, dtype, checkpoint):
    whole, small = (
        Rank(checkpoint(family), device=torch.device(device), dtype=dtype, quantization=each) for each in (None, method)
    )
    sizes = [held_bytes(rank.family.denoiser.networks[0].blocks.parameters()) for rank in (whole, small)]
    assert sizes[1] < 0.7 * sizes[0]
    request = plain_request(family)
    expected, another = whole.one(**request), whole.one(**request | dict(seed=1))
    assert 0 < distance(small.one(**request), expected) < 0.4 * distance(another, expected)
    assert len(small.run(mixed_requests(family))) == 4


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.slow
def test_quantized_blocks_compile_for_every_shape(method, device, dtype, checkpoint):
    torch.compiler.reset()
    settings = dict(device=torch.device(device), dtype=dtype, quantization=method)
    eager = Rank(checkpoint("qwen-image"), **settings)
    compiled = Rank(checkpoint("qwen-image"), compiled=True, enable_layerwise_offload=True, **settings)
    warm_up(compiled.runner, compiled.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for request in mixed_requests("qwen-image"):
            expected, another = eager.one(**request), eager.one(**request | dict(seed=1))
            assert distance(compiled.one(**request), expected) < 0.4 * distance(another, expected)
    assert compiled.compiler.enabled


def quantized_layer(method, device):
    """Its weights stay on the CPU, and its first output has none."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(32, 16)).requires_grad_(False)
    block[0].weight[0] = 0
    quantize(block, method, torch.device(device), torch.float32)
    return block[0]


@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_an_output_whose_weights_are_zero_is_its_bias(method):
    layer = quantized_layer(method, "cpu")
    assert torch.equal(layer(torch.randn(3, 32))[:, 0], layer.bias[0].expand(3))


@pytest.mark.parametrize("shape", [(1, 32), (6, 32), (2, 3, 32), (40, 32)])
def test_int8_for_cuda_multiplies_more_than_sixteen_rows(shape, monkeypatch):
    features = torch.randn(shape)
    expected = quantized_layer("int8", "cpu")(features)
    rows, multiply = [], int8_tensor.int_scaled_matmul
    monkeypatch.setattr(int8_tensor, "int_scaled_matmul", lambda *args: rows.append(len(args[0])) or multiply(*args))
    assert torch.equal(quantized_layer("int8", "cuda")(features), expected)
    assert min(rows) > 16


@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 32), (24, 32), (32, 24), (7, 5)])
def test_a_layer_of_any_widths_is_quantized(inputs, outputs, method, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(inputs, outputs)).requires_grad_(False)
    features = torch.randn(2, 3, inputs)
    expected = block(features)
    quantize(block, method, torch.device(device), torch.float32)
    stored = block[0].weight.qdata
    assert stored.itemsize == 1 and all(width % 16 == 0 for width in stored.shape)
    result = block(features)
    assert result.is_contiguous()
    torch.testing.assert_close(result, expected, atol=0.08, rtol=0)
    assert block(features[:0]).shape == (0, 3, outputs)


@pytest.mark.slow
def test_a_padded_layer_compiles_for_every_length():
    block = nn.Sequential(nn.Linear(24, 7)).requires_grad_(False)
    quantize(block, "int8", torch.device("cuda"), torch.float32)
    compiler = Compiler(enabled=True)
    for stance, length in (("default", 5), ("fail_on_recompile", 9)):
        features = torch.randn(length, 24)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiler.run(block, features), block(features), atol=0.02, rtol=0)
    assert compiler.enabled


def layers_left_and_picture(folder, compiled, layout):
    rank = Rank(folder, compiled, quantization="int8", **layout)
    blocks = rank.family.denoiser.networks[0].blocks
    weights = [layer.weight for layer in blocks.modules() if isinstance(layer, nn.Linear)]
    with torch.compiler.set_stance(force_backend="eager"):  # traced whole, but three ranks build no kernels
        picture = rank.one(**plain_request("z-image"))
    assert rank.compiler.enabled == compiled
    return sum(not hasattr(weight, "qdata") for weight in weights), picture


@pytest.mark.parametrize("compiled", slow_except([False, True], False))
def test_uneven_tensor_ranks_quantize_every_layer(compiled, checkpoint, world):
    results = world(3).run(layers_left_and_picture, checkpoint("z-image"), compiled, dict(tensor_parallel_size=3))
    assert [left for left, _ in results] == [0, 0, 0]
    whole = Rank(checkpoint("z-image"))
    request = plain_request("z-image")
    expected, another = whole.one(**request), whole.one(**request | dict(seed=1))
    assert distance(results[0][1], expected) < 0.4 * distance(another, expected)
