"""The samplers on a flow that has a closed form: from standard noise to a normal distribution."""

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.accel.step_cache import StepCache
from impasto.catalog.settings_kinds import CfgSettings
from impasto.config.step_cache import StepCacheConfig
from impasto.errors import RequestError
from impasto.models.sampling import Schedule, Trajectory, even_sigmas
from impasto.models.schedulers import requested_scheduler
from impasto.request import Noise
from tests.support.released import FakeCuda
from tests.support.samplers import SAMPLERS, over_levels

PATTERN = diffusers.FlowMatchEulerDiscreteScheduler()


class Flow:
    def __init__(self, mean=0.5, spread=0.7, seed=0, size=64):
        self.mean = mean
        self.spread = spread
        self.noise = torch.randn(1, size, generator=torch.Generator().manual_seed(seed))

    def variance(self, sigma):
        return ((1 - sigma) * self.spread) ** 2 + sigma**2

    def at(self, sigma):
        return (1 - sigma) * self.mean + self.variance(sigma) ** 0.5 * self.noise

    def velocity(self, state):
        sigma = state.sigma
        slope = (sigma - (1 - sigma) * self.spread**2) / self.variance(sigma)
        return slope * (state.latents - (1 - sigma) * self.mean) - self.mean


def scheduler_for(sampler, default=None, **asked):
    request = CfgSettings(prompt="", guidance_scale=1, sample_solver=sampler, **asked)
    steps = len(request.sigmas) if request.sigmas else request.num_inference_steps
    return requested_scheduler(PATTERN, default or Schedule(steps, even_sigmas(steps)), request)


def error_between(flow, sampler, steps, first=0.9, last=0.2):
    """The largest error in the second half of the way. The step to no noise is of the first order, and is not taken."""
    scheduler = scheduler_for(sampler, sigmas=np.linspace(first, last, steps + 1))
    state = Trajectory.start(scheduler, flow.at(first), Noise(seed=0))
    errors = {}
    while state.step < len(state.timesteps) - 1:
        state.take_step(flow.velocity(state))
        errors[state.sigma] = float((state.latents - flow.at(state.sigma)).norm())  # Heun's second value counts
    return max(error for sigma, error in errors.items() if sigma < (first + last) / 2 + 0.001)


# UniPC's corrector adds an order to its predictor's two.
@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("heun", 2), ("dpm++", 2), ("unipc", 3)])
@settings(max_examples=8)
@given(mean=st.floats(-2, 2), spread=st.floats(0.6, 1.5), seed=st.integers(0, 1000))
def test_a_sampler_converges_at_its_order(sampler, order, mean, spread, seed):
    flow = Flow(mean, spread, seed)
    coarse, fine = (error_between(flow, sampler, steps) for steps in (32, 64))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.25)


def test_the_stochastic_sampler_tends_to_the_distribution_that_its_steps_imply():
    """It follows no path, so it has no order: each step noises the expected picture afresh."""
    flow = Flow(size=200_000)
    state = Trajectory.start(scheduler_for("stochastic", num_inference_steps=4), flow.noise, Noise(seed=0))
    variance = 1.0
    for sigma, following in zip(state.sigmas, state.sigmas[1:], strict=False):
        state.take_step(flow.velocity(state))
        gain = (1 - sigma) * flow.spread**2 / flow.variance(sigma)
        variance = ((1 - following) * gain) ** 2 * variance + following**2
        assert float(state.latents.mean()) == pytest.approx((1 - following) * flow.mean, abs=0.01)
        assert float(state.latents.var()) == pytest.approx(variance, rel=0.02)


def test_the_stochastic_samplers_noise_follows_from_the_seed():
    def result(seed):
        flow = Flow()
        state = Trajectory.start(scheduler_for("stochastic", num_inference_steps=3), flow.noise, Noise(seed=seed))
        for _ in state.timesteps:
            state.take_step(flow.velocity(state))
        return state.latents

    assert torch.equal(result(1), result(1))
    assert not torch.allclose(result(1), result(2))


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("skipped", range(1, 6))
def test_starting_part_of_the_way_is_running_the_rest_of_the_levels(sampler, skipped):
    flow = Flow()
    levels = even_sigmas(6)[skipped:].tolist()
    scheduler = scheduler_for(sampler, num_inference_steps=6)
    begin = skipped * scheduler.order
    scheduler.set_begin_index(begin)
    ours = Trajectory.start(scheduler, flow.at(levels[0]), Noise(seed=0), step=begin)
    assert ours.sigma == pytest.approx(levels[0])

    by_hand = over_levels(sampler, levels)
    rest = Trajectory.start(by_hand, flow.at(levels[0]), Noise(seed=0))
    for _ in rest.timesteps:
        with torch.random.fork_rng(devices=[]), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trajectory, "_noise_options", lambda _: {})
            for state in (ours, rest):
                torch.manual_seed(0)
                state.take_step(flow.velocity(state))
    assert ours.step == len(ours.timesteps)
    torch.testing.assert_close(ours.latents, rest.latents)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_sampler_waits_for_the_device(sampler):
    scheduler = scheduler_for(sampler, num_inference_steps=4)
    with FakeCuda() as cuda:  # reading a value of one of its tensors would raise
        state = Trajectory.start(scheduler, torch.ones(1, 4, 4, device=torch.device("cuda", 0)), Noise(seed=0))
        for _ in state.timesteps:
            state.take_step(state.latents / 2)
    assert state.latents.is_cuda
    assert cuda.waits == []


def with_cache(sampler, threshold):
    """The relative error of each guess."""
    flow = Flow()
    state = Trajectory.start(scheduler_for(sampler, num_inference_steps=20), flow.noise, Noise(seed=0))
    cache = StepCache(StepCacheConfig(threshold=threshold), state.timesteps)
    errors = []
    for step in range(len(state.timesteps)):
        true = flow.velocity(state)
        if guess := cache.guess(step, [0]):
            errors.append(float((guess[0] - true).abs().mean() / true.abs().mean()))
        else:
            cache.learn(step, [0], [true], lambda error: error)
        state.take_step(guess[0] if guess else true)
    return errors


@pytest.mark.parametrize("threshold", [0.01, 0.02, 0.1])
def test_heuns_repeated_times_do_not_lull_the_step_cache(threshold):
    assert max(with_cache("heun", threshold)) <= max(with_cache("euler", threshold))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_step_cache_skips_under_every_sampler_but_the_one_that_adds_noise(sampler):
    assert bool(with_cache(sampler, StepCacheConfig().threshold)) == (sampler != "stochastic")


def test_levels_that_the_shift_makes_equal_are_refused():
    with pytest.raises(RequestError, match="do not all descend") as refusal:
        scheduler_for("unipc", sigmas=[1, 0.99998, 0.5], flow_shift=100)
    assert refusal.value.param == "sigmas"


@pytest.mark.parametrize("asked", [dict(sampler="heun"), dict(timesteps=[900, 400]), dict(flow_shift=2)], ids=str)
def test_a_family_with_timesteps_of_its_own_keeps_them_or_refuses(asked):
    own = Schedule(2, [1.0, 0.5], timesteps=torch.tensor([0.0, 0.5]))
    assert scheduler_for(None, own).timesteps.tolist() == [0, 0.5]
    with pytest.raises(RequestError, match="sets its own timesteps"):
        scheduler_for(default=own, **{"sampler": None} | asked)
