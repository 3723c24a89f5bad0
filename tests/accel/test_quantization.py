import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization.quantize_.workflows.int8 import int8_tensor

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
