"""Expert parallelism on real ranks, against transformers' experts."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from transformers.models.hunyuan_v1_moe import modeling_hunyuan_v1_moe as stock

from impasto import DiffusionParallelConfig, Omni, OmniDiffusionSamplingParams
from impasto.errors import ConfigError
from impasto.parallel.experts import Experts
from impasto.weights.formats import stored_weights
from impasto.weights.reader import attach, fill
from tests.support.rank import Rank, mesh_for
from tests.support.requests import plain_request
from tests.support.routing import without_near_ties
from tests.support.selection import slow
from tests.support.stock import assert_same_picture


def stock_experts(count, width, hidden):
    config = stock.HunYuanMoEV1Config(
        hidden_size=width, intermediate_size=hidden, num_experts=count, experts_implementation="eager"
    )
    experts, generator = stock.HunYuanMoEV1Experts(config), torch.Generator().manual_seed(count)
    for weight in experts.parameters():
        weight.data.normal_(0, weight.shape[2] ** -0.5, generator=generator)
    return experts


def our_experts(reference, mesh, folder):
    count, width, hidden = reference.down_proj.shape
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    layers = nn.ModuleList(nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for _ in range(count))
    weights = {
        f"{expert}.{at}.weight": weight.clone()
        for expert in range(count)
        for at, weight in enumerate([*reference.gate_up_proj[expert].chunk(2), reference.down_proj[expert]])
    }
    save_file(weights, file := folder / f"{dist.get_rank()}.safetensors")
    attach(layers, stored_weights([file]), lambda _: torch.float32)
    fill(experts := Experts([tuple(each) for each in layers], mesh), torch.device("cpu"))
    return experts


def compare(layout, folder):
    """Rows of a batch differ among the ranks, but for those of one tensor group."""
    mesh = mesh_for(DiffusionParallelConfig(**layout, enable_expert_parallel=True), "cpu", dist.group.WORLD)
    for seed in range(40):
        shared, own = (
            torch.Generator().manual_seed(100 * seed + each) for each in (99, mesh.world.index // mesh.tensor.size)
        )
        count = int(torch.randint(1, 10, (), generator=shared))  # perhaps fewer than the ranks
        reference = stock_experts(count, *[(16, 24), (6, 10)][seed % 2])  # the second is too odd for a grouped kernel
        experts = our_experts(reference, mesh, folder)
        assert experts.inputs.numel() + experts.outputs.numel() == len(experts.own) * 3 * reference.down_proj[0].numel()
        for everywhere, generator in ((False, own), (True, shared)):
            length = [0, 1, 2, 17][int(torch.randint(4, (), generator=generator))]
            tokens = torch.randn(length, reference.hidden_dim, generator=generator)
            bias = torch.arange(count) * 100.0 * (seed % 3 == 0)  # then the first ranks get no tokens
            scores, choices = (torch.randn(length, count, generator=generator) + bias).topk(min(count, 1 + seed % 4))
            weights = scores.sin().softmax(1)
            ours = experts(tokens, choices, weights, everywhere)
            torch.testing.assert_close(ours, reference(tokens, choices, weights), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, dict(tensor_parallel_size=2)),
        slow(3, dict(data_parallel_size=3)),
        slow(4, dict(ulysses_degree=2, cfg_parallel_size=2)),
        (4, dict(ring_degree=2, tensor_parallel_size=2)),
    ],
)
def test_any_routing_of_any_tokens_gives_stocks_result(size, layout, world, tmp_path):
    world(size).run(compare, layout, tmp_path)


def held_and_sent(folder, layout):
    rank = Rank(folder, **layout)
    held = sum(weight.nbytes for name, weight in rank.family.named_parameters() if ".experts." in name)
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        rank.one(**plain_request("hunyuan", num_inference_steps=1), decode=False)
    of_experts = [call.args[1] for call in all_to_all.call_args_list if "async_op" not in call.kwargs]  # not Ulysses'
    return SimpleNamespace(held=held, sent=[len(rows) for rows in of_experts if rows.ndim == 2])


@pytest.mark.parametrize("axis", ["tensor_parallel_size", "data_parallel_size"])
@pytest.mark.parametrize(("size", "experts"), [(2, [4, 3]), (4, [2, 2, 2, 1])])
def test_a_rank_holds_only_its_experts_and_no_token_is_dropped(axis, size, experts, world, checkpoint):
    ranks = world(size).run(held_and_sent, checkpoint("hunyuan"), {axis: size, "enable_expert_parallel": True})
    layers, one_expert = 2, 3 * 64 * 32 * 4
    assert [rank.held for rank in ranks] == [layers * count * one_expert for count in experts]
    branches, tokens, choices = 2, 12 * 20, 3
    out_and_back = [sum(counts) for counts in zip(*(rank.sent for rank in ranks), strict=True)]
    assert out_and_back == [branches * tokens * choices] * 2 * layers


def six_pictures(folder, **settings):
    return Rank(folder, **settings).run([plain_request("hunyuan", seed=seed) for seed in range(6)])


@pytest.mark.slow
def test_bfloat16_loses_no_more_with_the_experts_shared_out(checkpoint, world):
    folder, layout = checkpoint("hunyuan"), dict(tensor_parallel_size=2, enable_expert_parallel=True)
    exact, alone = (np.array(six_pictures(folder, dtype=dtype), float) for dtype in ("float32", "bfloat16"))
    by_rank = world(2).run(six_pictures, folder, dtype="bfloat16", **layout)
    shared = [picture for each in zip(*by_rank, strict=True) for picture in each if picture is not None]
    assert np.abs(shared - exact).mean() < 1.5 * np.abs(alone - exact).mean()


def test_a_near_tie_between_experts_is_no_reference(checkpoint):
    rank = Rank(checkpoint("hunyuan"))
    with pytest.raises(AssertionError, match="another seed"), without_near_ties(rank):
        rank.one(**plain_request("hunyuan", seed=0))  # one token's margin is 1e-6


@pytest.mark.slow
def test_the_guides_snippet(checkpoint):
    request, alone = plain_request("hunyuan", seed=1), Rank(checkpoint("hunyuan"))
    with without_near_ties(alone):
        expected = alone.one(**request)
    omni = Omni(
        model=checkpoint("hunyuan"),
        parallel_config=DiffusionParallelConfig(tensor_parallel_size=2, enable_expert_parallel=True),
        dtype="float32",
    )
    with omni:
        outputs = omni.generate(
            "A brown and white dog is running on the grass",
            OmniDiffusionSamplingParams(num_inference_steps=50, width=1024, height=1024),
        )
        assert outputs[0].images[0].size == (64, 64)  # this checkpoint's square
        (again,) = omni.generate(**request)
    assert_same_picture(again.images[0], expected)


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("hunyuan", {}, "they use 1. Raise tensor_parallel_size"),
        ("hunyuan", dict(use_hsdp=True, ulysses_degree=2), "use_hsdp cannot be combined with enable_expert_parallel"),
        ("qwen-image", dict(tensor_parallel_size=2), "needs a model with experts, and Qwen-Image has none"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(family, layout, message, checkpoint):
    with pytest.raises(ConfigError, match=message):
        Omni(checkpoint(family), enable_expert_parallel=True, **layout)
