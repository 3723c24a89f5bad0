"""Any scheduler that the stock pipeline runs gives stock's picture. One that it cannot run stops the start."""

import json
import shutil
from functools import cache
from itertools import product
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.errors import CheckpointError
from tests.support.checkpoints import FAMILIES, MATRIX
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.samplers import OWN_SCHEDULER
from tests.support.selection import slow_except
from tests.support.stages import generate, generate_together, load_stages, prepare
from tests.support.stock import Stock, assert_same_picture, constant_noise, levels_apart

_FLOW = dict(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3.0)
SCHEDULERS = {
    "euler": diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
    "euler-karras": diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True),
    "euler-stochastic": diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True),
    "heun": diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0),
    "lcm": diffusers.FlowMatchLCMScheduler(shift=3.0),
    "unipc": diffusers.UniPCMultistepScheduler(**_FLOW),
    "unipc-by-size": diffusers.UniPCMultistepScheduler(**_FLOW, use_dynamic_shifting=True),
    "dpm": diffusers.DPMSolverMultistepScheduler(**_FLOW),
    "dpm-by-size": diffusers.DPMSolverMultistepScheduler(**_FLOW, use_dynamic_shifting=True),
    "dpm-singlestep": diffusers.DPMSolverSinglestepScheduler(**_FLOW),
    "deis": diffusers.DEISMultistepScheduler(**_FLOW),
    "sa-solver": diffusers.SASolverScheduler(**_FLOW),
}


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


@pytest.fixture
def saved_with(checkpoint, tmp_path):
    """A copy of a family's checkpoint, as diffusers would save it with another scheduler."""

    def make(family, name):
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
        SCHEDULERS[name].save_pretrained(folder / "scheduler")
        file = Checkpoint(folder).index_file
        index = json.loads(file.read_text())
        index["scheduler"] = ["diffusers", type(SCHEDULERS[name]).__name__]
        file.write_text(json.dumps(index))
        return folder

    return make


def small_request(family, **changes):
    side = 2 * FAMILIES[family].token_side
    request = plain_request(family, num_inference_steps=4, **changes)
    return request | dict(height=side, width=2 * side) if "height" in request else request


@pytest.mark.parametrize(
    ("family", "name", "predictions"),
    [("wan21", "heun", 7), ("sd3-medium", "heun", 7), ("flux1", "unipc", 4), ("qwen-image", "unipc", 4)],
)
def test_another_scheduler_gives_stocks_picture_after_all_its_timesteps(family, name, predictions, saved_with, stock):
    folder = saved_with(family, name)
    request = small_request(family)
    rank = Rank(folder, model_card="none")
    expected = Stock(folder).pixels(**request)
    assert_same_picture(generate_together(rank, **request)[0], expected)
    assert levels_apart(expected, stock(family).pixels(**request)) > 1

    job = rank.job("only", **request)
    state = prepare(rank.family.denoiser, job, rank.family.encoder.run(job.settings))
    assert len(state.timesteps) == predictions


@pytest.mark.parametrize(
    ("family", "name"),
    slow_except(
        product([each for each in MATRIX if each not in OWN_SCHEDULER], SCHEDULERS),
        ("z-image", "heun"),
        ("wan21", "sa-solver"),
    ),
)
def test_a_flow_scheduler_gives_stocks_picture_or_is_refused_where_stock_fails(family, name, saved_with, rank, stock):
    request = small_request(family)
    config = build_config(model=saved_with(family, name), model_card="none")
    model = open_model(config)
    scheduler = type(SCHEDULERS[name]).from_config(SCHEDULERS[name].config)
    with constant_noise(type(scheduler)), patch.dict(vars(stock(family).pipe), scheduler=scheduler):
        try:
            expected = stock(family).pixels(**request)
        except (AssertionError, AttributeError, TypeError, ValueError):
            with pytest.raises(CheckpointError, match=f"cannot run with the {type(scheduler).__name__} of"):
                load_stages(model, config, [Stage.DENOISE])
            return
        denoiser = load_stages(model, config, [Stage.DENOISE]).denoiser
        others = rank(family).family
        pixels, _ = generate(rank(family).job("only", **request), others.encoder, denoiser, others.decoder)
    assert_same_picture(pixels, expected)


@pytest.mark.parametrize("family", ["sd3-medium", "wan21"])
def test_one_step_of_a_scheduler_without_flow_sigmas_gives_stocks_picture(family, saved_with):
    with patch.dict(SCHEDULERS, plain=diffusers.UniPCMultistepScheduler()):
        folder = saved_with(family, "plain")
    request = small_request(family) | dict(num_inference_steps=1)
    picture, _ = generate_together(Rank(folder, model_card="none"), **request)
    assert_same_picture(picture, Stock(folder).pixels(**request))


def test_a_schedulers_own_noise_follows_from_the_seed_alone(saved_with):
    rank = Rank(saved_with("z-image", "euler-stochastic"))
    request = small_request("z-image")
    before = torch.get_rng_state()
    first, _ = generate_together(rank, **request)
    assert torch.equal(torch.get_rng_state(), before)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        assert np.array_equal(generate_together(rank, **request)[0], first)
    with constant_noise(diffusers.FlowMatchEulerDiscreteScheduler):
        assert levels_apart(generate_together(rank, **request)[0], first) > 1
