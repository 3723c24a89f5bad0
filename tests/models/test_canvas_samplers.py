"""A canvas composes with each sampler that a request may name."""

from dataclasses import replace
from functools import cache

import diffusers
import numpy as np
import pytest

from impasto.messages import Save, Step
from tests.support.canvases import StockVariant, canvas_request
from tests.support.controlnets import ControlRank, controlled_request, controlled_stock
from tests.support.rank import Rank
from tests.support.samplers import swapped
from tests.support.selection import slow_except
from tests.support.stock import assert_same_picture
from tests.worker.test_canvas_jobs import finish, started

SAMPLERS = ["euler", "heun", "unipc", "dpm++", "stochastic"]
CASES = [(family, sampler) for family in ("z-image", "omnigen2", "hunyuan", "wan22") for sampler in SAMPLERS]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


@pytest.mark.parametrize(("family", "sampler"), slow_except(CASES, ("z-image", "heun"), ("z-image", "unipc")))
def test_it_takes_the_estimated_steps_and_resumes_exactly(family, sampler, rank):
    own = rank(family)
    job = own.job("only", **started(family, sample_solver=sampler))
    own.admit(job)
    own.runner.execute(Step([job.id]))
    snapshot = own.runner.execute(Save([job.id])).snapshots[job.id]
    courses, expected = finish(own, job)
    assert courses[-1].steps_done == job.estimate.steps == (5 if sampler == "heun" else 3)
    own.admit(replace(job, resume=snapshot))
    np.testing.assert_array_equal(finish(own, job)[1], expected)


def test_heun_from_a_picture_gives_stocks(rank, stock):
    request = canvas_request("sd3-medium", num_inference_steps=7, strength=0.5)
    heun = diffusers.FlowMatchHeunDiscreteScheduler.from_config(stock("sd3-medium").pipe.scheduler.config)
    expected = StockVariant(stock("sd3-medium"), "StableDiffusion3Img2ImgPipeline", scheduler=heun).pixels(**request)
    assert_same_picture(rank("sd3-medium").one(**request, sample_solver="heun"), expected)


@pytest.mark.parametrize(
    ("family", "pipeline"),
    slow_except(
        [
            ("flux1", "FluxImg2ImgPipeline"),
            ("flux1", "FluxInpaintPipeline"),
            ("qwen-image", "QwenImageImg2ImgPipeline"),
        ],
        ("flux1", "FluxImg2ImgPipeline"),
    ),
)
def test_unipc_from_a_picture_has_stocks_spacing(family, pipeline, rank, stock):
    request = canvas_request(family, masked="Inpaint" in pipeline, num_inference_steps=7, strength=0.5)
    unipc = swapped(stock(family).pipe.scheduler, "unipc")
    # These pipelines noise the picture through a method that only Euler has.
    unipc.scale_noise = lambda latents, timestep, noise: unipc.add_noise(latents, noise, timestep)
    expected = StockVariant(stock(family), pipeline, scheduler=unipc).pixels(**request)
    assert_same_picture(rank(family).one(**request, sample_solver="unipc"), expected)


@pytest.mark.slow
def test_unipc_under_a_controlnet_has_stocks_spacing(run_folder):
    stock = controlled_stock("flux-union", run_folder)
    stock.pipe.scheduler = swapped(stock.pipe.scheduler, "unipc")
    request = controlled_request("flux-union", num_inference_steps=6)
    ours = ControlRank.of("flux-union", run_folder).one(**request, sample_solver="unipc")
    assert_same_picture(ours, stock.pixels(**request))


@pytest.mark.parametrize(("sampler", "is_idle"), [("euler", True), ("heun", False)])
def test_a_narrow_range_of_control_warns_only_if_no_forward_lies_in_it(sampler, is_idle, run_folder):
    rank = ControlRank.of("qwen", run_folder)
    request = controlled_request("qwen", num_inference_steps=6, sample_solver=sampler, control_guidance_start=0.9)
    assert bool(rank.job("only", **request).warnings) == is_idle
    assert np.array_equal(rank.one(**request), rank.one(**request, controlnet_conditioning_scale=0)) == is_idle
