"""How the front reads a sampler, noise levels and a frame rate, and what it refuses."""

from functools import cache

import numpy as np
import pytest
import torch

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import ConfigError, RequestError
from impasto.request import Request
from tests.support.requests import plain_request
from tests.worker.test_stock_limits import resolve  # noqa: F401 (a fixture)


@pytest.fixture(scope="module")
def job(checkpoint):
    model_of = cache(lambda family: open_model(build_config(model=checkpoint(family))))

    def make(family="qwen-image", defaults=None, **settings):
        config = build_config(model=checkpoint(family), default_sampling_params=defaults or {})
        inputs = {name: value for name, value in plain_request(family).items() if name in ("pictures", "voices")}
        return Intake(model_of(family), config).jobs("x", Request("a cat", settings, **inputs))[0]

    return make


@pytest.mark.parametrize(
    ("spelling", "sampler"),
    [
        (" Euler ", "euler"),
        ("UniPC", "unipc"),
        ("uni_pc", "unipc"),
        ("uni_pc_bh2", "unipc"),
        ("dpm++", "dpm++"),
        ("dpmpp_2m", "dpm++"),
        ("DPM-Solver++", "dpm++"),
        ("lcm", "stochastic"),
    ],
)
def test_other_programs_spellings_are_known(spelling, sampler, job):
    assert job(sample_solver=spelling).settings.sample_solver == sampler


@pytest.mark.parametrize("name", ["euler_ancestral", "dpmpp_2m_sde", "", 3, ["euler"]], ids=str)
def test_an_unknown_sampler_is_refused_with_the_list(name, job):
    with pytest.raises(RequestError, match=r"must be one of euler, heun, unipc, dpm\+\+, stochastic") as refusal:
        job(sample_solver=name)
    assert refusal.value.param == "sample_solver"


@pytest.mark.parametrize(
    "sigmas",
    [
        [1, 0.5, 0],
        (1, 0.5),
        "[1, 0.5]",
        " 1,0.5, 0",
        ["1", "0.5"],
        np.array([1, 0.5], np.float32),
        list(np.array([1, 0.5], np.float32)),
        torch.tensor([1, 0.5, 0], dtype=torch.bfloat16),
        list(torch.tensor([1, 0.5])),
    ],
    ids=repr,
)
def test_levels_come_in_many_forms_and_set_the_steps(sigmas, job):
    settings = job(sigmas=sigmas).settings
    assert (settings.sigmas, settings.num_inference_steps) == ([1, 0.5], 2)
    assert job(sigmas=sigmas, num_inference_steps=2).settings.sigmas == [1, 0.5]


def test_the_checkpoints_own_sampler_follows_sigmas_that_rise_with_a_warning(job):
    restarted = job(sigmas=[1, 0.3, 0.6, 0.2])
    assert restarted.settings.sigmas == [1, 0.3, 0.6, 0.2]
    assert restarted.warnings == ("sigmas usually descend, but 0.6 comes after 0.3, so that step adds noise",)


@pytest.mark.parametrize(
    ("asked", "param", "message"),
    [
        (dict(sigmas=[0.2, 0.8], sample_solver="heun"), "sigmas", "must descend, and 0.8 comes after 0.2"),
        (dict(timesteps="100,900"), "timesteps", "must descend"),
        (dict(sigmas=[1, float("nan")]), "sigmas", "only numbers from 1, for pure noise, down to 0"),
        (dict(sigmas="1,inf"), "sigmas", "only numbers from 1"),
        (dict(sigmas=[14.6, 1]), "sigmas", "only numbers from 1"),
        (dict(timesteps=[10**400]), "timesteps", "only numbers from 1000"),
        (dict(sigmas=[1, -0.5]), "sigmas", "only numbers from 1"),
        (dict(sigmas=[1, None]), "sigmas", "only numbers"),
        (dict(sigmas=[True]), "sigmas", "only numbers"),
        (dict(sigmas=np.ones((2, 2))), "sigmas", "only numbers"),
        (dict(sigmas="1,,0.5"), "sigmas", "must be a list of numbers, such as [1, 0.5]"),
        (dict(timesteps=[1, 0.75, 0.5]), "timesteps", "levels from 1 are sigmas"),
        (dict(timesteps=50), "timesteps", "must be a list of numbers, such as [1000, 500]"),
        (dict(timesteps="50"), "timesteps", "must be a list"),
        (dict(sigmas=[]), "sigmas", "must start above 0"),
        (dict(sigmas=[0]), "sigmas", "must start above 0"),
        (dict(sigmas=[1, 0, 0]), "sigmas", "may reach 0 only at the end"),
        (dict(sigmas=[0.5] * 1001), "sigmas", "at most 1000 steps"),
        (dict(sigmas=[1], timesteps=[1000]), "timesteps", "give one of them"),
        (dict(sigmas=[1, 0.7, 0.4, 0.1], num_inference_steps=2), "sigmas", "is 2, but the sigmas make it 4"),
        (dict(timesteps=[900, 0], num_inference_steps=2), "timesteps", "is 2, but the timesteps make it 1"),
        (dict(sigmas=[1, 0.5, 0.5], sample_solver="dpm++"), "sigmas", "(nearly) the same"),
        (dict(family="wan21", timesteps=[900, 900]), "timesteps", "unipc cannot step between"),
        (dict(sigmas=[1, 1e-300], sample_solver="heun"), "sigmas", "nearly 0"),
        (dict(family="wan21", fps=12, frame_rate=0), "frame_rate", "greater than or equal to 1"),
        (dict(frame_rate=12), "frame_rate", "not a supported setting"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_bad_input_is_refused_in_the_front(asked, param, message, job):
    with pytest.raises(RequestError) as refusal:
        job(**asked)
    assert message in str(refusal.value)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("defaults", "asked", "expected"),
    [
        (dict(num_inference_steps=9), dict(sigmas=[1, 0.5]), dict(num_inference_steps=2)),
        (dict(sigmas="1,0.5"), {}, dict(sigmas=[1, 0.5], num_inference_steps=2)),
        (dict(sigmas=[1, 0.5]), dict(num_inference_steps=3), dict(sigmas=None, num_inference_steps=3)),
        (dict(timesteps=[900]), dict(num_inference_steps=3), dict(timesteps=None, num_inference_steps=3)),
        (dict(timesteps=[900]), dict(sigmas=[1, 0.5]), dict(timesteps=None, num_inference_steps=2)),
        (dict(sigmas=[1, 0.5]), dict(timesteps=[900]), dict(sigmas=None, num_inference_steps=1)),
        (dict(flow_shift="5"), dict(sigmas=[1, 0.5], sample_solver="heun"), dict(flow_shift=5)),
        (dict(flow_shift=5), dict(timesteps=[900]), dict(flow_shift=None)),
        (dict(flow_shift=5, sample_solver="lcm"), dict(flow_shift=2), dict(flow_shift=2, sample_solver="stochastic")),
        (dict(fps=24, frame_rate=12), dict(fps=30), dict(fps=30, network_fps=30)),
        (dict(fps=24), dict(frame_rate=12), dict(fps=12, network_fps=12)),
    ],
    ids=str,
)
def test_a_request_sets_aside_the_defaults_that_contradict_it(defaults, asked, expected, job):
    settings = job("wan21", defaults, **asked).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_defaults_that_contradict_each_other_stop_the_start(job):
    with pytest.raises(ConfigError, match="the sigmas make it 2"):
        job(defaults=dict(sigmas=[1, 0.5], num_inference_steps=3))


def test_frame_rate_is_fps_unless_both_are_given(job):
    assert job("wan21", frame_rate=24, seconds=2).settings.frames_made == 49
    assert job("wan21", frame_rate=24, fps=24).warnings == ()
    both = job("wan21", frame_rate=24, fps=12)
    assert both.settings.fps == 12
    assert both.warnings == ("frame_rate has no effect beside fps, since this model is not told its rate",)


def test_a_mu_that_is_overruled_is_named(job):
    assert job("sd3-medium", mu=1, timesteps=[900]).warnings == ("mu has no effect beside flow_shift or timesteps",)


def test_dreamid_keeps_upstreams_names(job):
    settings = job("dreamid", solver_name="euler", shift=3, frame_rate=24).settings
    assert (settings.sample_solver, settings.flow_shift, settings.fps) == ("euler", 3, 24)


def test_a_stock_pipeline_takes_what_its_call_takes(resolve):  # noqa: F811
    sdxl = "StableDiffusionXLPipeline"
    assert resolve(sdxl, sigmas="14.6,1.5,0").arguments["sigmas"] == [14.6, 1.5, 0]
    assert resolve(sdxl, timesteps=np.array([999, 1]), num_inference_steps=2).arguments["timesteps"] == [999, 1]
    for name, value in dict(sample_solver="heun", flow_shift=3, timesteps=[900]).items():
        with pytest.raises(RequestError, match="is not a setting of this pipeline") as refusal:
            resolve("FluxKontextPipeline", **{name: value})
        assert refusal.value.param == name


def test_a_stock_pipelines_levels_are_checked_too(resolve):  # noqa: F811
    assert resolve("FluxPipeline", sigmas=[1, 0.5], num_inference_steps=2).arguments["sigmas"] == [1, 0.5]
    with pytest.raises(RequestError, match="num_inference_steps is 2, but there are 4 sigmas"):
        resolve("FluxPipeline", sigmas=[1, 0.7, 0.4, 0.1], num_inference_steps=2)
    with pytest.raises(RequestError, match="not below 0"):
        resolve("FluxPipeline", sigmas=[5, -1])


def test_a_stock_video_pipeline_gets_its_levels_as_they_are_given(resolve):  # noqa: F811
    timesteps = resolve("CogVideoXPipeline", timesteps=[999, 500, 0]).arguments["timesteps"]
    assert repr(timesteps) == "[999, 500, 0]"  # whole numbers, which a scheduler may index with
    with pytest.raises(RequestError, match="is not a setting of this pipeline"):
        resolve("CogVideoXPipeline", sample_solver="ddim")


def test_a_size_that_is_moved_onto_the_grid_gets_one_warning(job):
    assert job(width=100, height=64).warnings == ("this model makes 96x64 in place of 100x64",)
    assert job(width=96, height=64).warnings == ()
    assert job(defaults=dict(width=100)).warnings == ()  # the start has said so
