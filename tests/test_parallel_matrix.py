"""Every family under every method and every legal pair, on real ranks, against one rank.

The requests have 1 to 48 tokens and the models 4 or 6 heads, so most degrees divide neither.
"""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from impasto import DiffusionParallelConfig
from tests.support.rank import Rank
from tests.support.requests import mixed_requests
from tests.support.stock import assert_same_picture

FAMILIES = ["qwen-image", "z-image", "wan21", "wan22"]
AXES = ["ulysses_degree", "ring_degree", "cfg_parallel_size", "tensor_parallel_size"]
LAYOUTS = [
    *({axis: degree} for axis in AXES for degree in (2, 3, 4)),
    *(dict(use_hsdp=True, hsdp_shard_size=degree) for degree in (2, 3, 4)),
    *(dict(ulysses_degree=degree, vae_patch_parallel_size=degree) for degree in (2, 3, 4)),
    *(dict.fromkeys(pair, 2) for pair in combinations(AXES, 2)),
    *({axis: 2, "vae_patch_parallel_size": 2} for axis in AXES[1:]),
    *({axis: 2, "use_hsdp": True} for axis in AXES[:3]),
    dict(use_hsdp=True, hsdp_shard_size=2, vae_patch_parallel_size=2),
    dict(use_hsdp=True, hsdp_shard_size=2, hsdp_replicate_size=2),
    dict(use_hsdp=True, hsdp_replicate_size=2, ulysses_degree=2, cfg_parallel_size=2),
    dict(ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=3, text_encoder_tp_size=2),
]
BEYOND_THE_HEADS = ("qwen-image", dict(ulysses_degree=2, tensor_parallel_size=3))  # 4 heads on 6 ranks


def cases():
    for family, layout in [*((family, layout) for layout in LAYOUTS for family in FAMILIES), BEYOND_THE_HEADS]:
        size = DiffusionParallelConfig(**layout).world_size
        name = "-".join([family, *(f"{key.removesuffix('_size')}={value}" for key, value in layout.items())])
        yield pytest.param(family, layout, size, "gloo", id=name)
        yield pytest.param(family, layout, size, "nccl", id=f"{name}-nccl", marks=pytest.mark.gpu(size))


def generate(folder, family, layout):
    """The latents from one batch that requests join midway; then the pictures, each request alone."""
    rank, requests = Rank(folder, **layout), mixed_requests(family)
    return rank.run(requests, decode=False, join_at=(0, 0, 1, 2)), [rank.one(**request) for request in requests]


@pytest.fixture(scope="module")
def one_rank(world, checkpoint):
    return cache(lambda family, backend: world(1, backend).run(generate, checkpoint(family), family, {})[0])


@pytest.mark.parametrize(("family", "layout", "size", "backend"), list(cases()))
def test_every_layout_gives_one_ranks_result(family, layout, size, backend, world, checkpoint, one_rank):
    latents, pictures = zip(*world(size, backend).run(generate, checkpoint(family), family, layout), strict=True)
    expected_latents, expected_pictures = one_rank(family, backend)
    for index in range(len(expected_latents)):
        (ours,) = [by_rank[index] for by_rank in latents if by_rank[index] is not None]
        np.testing.assert_allclose(ours, expected_latents[index], atol=1e-4, rtol=0)
        (picture,) = [by_rank[index] for by_rank in pictures if by_rank[index] is not None]
        assert_same_picture(picture, expected_pictures[index])


def work_per_rank(folder, layout, guided):
    rank, tokens = Rank(folder, **layout), []
    rank.family.denoisers[0].embed_image.register_forward_hook(lambda _, inputs, __: tokens.append(len(inputs[0])))
    rank.one("a cat", 0, negative_prompt="x" if guided else None, height=64, width=96, num_inference_steps=2)
    return tokens[0]


@pytest.mark.parametrize("layout", [dict(cfg_parallel_size=2), dict(use_hsdp=True, hsdp_shard_size=2)])
@pytest.mark.parametrize(("guided", "tokens"), [(True, 24), (False, 12)])
def test_no_rank_repeats_anothers_work_or_idles(layout, guided, tokens, world, checkpoint):
    assert world(2).run(work_per_rank, checkpoint("qwen-image"), layout, guided) == [tokens, tokens]


def in_bfloat16(folder, family, layout):
    return Rank(folder, dtype="bfloat16", **layout).one(**mixed_requests(family)[0])


@pytest.mark.parametrize("family", ["z-image", "wan22"])
@pytest.mark.parametrize(
    "layout",
    [dict(ring_degree=2, use_hsdp=True, vae_patch_parallel_size=2), dict(tensor_parallel_size=2)],
    ids=["ring-hsdp-vae", "tensor"],
)
def test_bfloat16_loses_no_more_when_sharded(family, layout, world, checkpoint, one_rank):
    exact = one_rank(family, "gloo")[1][0].astype(float)
    sharded = world(2).run(in_bfloat16, checkpoint(family), family, layout)[0]
    alone = world(1).run(in_bfloat16, checkpoint(family), family, {})[0]
    assert np.abs(sharded - exact).mean() < 1.5 * np.abs(alone - exact).mean()
