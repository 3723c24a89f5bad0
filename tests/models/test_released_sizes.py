"""Released sizes on 8 fake CUDA ranks: evidence of shapes, dtypes, placement and weight bytes, and of nothing else.

A fake tensor has no values, so a step that waited for one would fail here.
"""

from functools import cache, partial
from itertools import cycle, product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.random_stock import RandomStock, random_pipeline
from benchmarks.released import REQUESTS
from impasto.parallel import mesh
from impasto.parallel.group import Group, SequenceGroup
from tests.support.rank import Rank
from tests.support.released import RELEASED, FakeCuda, silence_streams, write_released
from tests.support.requests import plain_request
from tests.support.selection import slow_except
from tests.support.stock import Stock, assert_same_picture
from tests.support.world import World

# A fake tensor has no storage to move.
FAKE = dict(dtype="auto", diffusion_load_format="dummy", offload_modulation=False)
LAYOUTS = {
    "tensor": dict(tensor_parallel_size=8, vae_patch_parallel_size=8, vae_parallel_mode="spatial_shard_height"),
    "sequence": dict(ulysses_degree=2, ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=8),
    "hsdp": dict(ulysses_degree=8, use_hsdp=True),
}


def join_fake_world(rank_index):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank_index, world_size=8)
    mesh._over_gloo = lambda size: Group(size, rank_index, dist.new_group())  # real gloo would look for real peers


def look(pixels, grid_thw):
    """In place of transformers' vision tower, which reads its grid's values, and a fake tensor has none."""
    assert pixels.is_cuda and grid_thw.is_cuda
    return SimpleNamespace(pooler_output=pixels.new_empty(len(pixels) // 4, 3584))


def read_without_looking(model, input_ids, **_):
    """In place of Qwen3-VL's forward, which finds its pictures' places by the tokens' values."""
    return model.language_model(input_ids=input_ids, use_cache=False)


def one_step(folder, request, layout, rank_index):
    join_fake_world(rank_index)
    device = torch.device("cuda", 0)
    silence_streams()
    with FakeCuda() as cuda:
        rank = Rank(folder, device=device, **FAKE, **layout)
        for module in rank.family.modules():
            if getattr(module, "visual", None):
                module.visual.forward = look
                if type(module).__name__ == "Qwen3VLModel":
                    module.forward = partial(read_without_looking, module)
        job = rank.job("only", "a cat", 0, **request)
        state = rank.prepared(job)
        uploads, cuda.waits = cuda.uploads, []
        predictions = rank.runner.denoising.predict([state])
        assert cuda.uploads == uploads, "a CUDA graph cannot replay a copy from the host"
        for _ in range(3):  # a multistep scheduler reaches its full order
            rank.family.denoiser.advance(state, *predictions)
        assert cuda.waits == []
        if state.latents.ndim == 5:  # Wan's VAE treats every later frame as it treats the second
            state.latents = state.latents[:, :, :2]
        pixels = rank.family.decoder.decode(job.settings, rank.family.denoiser.denoised(state))
    assert {weight.device for weight in rank.family.parameters()} == {state.latents.device, pixels.device} == {device}
    assert rank.family.dtype == torch.bfloat16
    assert pixels.shape[-2:] == (request["height"], request["width"])


def count_graphs(folder, sides, request):
    """Dynamo traces the blocks, whole or not at all; no kernel is built."""
    silence_streams()
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    with FakeCuda():
        rank = Rank(folder, True, torch.device("cuda", 0), **FAKE)
        on_grid = [side - side % rank.model.token_side for side in sides]
        jobs = [rank.job("only", "a cat", 0, height=side, width=side, **request) for side in on_grid]
        counts = []
        with torch.compiler.set_stance(force_backend="eager"):
            batches = [rank.family.denoiser.branches(rank.prepared(job)) for job in jobs]
            for rows in (*batches, [row for batch in batches for row in batch]):
                rank.family.denoiser(rows, SequenceGroup())
                counts.append(counters["stats"]["unique_graphs"])
    assert rank.compiler.enabled
    assert rank.compiler.fallbacks.take() == {}
    return counts


def weight_bytes(folder, layout):
    join_fake_world(0)  # which has the most heads
    rank = Rank(folder, device=torch.device("meta"), dtype="bfloat16", diffusion_load_format="dummy", **layout)
    return rank.runner.weight_bytes()


@pytest.fixture(scope="module")
def released(checkpoint, tmp_path_factory):
    return cache(
        lambda family, shallow: write_released(
            family, checkpoint(family), tmp_path_factory.mktemp("full") / "m", shallow
        )
    )


@pytest.fixture(scope="module")
def process():
    yield (world := World(1))
    world.close()


# Each family under one layout, in turn; the two that stretch the code most, under all.
RUNS = sorted({*zip(RELEASED, cycle(LAYOUTS)), *product(["qwen-image", "wan22"], LAYOUTS), ("ltx2", "tensor")})


@pytest.mark.parametrize(("family", "layout"), slow_except(RUNS, ("qwen-image", "tensor")))
def test_a_full_sized_request_runs_at_released_widths(family, layout, released, process):
    request = RELEASED[family][1] | {name: plain_request(family).get(name, [])[:1] for name in ("pictures", "voices")}
    recipe = dict(model_class_name="LTX2DistilledTwoStagePipeline") if request.get("two_stage") else {}
    process.run(one_step, released(family, True), request, LAYOUTS[layout] | recipe, 7 if layout == "sequence" else 0)


@pytest.mark.parametrize("family", REQUESTS)
@pytest.mark.slow
def test_at_released_widths_no_graph_breaks_and_no_size_compiles_again(family, released, process):
    needs = {name: value for name, value in RELEASED[family][1].items() if name == "text_encoder_out_layers"}
    if family == "flux1-fill":
        needs = {name: plain_request(family)[name] for name in ("pictures", "mask")}
    if family == "ltx25":
        needs = dict(num_frames=121)  # which its duration head would read off a tensor
    ((first, *later),) = process.run(count_graphs, released(family, True), [1024, 512, 1328], needs)
    assert later == [first] * 3
    assert first >= 2


@pytest.mark.parametrize("family", RELEASED)
@pytest.mark.slow
def test_at_released_depths_a_rank_holds_its_share(family, released, process):
    sharded = ["tensor", "hsdp"] if family in ("qwen-image", "z-image", "wan21", "ltx2") else ["tensor"]
    layouts = [{}, *(LAYOUTS[name] for name in sharded)]
    whole, *shares = (process.run(weight_bytes, released(family, False), layout)[0] for layout in layouts)
    assert whole > 10e9
    assert max(shares) <= (1 / 8 + 0.1) * whole


@pytest.mark.parametrize("axis", ["tensor_parallel_size", "ulysses_degree"])
@pytest.mark.slow
def test_hunyuans_eighty_billion_weights_fit_eight_cards_by_their_experts(axis, released, process):
    (held,) = process.run(weight_bytes, released("hunyuan", False), {axis: 8, "enable_expert_parallel": True})
    experts = 32 * 64 * 3 * 4096 * 3072 * 2
    assert experts / 8 < held < experts / 8 + 15e9


@pytest.mark.parametrize("family", slow_except(REQUESTS, "z-image"))
def test_the_benchmarks_stock_pipeline_has_our_random_weights(family, checkpoint):
    changes = dict(pictures=[]) if family == "minimax-h3" else {}  # stock has the keyframes among its latents
    request, stock = plain_request(family, **changes), Stock(checkpoint(family))
    stock.pipe = random_pipeline(checkpoint(family), torch.float32, torch.device("cpu"))
    ours = Rank(checkpoint(family), diffusion_load_format="dummy").one(**request, decode=False)
    torch.testing.assert_close(ours, stock.latents(**request), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", REQUESTS)
@pytest.mark.slow
def test_a_benchmarks_request_means_the_same_to_both_contenders(family, checkpoint):
    small = {name: value for name, value in plain_request(family).items() if name in ("height", "width", "num_frames")}
    body = REQUESTS[family] | small | dict(prompt="a cat", seed=1, num_inference_steps=2)
    expected = RandomStock(checkpoint(family)).generate(**body).pixels
    pictures = [body.pop("image")] if "image" in body else []
    ours = Rank(checkpoint(family), diffusion_load_format="dummy").one(**body, pictures=pictures)
    assert_same_picture(ours, expected)
