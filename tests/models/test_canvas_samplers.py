"""A canvas composes with each sampler that a request may name."""

from dataclasses import replace
from functools import cache

import diffusers
import numpy as np
import pytest

from impasto.messages import Save, Step
from tests.support.canvases import StockVariant, canvas_request
from tests.support.rank import Rank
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
