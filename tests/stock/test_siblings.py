"""A request with a picture or a mask goes to the pipeline that takes it, over the same weights."""

import diffusers as df
import numpy as np
import pytest
import torch
from PIL import Image

from impasto.errors import RequestError
from impasto.worker.signature import describe_with_siblings
from tests.support.other_pipelines import OTHERS, StockRank, sample_mask, sibling, stock_pixels
from tests.support.requests import sample_picture
from tests.support.selection import slow_except
from tests.support.stock import Stock, assert_same_picture

PICTURE = sample_picture()


@pytest.fixture(scope="module")
def sdxl(other):
    return StockRank(other("sdxl"), default_sampling_params=dict(strength=0.5))


@pytest.mark.parametrize("name", slow_except(["sdxl", "sd15", "chroma"], "sdxl"))
def test_text_a_picture_and_a_mask_each_give_their_stock_pipelines_picture(name, other):
    rank, pipe, request = StockRank(other(name)), Stock(other(name)).pipe, OTHERS[name].request
    stem = type(pipe).__name__.removesuffix("Pipeline")
    redraw = dict(request, image=PICTURE, strength=0.7)
    masked = dict(redraw, mask_image=sample_mask())
    unsized = {key: value for key, value in redraw.items() if key not in ("width", "height")}
    from_picture = sibling(pipe, getattr(df, f"{stem}Img2ImgPipeline"))
    assert_same_picture(rank.pixels(**unsized), stock_pixels(from_picture, **redraw if name == "chroma" else unsized))
    with_mask = sibling(pipe, getattr(df, f"{stem}InpaintPipeline"))
    assert_same_picture(rank.pixels(**masked), stock_pixels(with_mask, **masked))
    assert_same_picture(rank.pixels(**request), stock_pixels(pipe, **request))


def test_the_siblings_hold_no_weights_of_their_own(sdxl):
    first, *others = sdxl.runner._pipelines._pipelines.values()
    models = {name: part for name, part in first.components.items() if isinstance(part, torch.nn.Module)}
    assert len(others) == 2
    assert all(getattr(other, name) is model for other in others for name, model in models.items())


def test_a_default_strength_is_for_the_requests_that_have_a_picture(sdxl):
    assert "strength" not in sdxl.job().settings.arguments
    assert sdxl.job(image=PICTURE).settings.arguments["strength"] == 0.5


def test_a_size_holds_where_the_sibling_has_no_argument_for_one(sdxl):
    assert sdxl.pixels(image=PICTURE, width=64, height=80, num_inference_steps=2).shape == (80, 64, 3)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("asked", "size"), [({}, (120, 88)), (dict(width=240), (240, 176)), (dict(height=48), (64, 48))]
)
def test_the_sides_that_are_left_open_follow_the_picture(asked, size, masked, sdxl):
    picture = sample_picture(size=(120, 88))
    mask = dict(mask_image=sample_mask().resize(picture.size)) if masked else {}
    assert sdxl.pixels(image=picture, num_inference_steps=2, **mask, **asked).shape[1::-1] == size


@pytest.mark.parametrize("masked", [False, True])
def test_a_photograph_over_the_limit_is_redrawn_within_it(masked, other):
    picture = sample_picture(size=(256, 192))
    mask = dict(mask_image=sample_mask().resize(picture.size)) if masked else {}
    rank = StockRank(other("sdxl"), max_generated_image_size=128 * 96)
    assert rank.pixels(image=picture, strength=0.5, num_inference_steps=2, **mask).shape == (96, 128, 3)


def test_only_the_part_around_the_mask_is_redrawn_as_in_stock(sdxl, other):
    picture = sample_picture(size=(128, 96))
    mask = Image.new("L", picture.size)
    mask.paste(255, (16, 24, 48, 56))
    request = dict(prompt="a cat", image=picture, mask_image=mask, padding_mask_crop=8, num_inference_steps=4)
    pipe = sibling(Stock(other("sdxl")).pipe, df.StableDiffusionXLInpaintPipeline)
    generator = torch.Generator().manual_seed(1)
    (expected,) = pipe(**request, width=128, height=96, strength=0.5, generator=generator).images
    ours = sdxl.pixels(**request, seed=1)
    assert_same_picture(ours, np.asarray(expected))
    assert np.array_equal(ours[:, 64:], np.asarray(picture)[:, 64:])


@pytest.mark.parametrize("name", ["sdxl", "sdxl-modular"])
def test_a_pipelines_own_strength_that_leaves_no_step_is_refused(name, other):
    with pytest.raises(RequestError, match="leaves no step"):
        StockRank(other(name)).pixels(image=PICTURE, num_inference_steps=3)


def test_a_size_that_leaves_no_latents_is_refused(other):
    with pytest.raises(RequestError, match="too small") as refusal:
        StockRank(other("chroma")).pixels(width=8, height=8, num_inference_steps=2)
    assert refusal.value.param == "size"


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        (dict(strength=0.5), "strength", "needs an input image"),
        (dict(image=PICTURE, padding_mask_crop=8), "padding_mask_crop", "with a mask"),
        (dict(image=PICTURE, strength=1.5), "strength", "at most 1"),
        (dict(image=PICTURE, strength=0.1, num_inference_steps=2), "strength", "leaves no step"),
        (dict(mask_image=sample_mask()), "mask", "needs an input image"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(request_, param, message, sdxl):
    with pytest.raises(RequestError, match=message) as refusal:
        sdxl.pixels(**request_)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("pipeline", "siblings"),
    [
        ("StableDiffusionXLImg2ImgPipeline", ["StableDiffusionXLInpaintPipeline"]),
        ("StableDiffusionXLInpaintPipeline", []),
        ("StableDiffusionControlNetPipeline", []),  # whose `image` is the control picture
        ("KandinskyV22CombinedPipeline", ["KandinskyV22Img2ImgCombinedPipeline"]),  # it inpaints with other weights
        ("SanaPipeline", []),
    ],
)
def test_only_a_pipeline_that_fits_the_weights_is_a_sibling(pipeline, siblings):
    assert list(describe_with_siblings(pipeline)) == [pipeline, *siblings]
