"""Every family under every method and every legal pair, on real ranks, against one rank.

The requests mostly have 1 to 48 tokens and the models 4 or 6 heads, so most degrees divide neither.
`make test` runs the cases in QUICK, on two of the requests. `make test-all` adds the whole matrix.
"""

from contextlib import nullcontext
from functools import cache
from itertools import combinations, cycle

import numpy as np
import pytest

from impasto import DiffusionParallelConfig
from impasto.catalog.registry import installed
from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.routing import without_near_ties
from tests.support.selection import slow_except
from tests.support.stock import assert_same_picture

AXES = ["ulysses_degree", "ring_degree", "cfg_parallel_size", "tensor_parallel_size"]
LAYOUTS = [
    *({axis: degree} for axis in AXES for degree in (2, 3, 4)),
    *(dict(use_hsdp=True, hsdp_shard_size=degree) for degree in (2, 3, 4)),
    *(dict(ulysses_degree=degree, vae_patch_parallel_size=degree) for degree in (2, 3, 4)),
    *(dict.fromkeys(pair, 2) for pair in combinations(AXES, 2)),
    *({axis: 2, "vae_patch_parallel_size": 2} for axis in AXES[1:]),
    *({axis: 2, "use_hsdp": True} for axis in AXES[:3]),
    dict(use_hsdp=True, ulysses_degree=4),
    dict(use_hsdp=True, hsdp_shard_size=2, vae_patch_parallel_size=2),
    dict(use_hsdp=True, hsdp_shard_size=2, hsdp_replicate_size=2),
    dict(use_hsdp=True, hsdp_replicate_size=2, ulysses_degree=2, cfg_parallel_size=2),
    dict(ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=3, text_encoder_tp_size=2),
]
# Seven experts, so no degree divides them.
WITH_EXPERTS = [
    *({axis: degree} for axis in (*AXES, "data_parallel_size") for degree in (2, 3)),
    *(dict.fromkeys(pair, 2) for pair in combinations((*AXES, "data_parallel_size"), 2)),
]
EXTRA = [
    ("qwen-image", dict(ulysses_degree=2, tensor_parallel_size=3)),  # 4 heads on 6 ranks
    *(("hunyuan-instruct", dict(layout, enable_expert_parallel=True)) for layout in WITH_EXPERTS),
    *((family, dict(data_parallel_size=2, tensor_parallel_size=2)) for family in ("qwen-image", "wan22", *NATIVE)),
    ("omnigen2", dict(tensor_parallel_size=6)),  # 14 query heads over 7 key heads
    *((variant, dict(ulysses_degree=2, tensor_parallel_size=2)) for variant in ("wan22-5b", "wan22-i2v", "ltx23")),
    *((variant, dict(ring_degree=3, use_hsdp=True)) for variant in ("wan22-5b", "wan22-i2v", "ltx23")),
]

METHODS = {
    "ulysses": dict(ulysses_degree=2),
    "ring": dict(ring_degree=2),
    "cfg": dict(cfg_parallel_size=2),
    "tensor": dict(tensor_parallel_size=2),
    "hsdp": dict(use_hsdp=True),
    "vae": dict(vae_patch_parallel_size=2),
    "experts": dict(enable_expert_parallel=True),
}
# Two layouts of four ranks hold all methods but the experts'. The families take the three ways to do that in turn.
HALVES = [
    (("ulysses", "ring", "hsdp"), ("cfg", "tensor", "vae")),
    (("ulysses", "cfg", "hsdp", "vae"), ("ring", "tensor")),
    (("ring", "cfg", "hsdp", "vae"), ("ulysses", "tensor")),
]
QUICK = [
    *((family, methods) for family, halves in zip(MATRIX | NATIVE, cycle(HALVES)) for methods in halves),
    ("hunyuan-instruct", ("experts", "ulysses", "tensor", "vae")),
    ("hunyuan-instruct", ("experts", "ring", "cfg")),
]


def layout_of(methods):
    return {key: value for method in methods for key, value in METHODS[method].items()}


def name_of(layout):
    return "-".join(f"{key.removesuffix('_size')}={value}" for key, value in layout.items())


def quick_cases():
    """xdist hands out a group at a time, and a family's cases share its reference."""
    for family, methods in QUICK:
        name = "-".join([family, *methods])
        yield pytest.param(family, layout_of(methods), id=name, marks=pytest.mark.xdist_group(family))


def all_cases():
    """Grouped by layout, since a layout's cases share its mesh."""
    for family, layout in [*((family, layout) for layout in LAYOUTS for family in MATRIX | NATIVE), *EXTRA]:
        size = DiffusionParallelConfig(**layout).world_size
        name, group = f"{family}-{name_of(layout)}", pytest.mark.xdist_group(name_of(layout))
        yield pytest.param(family, layout, size, "gloo", id=name, marks=group)
        yield pytest.param(family, layout, size, "nccl", id=f"{name}-nccl", marks=[group, pytest.mark.gpu(size)])


def generate(folder, family, layout, quick=False):
    """The first step has one guided request, the last ones have one token, and those between have a mixed batch."""
    rank, requests, join_at = Rank(folder, **layout), mixed_requests(family), (0, 1, 1, 2)
    if quick:
        requests, join_at = [requests[0], requests[-1]], (0, 1)
    with nullcontext() if layout else without_near_ties(rank):
        return rank.run(requests, join_at=join_at), rank.latents


def test_the_matrix_has_every_family_of_the_registry():
    assert {family.pipeline for family in (MATRIX | NATIVE).values()} == installed().families.keys()


@pytest.mark.parametrize("family", MATRIX | NATIVE)
def test_in_the_quick_cases_every_family_meets_every_method(family):
    met = {method for name, methods in QUICK if name == family for method in methods}
    assert met == METHODS.keys() - (set() if family.startswith("hunyuan") else {"experts"})


@pytest.mark.parametrize("pair", list(combinations(METHODS, 2)), ids="-".join)
def test_a_pair_of_methods_is_in_a_quick_case_or_is_refused(pair):
    if pair in [("tensor", "hsdp"), ("hsdp", "experts")]:
        with pytest.raises(ConfigError, match="use_hsdp cannot be combined"):
            build_config(**layout_of(["ulysses", *pair]))
    else:
        assert any(set(pair) <= set(methods) for _, methods in QUICK)


@pytest.fixture(scope="session")
def one_rank(world, checkpoint):
    @cache
    def result(family, backend, quick=False):
        return world(1, backend).run(generate, checkpoint(family), family, {}, quick)[0]

    return result


@pytest.mark.parametrize(("family", "layout"), list(quick_cases()))
def test_every_method_gives_one_ranks_result(family, layout, world, checkpoint, one_rank):
    results = world(4).run(generate, checkpoint(family), family, layout, quick=True)
    assert_same_results(results, one_rank(family, "gloo", quick=True))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout", "size", "backend"), list(all_cases()))
def test_every_layout_gives_one_ranks_result(family, layout, size, backend, world, checkpoint, one_rank):
    results = world(size, backend).run(generate, checkpoint(family), family, layout)
    assert_same_results(results, one_rank(family, backend))


def assert_same_results(results, expected):
    pictures, latents = zip(*results, strict=True)
    expected_pictures, expected_latents = expected
    for index in range(len(expected_latents)):
        for by_rank in latents:
            np.testing.assert_allclose(by_rank[index], expected_latents[index], atol=1e-4, rtol=0)
        (picture,) = [by_rank[index] for by_rank in pictures if by_rank[index] is not None]
        assert_same_picture(picture, expected_pictures[index])


def work_per_rank(folder, layout, guided):
    rank, tokens = Rank(folder, **layout), []
    rank.family.denoiser.networks[0].embed_image.register_forward_hook(
        lambda _, inputs, __: tokens.append(len(inputs[0]))
    )
    rank.one("a cat", 0, negative_prompt="x" if guided else None, height=64, width=96, num_inference_steps=2)
    return tokens[0]


@pytest.mark.parametrize("layout", [dict(cfg_parallel_size=2), dict(use_hsdp=True, hsdp_shard_size=2)])
@pytest.mark.parametrize(("guided", "tokens"), [(True, 24), (False, 12)])
def test_no_rank_repeats_anothers_work_or_idles(layout, guided, tokens, world, checkpoint):
    assert world(2).run(work_per_rank, checkpoint("qwen-image"), layout, guided) == [tokens, tokens]


def in_bfloat16(folder, family, layout):
    return Rank(folder, dtype="bfloat16", **layout).one(**mixed_requests(family)[0])


@pytest.mark.parametrize("family", slow_except(["z-image", "wan22", "ltx2", "omnigen2", "dreamid"], "z-image"))
@pytest.mark.parametrize(
    "layout",
    [dict(ring_degree=2, use_hsdp=True, vae_patch_parallel_size=2), dict(tensor_parallel_size=2)],
    ids=["ring-hsdp-vae", "tensor"],
)
def test_bfloat16_loses_no_more_when_sharded(family, layout, world, checkpoint, one_rank):
    exact = one_rank(family, "gloo")[0][0].astype(float)
    sharded = world(2).run(in_bfloat16, checkpoint(family), family, layout)[0]
    alone = world(1).run(in_bfloat16, checkpoint(family), family, {})[0]
    assert np.abs(sharded - exact).mean() < 1.5 * np.abs(alone - exact).mean()


def caption(folder, layout):
    rank = Rank(folder, **layout)
    job = rank.job("only", **plain_request("qwen-layered", prompt=""))
    return rank.family.encoder.run(job.settings).revised_prompt


@pytest.mark.slow
def test_a_sharded_encoder_writes_the_same_text_on_every_rank(world, checkpoint):
    (alone,) = world(1).run(caption, checkpoint("qwen-layered"), {})
    assert alone
    assert world(2).run(caption, checkpoint("qwen-layered"), dict(tensor_parallel_size=2)) == [alone, alone]
