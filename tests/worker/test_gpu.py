"""One CUDA device, and two for pools: `pytest -m gpu`. The layouts over NCCL are in the parallel matrix."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from impasto.accel.graphs import Graphs
from impasto.worker.warm_up import warm_up
from tests.support.checkpoints import MATRIX, NATIVE, VARIANTS
from tests.support.loras import random_lora, save_lora
from tests.support.quantized import quantized_copies
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart

pytestmark = pytest.mark.gpu(1)

CUDA = torch.device("cuda", 0)
STEADY = [family for family in MATRIX | NATIVE if family != "hunyuan-instruct"]  # it counts each expert's tokens


@pytest.fixture(autouse=True)
def _true_float32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def stock_on_gpu(folder, dtype):
    stock = Stock(folder, dtype)
    stock.pipe.to(CUDA)
    return stock


@pytest.mark.parametrize("family", MATRIX | VARIANTS)
def test_float32_gives_stocks_picture(family, checkpoint):
    requests, stock = mixed_requests(family), stock_on_gpu(checkpoint(family), torch.float32)
    for request, picture in zip(requests, Rank(checkpoint(family), device=CUDA).run(requests), strict=True):
        assert_same_picture(picture, stock.pixels(**request))


@pytest.mark.parametrize("family", NATIVE)
def test_the_families_that_diffusers_lacks_give_the_cpus_picture(family, checkpoint):
    request = mixed_requests(family)[1]
    assert_same_picture(*(Rank(checkpoint(family), device=device).one(**request) for device in (CUDA, None)))


@pytest.mark.parametrize("family", MATRIX)
def test_bfloat16_is_near_stocks_bfloat16(family, checkpoint):
    request, stock = plain_request(family), stock_on_gpu(checkpoint(family), torch.bfloat16)
    ours, expected = Rank(checkpoint(family), device=CUDA, dtype="bfloat16").one(**request), stock.pixels(**request)
    another = stock.pixels(**request | dict(seed=1))
    assert np.abs(ours.astype(int) - expected).mean() < 0.2 * np.abs(another.astype(int) - expected).mean()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["fp8-comfy", "fp8-blockwise", "int8-convrot", "gguf-Q4_0"])
def test_packed_weights_give_stocks_picture_of_their_values(name, compiled, checkpoint, tmp_path):
    folder, truth = quantized_copies(checkpoint("z-image"), tmp_path, name)
    rank, request = Rank(folder, compiled, CUDA), plain_request("z-image")
    assert_same_picture(rank.one(**request), stock_on_gpu(truth, torch.float32).pixels(**request))
    assert rank.compiler.enabled == compiled


@pytest.mark.parametrize("family", STEADY)
def test_a_step_never_waits_for_the_device(family, checkpoint):
    rank = Rank(checkpoint(family), device=CUDA, dtype="bfloat16")
    state = rank.state(**plain_request(family))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            rank.family.denoiser.advance(state, *rank.runner.denoising.predict([state]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.latents.isfinite().all()


@pytest.mark.parametrize("family", STEADY)
def test_graphs_change_no_pixel(family, checkpoint):
    rank, requests = Rank(checkpoint(family), device=CUDA, dtype="bfloat16"), mixed_requests(family)
    expected = rank.run(requests)
    rank.runner.denoising.forward = graphs = Graphs(rank.family.denoiser, most_tokens=10**6)
    graphs.serve(rank.mesh.sequence)
    for _ in range(2):
        for picture, reference in zip(rank.run(requests), expected, strict=True):
            np.testing.assert_array_equal(picture, reference)
    assert graphs.replays >= 5


@pytest.mark.parametrize("family", ["qwen-image", "flux1", "z-image", "wan21"])
def test_the_warm_up_compiles_for_every_shape(family, checkpoint):
    torch.compiler.reset()
    rank, stock = Rank(checkpoint(family), True, CUDA), stock_on_gpu(checkpoint(family), torch.float32)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for request in mixed_requests(family):
            assert_same_picture(rank.one(**request), stock.pixels(**request))
    assert rank.compiler.enabled


def test_a_requests_lora_gives_stocks_picture(checkpoint, tmp_path):
    """`make gpu-report` shows only that an adapter changes the picture, and not that it does so rightly."""
    folder = checkpoint("qwen-image")
    request = plain_request("qwen-image")
    stock = stock_on_gpu(folder, torch.float32)
    path = save_lora(random_lora(stock.pipe), tmp_path / "random.safetensors")
    plain = stock.pixels(**request)
    stock.pipe.load_lora_weights(tmp_path, weight_name=path.name)
    expected = stock.pixels(**request)
    assert levels_apart(plain, expected) > 5
    rank = Rank(folder, device=CUDA, lora_dir=tmp_path)
    assert_same_picture(rank.one(**request, lora={"name": path.name}), expected)


def test_the_step_cache_gives_the_cpus_picture(checkpoint):
    """With its default threshold, `make gpu-report` may see no step skipped."""
    folder = checkpoint("qwen-image")
    request = plain_request("qwen-image", num_inference_steps=9)
    skipping = dict(cache_backend="step_cache", cache_config=dict(threshold=100))
    expected = Rank(folder, **skipping).one(**request)
    assert levels_apart(Rank(folder).one(**request), expected) > 1
    assert_same_picture(Rank(folder, device=CUDA, **skipping).one(**request), expected)


def test_the_server_gives_stocks_picture(checkpoint):
    folder, request = checkpoint("qwen-image"), plain_request("qwen-image")
    with Server(folder, "--dtype=float32", "--enforce-eager", env={"NVIDIA_TF32_OVERRIDE": "0"}) as server:
        answer = server.generate(**request).raise_for_status().json()
        assert "cuda" in server.log
    expected = stock_on_gpu(folder, torch.float32).pixels(**request)
    assert_same_picture(decode_picture(answer["data"][0]["b64_json"]), expected)


POOLS = pytest.param(["--encoder-devices=1", "--decoder-devices=1"], marks=pytest.mark.gpu(2), id="pools")


@pytest.mark.parametrize("flags", [pytest.param([], id="lanes"), POOLS])
def test_stages_that_work_side_by_side_give_stocks_pictures(flags, checkpoint):
    """Two jobs at a time out of twelve, so that some are encoded and decoded during the others' steps and captures."""
    folder = checkpoint("qwen-image")
    requests = [plain_request("qwen-image") | dict(prompt="a cat " * (seed + 1), seed=seed) for seed in range(12)]
    server = Server(folder, "--dtype=float32", "--max-num-seqs=2", *flags, env={"NVIDIA_TF32_OVERRIDE": "0"})
    with server, ThreadPoolExecutor(len(requests)) as clients:
        answers = list(clients.map(lambda request: server.generate(**request).raise_for_status().json(), requests))
        assert "Cannot capture" not in server.log
    stock = stock_on_gpu(folder, torch.float32)
    for request, answer in zip(requests, answers, strict=True):
        assert_same_picture(decode_picture(answer["data"][0]["b64_json"]), stock.pixels(**request))
