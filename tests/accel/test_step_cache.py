import numpy as np
import pytest
import torch

from impasto.accel.step_cache import StepCache
from impasto.config.build import build_config
from impasto.config.step_cache import StepCacheConfig
from impasto.errors import ConfigError
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture
from training.shapes import Scene, recognise

EAGER_TO_SKIP = dict(cache_backend="step_cache", cache_config=dict(threshold=100))


def skips_over(curve, networks=lambda step: [0], **settings):
    cache, skipped = StepCache(StepCacheConfig(**settings), list(range(12, 0, -1))), []
    for step in range(12):
        true = torch.full((3,), float(curve(step)))
        if guess := cache.guess(step, networks(step)):
            cache.skipped += 1
            skipped.append(step)
            torch.testing.assert_close(guess, [true])
        else:
            cache.learn(step, networks(step), [true], lambda error: error)
    return skipped


def test_it_skips_along_a_line_within_its_bounds_and_never_along_a_zigzag():
    assert skips_over(lambda step: 1 + step) == [3, 4, 5, 7, 8, 9]
    assert skips_over(lambda step: 1 + step, max_warmup_steps=8) == [8, 9, 10]
    assert skips_over(lambda step: 1 + step, max_cached_steps=4) == [3, 4, 5, 7]
    assert skips_over(lambda step: 1 + step, mag_max_skip_steps=1) == [3, 5, 7, 9]
    assert skips_over(lambda step: 1 + step, networks=lambda step: [step >= 4]) == [3, 7, 8, 9]
    assert skips_over(lambda step: (-1) ** step) == skips_over(lambda step: 1 + step, threshold=0) == []


def counted(folder, requests, **settings):
    """The latents, and the number of forwards that this rank ran."""
    rank, forwards = Rank(folder, **settings), []
    rank.family.denoiser.register_forward_pre_hook(lambda *_: forwards.append(1))
    rank.run(requests)
    return rank.latents, len(forwards)


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-image", "flux1", "wan22", "ltx2"))
def test_a_requests_cache_is_its_own(family, checkpoint):
    first, second = (request | dict(num_inference_steps=9) for request in mixed_requests(family)[:2])
    rank = Rank(checkpoint(family), **EAGER_TO_SKIP)
    fresh = rank.one(**first)
    assert_same_picture(rank.run([second, first], join_at=(0, 2))[1], fresh)
    state = rank.state(**first)
    for _ in range(9):
        rank.family.denoiser.advance(state, *rank.runner.denoising.predict([state]))
    assert state.cache.skipped >= 2


@pytest.mark.parametrize(
    "layout",
    [
        dict(ulysses_degree=2),
        *(slow({axis: 2}) for axis in ("ring_degree", "cfg_parallel_size", "tensor_parallel_size")),
        dict(use_hsdp=True, hsdp_shard_size=2),
    ],
    ids=str,
)
def test_all_ranks_skip_the_steps_that_one_would(layout, checkpoint, world):
    requests = [request | dict(num_inference_steps=16) for request in mixed_requests("qwen-image")[:2]]
    settings = dict(cache_backend="tea_cache", cache_config=dict(rel_l1_thresh=2))
    expected, forwards = counted(checkpoint("qwen-image"), requests, **settings)
    assert 7 < forwards < 16  # so the threshold decides
    for latents, count in world(2).run(counted, checkpoint("qwen-image"), requests, **settings, **layout):
        assert count == forwards
        for index in expected:
            np.testing.assert_allclose(latents[index], expected[index], atol=1e-4, rtol=0)


def test_with_no_threshold_nothing_changes(checkpoint):
    request = plain_request("qwen-image", num_inference_steps=8)
    cached = Rank(checkpoint("qwen-image"), cache_backend="cache_dit", cache_config='{"residual_diff_threshold": 0}')
    np.testing.assert_array_equal(cached.one(**request), Rank(checkpoint("qwen-image")).one(**request))


def test_the_demo_draws_its_prompt_with_half_the_forwards():
    request = dict(prompt="a red circle on a white background", seed=0, num_inference_steps=30)
    assert counted("demo", [request], cache_backend="step_cache")[1] <= 15
    assert recognise(Rank("demo", cache_backend="step_cache").one(**request)) == Scene("circle", "red", "white")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(cache_config=dict(threshold=1)), "needs a cache_backend"),
        (dict(cache_backend="cache_dit", cache_config=dict(Fn_compute_blocks=8)), "Fn_compute_blocks has no counter"),
        (dict(cache_backend="tea_cache", cache_config=dict(treshold=1)), "treshold"),
        (dict(cache_backend="tea_cache", cache_config="{"), "cache_config"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_config(**settings)
