"""A stock pipeline's repeated blocks are compiled before it is ready, and no failure of that loses a request."""

import pytest
import torch
from torch import nn

from impasto.accel.block_compiler import BlockCompiler
from tests.stock.test_makers import add_to_weights
from tests.support.loras import random_lora, save_lora
from tests.support.other_pipelines import OTHERS, stock_pixels
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture


def fallbacks(server):
    lines = [line.split() for line in server.http.get("/metrics").text.splitlines()]
    counts = {
        name.split('"')[1]: float(count) for name, count, *_ in lines if name.startswith("impasto:fallbacks_total")
    }
    return {reason for reason, count in counts.items() if count}


def picture(server, **request):
    return decode_picture(server.generate(prompt="a cat", seed=0, **request).json()["data"][0]["b64_json"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("sdxl", []), ("chroma", ["--enable-layerwise-offload"]), ("ernie-modular", [])], ids=str
)
def test_the_warm_ups_graphs_serve_every_size_and_an_adapter_runs_eagerly(name, flags, other, tmp_path):
    pipe = Stock(other(name)).pipe
    adapter = random_lora(pipe, ("unet" if name == "sdxl" else "transformer",))
    save_lora(adapter, tmp_path / "ink.safetensors")
    request = OTHERS[name].request
    with Server(other(name), "--dtype=float32", "--lora-dir", tmp_path, *flags) as server:
        for changed in (request, request | dict(width=80, height=112, guidance_scale=1.0)):
            assert_same_picture(picture(server, **changed), stock_pixels(pipe, **changed))
        assert fallbacks(server) == set(), server.log
        add_to_weights(pipe, adapter, 1.0)
        assert_same_picture(picture(server, **request, lora="ink"), stock_pixels(pipe, **request))
        assert fallbacks(server) == {"lora"}  # which is counted only where blocks are compiled


@pytest.mark.slow
def test_with_no_compiler_it_starts_and_runs_eagerly(other, tmp_path):
    environment = dict(CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    request = OTHERS["sdxl"].request
    with Server(other("sdxl"), "--dtype=float32", env=environment, cold=True) as server:
        assert_same_picture(picture(server, **request), stock_pixels(Stock(other("sdxl")).pipe, **request))
        assert fallbacks(server) == {"compile_error"}
        assert "Cannot compile BasicTransformerBlock" in server.log


class Uncompilable(nn.Module):
    def forward(self, features):
        torch._dynamo.graph_break()
        return features @ features


def test_a_block_that_cannot_be_compiled_runs_eagerly_and_bad_inputs_are_not_the_compilers_fault(monkeypatch):
    monkeypatch.setattr("impasto.torch_private.keep_sizes_apart", lambda: None)  # which would outlast the test
    monkeypatch.setattr("impasto.torch_private.set_recompile_limit", lambda _: None)
    compiler, block = BlockCompiler(enabled=True), Uncompilable()
    compiler.attach(block)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        block(torch.ones(2, 3))
    assert compiler.fallbacks.take() == {}
    assert [block(torch.ones(2, 2)).sum() for _ in range(2)] == [8, 8]
    assert compiler.fallbacks.take() == {"compile_error": 1}
    compiler.end_warm_up()
    assert not compiler.enabled
