"""A request's sampler and noise levels, on every family."""

import copy
from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from impasto.messages import Decode, Save, Step
from impasto.worker.warm_up import warm_up
from tests.models.test_schedulers import saved_with, small_request  # noqa: F401 (a fixture)
from tests.parallel.test_parallel_matrix import assert_same_results
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.samplers import OWN_SCHEDULER, SAMPLERS, over_levels, swapped
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture, constant_noise, levels_apart
from tests.worker.test_previews import with_previews

EULER = diffusers.FlowMatchEulerDiscreteScheduler
WAN = ("wan21", "wan22", "wan21-i2v", "wan-vace")
# The pipelines that can run a scheduler which takes no sigmas, and the one that cannot run UniPC.
RUN_HEUN = ("sd3-medium", *WAN)
RUN_DPM = (*RUN_HEUN, "flux1", "flux2-dev", "flux2-klein", "ovis")
SWAPPABLE = [family for family in MATRIX if family not in OWN_SCHEDULER]
STOCK_RUNS = [
    *((family, sampler) for family in SWAPPABLE if family not in WAN for sampler in ("euler", "stochastic")),
    *((family, "unipc") for family in SWAPPABLE if family != "z-image"),
    *((family, "heun") for family in RUN_HEUN),
    *((family, "dpm++") for family in RUN_DPM),
]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


def stock_pixels(stock, scheduler, request):
    with patch.dict(vars(stock.pipe), scheduler=scheduler):
        return stock.pixels(**request)


def held_to(scheduler):
    """A scheduler that keeps its levels, whatever a pipeline passes to it."""

    class Held(type(scheduler)):
        def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, mu=None):
            pass

    scheduler.__class__ = Held
    return scheduler


def levels_of(state):
    """Each noise level once."""
    return list(dict.fromkeys(state.sigmas[:-1]))


@pytest.mark.parametrize(
    ("family", "sampler"),
    slow_except(
        STOCK_RUNS, ("qwen-image", "unipc"), ("flux1", "dpm++"), ("wan21", "heun"), ("qwen-image", "stochastic")
    ),
)
def test_a_sampler_gives_the_picture_of_stock_with_that_scheduler(family, sampler, rank, stock):
    request = small_request(family)
    with constant_noise(EULER):
        expected = stock_pixels(stock(family), swapped(stock(family).pipe.scheduler, sampler), request)
        assert_same_picture(rank(family).one(**request, sample_solver=sampler), expected)
    assert sampler in ("euler", "unipc") or levels_apart(expected, rank(family).one(**request)) > 1


@pytest.mark.parametrize(
    ("family", "sampler"),
    slow_except(
        [case for case in product(SWAPPABLE, SAMPLERS) if case not in STOCK_RUNS and case[0] not in WAN],
        ("qwen-image", "heun"),
        ("qwen-image", "dpm++"),
    ),
)
def test_where_stock_cannot_set_a_sampler_up_it_runs_over_the_models_own_levels(family, sampler, rank, stock):
    request = small_request(family)
    stock(family).pixels(**request)
    levels = stock(family).pipe.scheduler.sigmas[:-1].tolist()
    scheduler = over_levels(sampler, levels)
    if sampler == "unipc":  # as its own `set_timesteps` does
        scheduler.timesteps = scheduler.timesteps.long()
    expected = stock_pixels(stock(family), held_to(scheduler), request)
    assert_same_picture(rank(family).one(**request, sample_solver=sampler), expected)


@pytest.mark.parametrize(("family", "sampler"), slow_except(product(WAN, ("euler", "stochastic")), ("wan21", "euler")))
def test_wans_euler_takes_even_steps_as_in_vllm_omni(family, sampler, rank, stock):
    request = small_request(family)
    levels = [5 * sigma / (1 + 4 * sigma) for sigma in (1, 0.75, 0.5, 0.25)]
    with constant_noise(EULER):
        expected = stock_pixels(stock(family), held_to(over_levels(sampler, levels)), request)
        assert_same_picture(rank(family).one(**request, sample_solver=sampler, flow_shift=5), expected)


@pytest.mark.parametrize(
    ("family", "sampler"),
    [
        ("flux1", "euler"),
        ("wan21", "dpm++"),
        slow("qwen-image", "unipc"),
        slow("ltx2", "euler"),
        slow("flux1", "unipc"),
    ],
)
def test_flow_shift_gives_the_picture_of_stock_with_that_shift(family, sampler, rank, stock):
    request = small_request(family)
    expected = stock_pixels(stock(family), swapped(stock(family).pipe.scheduler, sampler, flow_shift=7.0), request)
    assert_same_picture(rank(family).one(**request, sample_solver=sampler, flow_shift=7), expected)
    assert levels_apart(expected, rank(family).one(**request, sample_solver=sampler)) > 1


@pytest.mark.parametrize(
    ("family", "sampler"), slow_except(product(("wan21", "z-image"), SAMPLERS), ("wan21", "unipc"))
)
def test_timesteps_are_what_the_network_is_told(family, sampler, rank, stock):
    request = small_request(family)
    timesteps = [990, 757, 522, 130]
    scheduler = over_levels(sampler, [timestep / 1000 for timestep in timesteps])
    scheduler.timesteps = (scheduler.sigmas[:-1] * 1000).round()
    with constant_noise(EULER):
        expected = stock_pixels(stock(family), held_to(scheduler), request)
        assert_same_picture(rank(family).one(**request, sample_solver=sampler, timesteps=timesteps), expected)


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "wan21", "omnigen2"))
def test_every_family_takes_every_sampler_with_every_way_to_set_the_levels(family, rank):
    request = small_request(family) | dict(num_inference_steps=None)
    own_levels = levels_of(rank(family).state(**request, sigmas=[1, 0.6, 0.2]))
    stretched = rank(family).family.denoiser.scheduler.config.get("shift_terminal")
    shifted = [1, 0.75, 1 / 3]
    cases = [
        (dict(sigmas=[1, 0.6, 0.2, 0]), own_levels),
        (dict(timesteps=[1000, 600, 200]), [1, 0.6, 0.2]),
        (dict(timesteps=[1000, 600, 200], flow_shift=2), shifted),
        (
            dict(sigmas=[1, 0.6, 0.2], flow_shift=2),
            1 - (1 - np.array(shifted)) * 1.5 * (1 - stretched) if stretched else shifted,
        ),
    ]
    for sampler, (asked, levels) in product(SAMPLERS, cases):
        state = rank(family).state(**request, **asked, sample_solver=sampler)
        assert levels_of(state) == pytest.approx(list(levels), abs=2e-6), (sampler, asked)
        assert state.timesteps == pytest.approx([1000 * sigma for sigma in state.sigmas[:-1]], abs=1.01)
        assert len(state.timesteps) == rank(family).job("x", **request, **asked, sample_solver=sampler).estimate.steps


@pytest.mark.parametrize("name", ["heun", "dpm", slow("euler-karras"), slow("euler-stochastic"), slow("deis")])
def test_a_checkpoint_with_another_scheduler_takes_every_sampler_too(name, saved_with):  # noqa: F811
    rank = Rank(saved_with("sd3-medium", name), model_card="none")
    request = small_request("sd3-medium")
    for sampler in SAMPLERS if name == "deis" else (None, *SAMPLERS):
        state = rank.state(**request, sample_solver=sampler, timesteps=[900, 600, 300, 100])
        assert levels_of(state) == pytest.approx([0.9, 0.6, 0.3, 0.1])
        if name == "euler-karras":
            own = levels_of(rank.state(**request))
            assert levels_of(rank.state(**request, sample_solver=sampler)) == pytest.approx(own, abs=2e-6)
    assert not rank.state(**request, sample_solver="euler").scheduler.config.stochastic_sampling


@pytest.mark.parametrize(("family", "sampler"), [("wan21", "unipc"), ("z-image", "euler"), slow("dreamid", "unipc")])
def test_naming_the_checkpoints_own_sampler_changes_nothing(family, sampler, rank):
    request = small_request(family)
    np.testing.assert_array_equal(rank(family).one(**request, sample_solver=sampler), rank(family).one(**request))


def one_of_each(family):
    return [small_request(family, sample_solver=sampler, seed=seed) for seed, sampler in enumerate(SAMPLERS)]


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "z-image"))
def test_all_samplers_share_a_forward_and_give_what_they_give_alone(family, rank):
    requests = one_of_each(family)
    alone = [rank(family).one(**request) for request in requests]
    forwards = []
    with rank(family).family.denoiser.register_forward_pre_hook(lambda _, inputs: forwards.append(inputs[0])):
        together = rank(family).run(requests)
    for ours, expected in zip(together, alone, strict=True):
        assert_same_picture(ours, expected)
    assert {branch.time.dtype for branches in forwards for branch in branches} == {torch.float32}
    if family not in ("wan22", "hunyuan-instruct"):  # which have two networks, or write first
        assert len(forwards) == 7


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen-image", "z-image", "wan21", "ltx2", *NATIVE])
def test_every_sampler_runs_in_bfloat16(family, checkpoint, rank):
    requests = one_of_each(family)
    pictures = Rank(checkpoint(family), model_card="none", dtype="bfloat16").run(requests)
    assert all(picture.std() > 10 for picture in pictures)  # and the rank asserts that nothing failed


def finish(rank, job, snapshots=None):
    assert not rank.admit(job).failures
    rank.finish_preparing()
    while rank.runner.execute(Step([job.id])).courses[job.id].steps_left:
        if snapshots is not None:
            snapshots.append(rank.runner.execute(Save([job.id])).snapshots[job.id])
    return rank.runner.execute(Decode([job.id])).outputs[job.id].data


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("family", slow_except(["z-image", "qwen-image", "wan22", "ltx2", *NATIVE], "z-image"))
def test_a_snapshot_resumes_exactly_at_every_step(family, sampler, rank):
    job = rank(family).job("only", **small_request(family, sample_solver=sampler, decode=False))
    snapshots = []
    expected = finish(rank(family), job, snapshots)
    assert [snapshot.steps_done for snapshot in snapshots] == list(range(1, 7 if sampler == "heun" else 4))
    for snapshot in snapshots:
        torch.manual_seed(snapshot.steps_done)
        np.testing.assert_array_equal(finish(rank(family), replace(job, resume=snapshot)), expected)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_previews_change_nothing_and_the_last_would_be_the_result(sampler, rank):
    request = small_request("z-image", sample_solver=sampler) | dict(num_inference_steps=2)
    previews, result = with_previews(rank("z-image"), request)
    np.testing.assert_array_equal(result, rank("z-image").one(**request))
    assert len(previews) == (3 if sampler == "heun" else 2)
    assert levels_apart(previews[-1], result) <= 1


@pytest.mark.parametrize("sampler", slow_except(SAMPLERS, "heun"))
def test_what_a_mask_keeps_is_the_picture_at_each_steps_level(sampler, rank):
    request = small_request("flux2-klein", sample_solver=sampler)
    mask = Image.new("L", request["pictures"][0].size)
    mask.paste(255, (0, 0, mask.width // 3, mask.height))
    editor = rank("flux2-klein")
    state = editor.state(**request, mask=mask)
    kept = state.mask.may_change.expand_as(state.latents) == 0
    canvas, noise = copy.deepcopy((state.mask.canvas, state.mask.noise))
    assert kept.any()
    for _ in state.timesteps:
        with torch.no_grad():
            editor.family.denoiser.advance(state, *editor.runner.denoising.predict([state]))
        level = state.scheduler.sigmas[state.scheduler.step_index]
        torch.testing.assert_close(state.latents[kept], torch.lerp(canvas, noise, level)[kept])
    assert torch.equal(state.latents[kept], canvas[kept])


def test_ltx_is_told_frame_rate_and_plays_at_fps(rank, stock):
    request = small_request("ltx2", frame_rate=12.0)
    (output,) = rank("ltx2").outputs([request | dict(fps=30)])
    assert output.fps == 30
    assert_same_picture(output.data, stock("ltx2").pixels(**request))


def run_all(folder, family, layout):
    rank = Rank(folder, **layout)
    return rank.run(one_of_each(family), join_at=(0, 0, 1, 1, 2)), rank.latents


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen-image", dict(ulysses_degree=2)),
        slow("wan21", dict(cfg_parallel_size=2)),
        slow("z-image", dict(tensor_parallel_size=2)),
        slow("ltx2", dict(ring_degree=2, use_hsdp=True)),
    ],
    ids=str,
)
def test_every_rank_takes_the_steps_that_one_would(family, layout, checkpoint, world):
    results = world(2).run(run_all, checkpoint(family), family, layout)
    assert_same_results(results, run_all(checkpoint(family), family, {}))


def run_compiled(folder, family):
    torch.compiler.reset()
    rank = Rank(folder, compiled=True)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        alone = [rank.one(**request) for request in one_of_each(family)]
        together = rank.run(one_of_each(family))
    assert rank.compiler.enabled
    return alone, together


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen-image", "wan21"])
def test_no_sampler_compiles_anything_after_the_warm_up(family, checkpoint, world):
    alone, together = world(1).run(run_compiled, checkpoint(family), family)[0]
    for first, second in zip(alone, together, strict=True):
        assert_same_picture(first, second)
