"""A modular pipeline that has no family: its inputs, its guiders, its progress and its sound."""

import json
import shutil

import diffusers as df
import numpy as np
import pytest
import torch

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError, RequestError
from impasto.request import Request
from impasto.worker.signature import describe
from tests.support.other_pipelines import OTHERS, StockRank, sample_mask, stock_pixels
from tests.support.requests import sample_picture
from tests.support.selection import slow_except
from tests.support.server import wait_until
from tests.support.stock import Stock, assert_same_picture
from tests.support.stock_variants import stock_engine

REQUEST = OTHERS["sdxl-modular"].request


@pytest.fixture(scope="module")
def sdxl(other):
    return StockRank(other("sdxl-modular"))


def test_a_scale_lasts_for_one_request(sdxl, other):
    unscaled = {name: value for name, value in REQUEST.items() if name != "guidance_scale"}
    sdxl.pixels(**REQUEST)
    assert_same_picture(sdxl.pixels(**unscaled), stock_pixels(Stock(other("sdxl-modular")).pipe, **unscaled))


@pytest.mark.parametrize("more", [{}, dict(mask_image=sample_mask())], ids=["picture", "mask"])
def test_its_blocks_take_a_picture_and_a_mask(more, sdxl, other):
    request = dict(REQUEST, image=sample_picture(), strength=0.7, **more)
    assert_same_picture(sdxl.pixels(**request), stock_pixels(Stock(other("sdxl-modular")).pipe, **request))
    assert sdxl.courses[-1].steps == 2


@pytest.mark.parametrize("name", ["strength", "guess_mode", "ip_adapter_image", "prompt_embeds", "made_up"])
def test_an_input_that_would_be_ignored_or_is_no_plain_value_is_refused(name, sdxl):
    with pytest.raises(RequestError) as refusal:
        sdxl.job(**{name: 1})
    assert refusal.value.param == name


def test_a_saved_guider_is_the_default(other, tmp_path):
    folder = shutil.copytree(other("sdxl-modular"), tmp_path / "model")
    guider = df.ClassifierFreeGuidance(guidance_scale=2.0, guidance_rescale=0.7)
    guider.save_pretrained(folder / "guider")
    entry = ["diffusers", "ClassifierFreeGuidance", {"subfolder": "guider"}]
    change_index(folder, guider=entry)
    rank, pipe = StockRank(folder), Stock(other("sdxl-modular")).pipe
    pipe.update_components(guider=guider)
    assert rank.model.checkpoint.call["guidance_scale"]["default"] == 2
    assert_same_picture(rank.pixels(**REQUEST), stock_pixels(pipe, **REQUEST))


def change_index(folder, **entries):
    index = folder / "modular_model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | entries))


@pytest.mark.parametrize("name", slow_except(["ernie-modular", "helios-modular"], "ernie-modular"))
def test_a_cancelled_request_stops_and_the_next_is_right(name, other):
    request, steps = OTHERS[name].request, []
    with stock_engine(other(name)) as engine:
        slow = Request("a", request | dict(num_inference_steps=500))
        ticket = engine.submit(slow, lambda done, _: (steps.append(done), done > 1 and ticket.cancel()))
        (following,) = engine.submit(Request("a cat", request, seed=0)).result().outputs
        wait_until(ticket.cancelled)
    assert 1 < max(steps) < 400
    assert_same_picture(following.data, stock_pixels(Stock(other(name)).pipe, **request))


@pytest.mark.slow
def test_its_sound_comes_with_the_clip(other):
    request = {name: value for name, value in OTHERS["ltx2-modular"].request.items() if name != "guidance_scale"}
    output = StockRank(other("ltx2-modular")).output(**request)
    generator = torch.Generator().manual_seed(0)
    audio = Stock(other("ltx2-modular")).pipe(prompt="a cat", generator=generator, **request, output="audio")
    np.testing.assert_allclose(output.sound.samples, audio[0], atol=1e-4)
    assert (output.sound.rate, output.fps, output.extras) == (24000, 24, {})


def test_a_checkpoints_own_code_is_never_run(other, tmp_path):
    folder = shutil.copytree(other("ernie-modular"), tmp_path / "model")
    (folder / "block.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "modular_config.json").write_text('{"auto_map": {"ModularPipelineBlocks": "block.Own"}}')
    with pytest.raises(CheckpointError, match="code is never run"):
        open_model(build_config(model=folder))
    with pytest.raises(SystemExit, match=r"has no blocks 'Own'.* code is never run"):
        describe("ErnieImageModularPipeline", "Own")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pipeline", "reason"),
    [
        ("MiniMaxMusic3ModularPipeline", "neither pictures nor video"),
        ("KandinskyS2VModularPipeline", "needs its input 'audio'"),
        ("WanAnimate2ModularPipeline", "needs its input 'driving_video'"),
        ("KandinskyV22Pipeline", "needs its input 'image_embeds'"),
    ],
)
def test_a_pipeline_that_no_request_could_run_is_refused_with_the_reason(pipeline, reason):
    with pytest.raises(SystemExit, match=reason):
        describe(pipeline)
