"""Starting from a picture, a mask or a video gives what the stock pipelines give."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from impasto.messages import Decode, Step
from impasto.models.joint import pack
from impasto.request import Noise
from tests.support.canvases import StockVariant, canvas_request, normalised_mean, pixels_at, sample_mask, steered
from tests.support.rank import Rank
from tests.support.requests import sample_picture
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture, levels_apart

# For each family that has them: diffusers' pipelines without a mask and with one.
PIPELINES = {
    "z-image": ("ZImageImg2ImgPipeline", "ZImageInpaintPipeline"),
    "qwen-image": ("QwenImageImg2ImgPipeline", "QwenImageInpaintPipeline"),
    "flux1": ("FluxImg2ImgPipeline", "FluxInpaintPipeline"),
    "flux1-schnell": ("FluxImg2ImgPipeline", "FluxInpaintPipeline"),
    "sd3-medium": ("StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline"),
    "qwen-edit": (None, "QwenImageEditInpaintPipeline"),
    "flux2-klein": (None, "Flux2KleinInpaintPipeline"),
    "flux2-distilled": (None, "Flux2KleinInpaintPipeline"),
}


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


def for_stock(family, masked, **changes):
    """A request whose size stock can follow: some of its pipelines take the size from the picture alone."""
    request = canvas_request(family, masked, num_inference_steps=7) | changes
    if family.startswith(("z-image", "flux2", "qwen-edit")):
        del request["width"], request["height"]
    return request


def stock_pixels(stock, family, request, **replaced):
    plain, inpainting = PIPELINES[family]
    if request["mask"] is None and plain is not None:
        return StockVariant(stock(family), plain, **replaced).pixels(**request)
    variant = StockVariant(stock(family), inpainting, **replaced)
    request = request | dict(mask=request["mask"] or Image.new("L", request["pictures"][0].size, "white"))
    if family.startswith("sd3"):  # its pipeline forgets the VAE's shift as it decodes, which its other two do not
        vae = variant.pipe.vae
        latents = torch.tensor(variant.latents(**request)) / vae.config.scaling_factor + vae.config.shift_factor
        with torch.no_grad():
            return variant.pipe.image_processor.postprocess(vae.decode(latents).sample)[0]
    return variant.pixels(**request)


@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("family", slow_except(PIPELINES, "z-image", "qwen-image", "flux1", "qwen-edit", "flux2-klein"))
def test_a_strength_gives_stocks_picture(family, masked, rank, stock):
    request = for_stock(family, masked, strength=0.5)  # 3.5 steps, which become 4
    assert_same_picture(rank(family).one(**request), stock_pixels(stock, family, request))


@pytest.mark.parametrize(
    ("family", "masked"),
    slow_except(
        [(family, masked) for family, (plain, _) in PIPELINES.items() for masked in (False, True) if plain],
        ("z-image", True),
        ("sd3-medium", True),
    ),
)
def test_the_default_strength_is_stocks(family, masked, rank, stock):
    request = for_stock(family, masked, num_inference_steps=10)
    assert_same_picture(rank(family).one(**request), stock_pixels(stock, family, request))


@pytest.mark.parametrize("family", slow_except(["qwen-edit", "flux2-klein", "flux2-distilled"], "flux2-distilled"))
def test_an_editor_redraws_all_that_its_mask_frees_by_default(family, rank, stock):
    request = for_stock(family, masked=True, num_inference_steps=4)
    assert_same_picture(rank(family).one(**request), stock_pixels(stock, family, request | dict(strength=1.0)))


@pytest.mark.slow
@pytest.mark.parametrize("strength", [0.01, 1.0])
@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux1", "sd3-medium"])
def test_the_least_and_the_most_strength_are_stocks(family, strength, rank, stock):
    request = for_stock(family, masked=True, strength=strength)
    assert_same_picture(rank(family).one(**request), stock_pixels(stock, family, request))


@pytest.mark.slow
def test_klein_scales_a_large_picture_twice_and_reads_the_others_as_stock_does(rank, stock):
    request = for_stock("flux2-distilled", masked=False, num_inference_steps=2, strength=0.5)
    large = sample_picture(4, (1300, 900))
    other = sample_picture(5, (70, 90))
    request |= dict(pictures=[large], mask=sample_mask(large.size))
    expected = stock_pixels(stock, "flux2-distilled", request | dict(image_reference=other))
    assert_same_picture(rank("flux2-distilled").one(**request | dict(pictures=[large, other])), expected)


def test_outputs_of_one_generator_share_its_sample_of_the_picture_as_in_stock(rank, stock):
    request = for_stock("flux1", masked=False)
    variant = StockVariant(stock("flux1"), "FluxImg2ImgPipeline")
    expected = variant.run(**request, output_type="pil", num_images_per_prompt=2)[1]
    state = torch.Generator().manual_seed(request["seed"]).get_state().numpy().tobytes()
    with patch("impasto.engine.intake._Draw.noise", lambda *_: [Noise(state=state, skip=1)]):
        assert_same_picture(rank("flux1").one(**request), expected)


@contextmanager
def with_scheduler(rank, kind, **config):
    """The rank, with another scheduler than its checkpoint's. It yields one like it for stock."""
    with patch.object(rank.family.denoiser, "scheduler", kind(**config)):
        yield kind(**config)


FLOW = dict(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3.0)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (diffusers.UniPCMultistepScheduler, FLOW),
        (diffusers.FlowMatchHeunDiscreteScheduler, dict(shift=3.0)),
        slow(diffusers.DPMSolverMultistepScheduler, FLOW),
        slow(diffusers.FlowMatchEulerDiscreteScheduler, dict(shift=3.0)),
    ],
)
def test_wan_from_a_video_gives_stocks_clip_under_each_scheduler(kind, config, rank, stock):
    request = canvas_request("wan21", num_inference_steps=7, strength=0.5)  # 3.5 steps, which become 3
    with with_scheduler(rank("wan21"), kind, **config) as scheduler:
        expected = StockVariant(stock("wan21"), "WanVideoToVideoPipeline", scheduler=scheduler).pixels(**request)
        assert_same_picture(rank("wan21").one(**request), expected)


def test_wans_default_strength_and_its_rounding_of_frames_are_stocks(rank, stock):
    request = canvas_request("wan21", num_inference_steps=5, num_frames=8)
    expected = StockVariant(stock("wan21"), "WanVideoToVideoPipeline").pixels(**request)
    assert len(expected) == 5
    assert_same_picture(rank("wan21").one(**request), expected)


# Where diffusers has no such pipeline, its ordinary one runs, with the latents set by hand after each step.


def stock_canvas(family, vae, picture, size):
    pixels = pixels_at(picture, size)
    if not family.startswith("qwen"):
        return normalised_mean(vae, pixels)
    if family == "qwen-layered":  # the whole, its first layer, and a transparent second one
        pixels = torch.cat([pixels, pixels, torch.full_like(pixels, -1)])
    return normalised_mean(vae, pixels[:, :, None])[:, :, 0]


WITHOUT_A_PIPELINE = [
    "ovis",
    "longcat",
    "longcat-edit",
    "flux2-dev",
    "qwen-edit-2509",
    "qwen-edit-2511",
    "qwen-layered",
]


@pytest.mark.parametrize("masked", [slow(False, id="whole"), pytest.param(True, id="masked")])
@pytest.mark.parametrize("family", slow_except(WITHOUT_A_PIPELINE, "ovis", "longcat-edit", "qwen-layered"))
def test_without_such_a_pipeline_it_equals_the_ordinary_one_steered_by_hand(family, masked, rank, stock):
    size = (128, 96)
    request = canvas_request(family, masked, size, num_inference_steps=5)
    ours = rank(family).one(**request, strength=0.6)
    pipe = stock(family).pipe
    canvas = stock_canvas(family, pipe.vae, request["pictures"][0], size)
    may_change = None
    if mask := request.pop("mask"):
        white = torch.tensor(np.array(mask))[None, None] / 255
        zoom = size[0] // canvas.shape[-1]
        shares = white[..., ::zoom, ::zoom]
        if family == "flux2-dev":  # as klein's pipeline has it
            shares = F.interpolate(F.interpolate(white, scale_factor=0.5 / zoom, mode="bilinear"), scale_factor=2)
        may_change = pack(shares.expand_as(canvas))
    with steered(pipe.scheduler, pack(canvas), 2, may_change):
        if family in ("ovis", "longcat"):
            del request["pictures"]
        assert_same_picture(ours, stock(family).pixels(**request))


@pytest.mark.parametrize("family", ["wan22", "wan22-5b"])
def test_wan_22_from_a_video_equals_its_ordinary_pipeline_steered_by_hand(family, rank, stock):
    request = canvas_request(family, num_inference_steps=10)
    ours = rank(family).one(**request, strength=0.9)  # which starts above the boundary of the two transformers
    pipe = stock(family).pipe
    frames = [pixels_at(Image.fromarray(frame), (96, 64)) for frame in request.pop("video").array]
    with steered(pipe.scheduler, normalised_mean(pipe.vae, torch.stack(frames, dim=2)), first_step=1):
        assert_same_picture(ours, stock(family).pixels(**request))


@pytest.mark.parametrize("family", slow_except(["omnigen2", "hunyuan", "hunyuan-instruct"], "omnigen2", "hunyuan"))
def test_a_family_that_diffusers_lacks_takes_the_last_steps_of_its_ordinary_request(family, rank):
    """Its ordinary request is held to upstream's results. Here that is steered by hand, through the same stages."""
    own = rank(family)
    request = canvas_request(family, masked=True, num_inference_steps=5)
    if family == "omnigen2":
        request["cfg_range"] = (0.0, 0.6)  # of the whole schedule
    ours = own.one(**request, strength=0.6)
    size = ours.shape[1::-1]
    with torch.no_grad():
        canvas = own.family.encoder.vae.latents_of(pixels_at(request["pictures"][0], size))
    white = torch.tensor(np.array(request.pop("mask").resize(size, Image.Resampling.LANCZOS)) >= 128).float()
    zoom = size[0] // canvas.shape[-1]
    if family == "hunyuan":
        del request["pictures"]
    job = own.job("by-hand", **request)
    own.admit(job)
    own.finish_preparing()
    running = own.runner.denoising.jobs[job.id]
    with steered(running.state.scheduler, canvas, 2, white[::zoom, ::zoom]):
        assert_same_picture(ours, own_result(own, job))


def own_result(rank, job):
    while rank.runner.execute(Step([job.id])).courses[job.id].steps_left:
        pass
    return rank.runner.execute(Decode([job.id])).outputs[job.id].data


@pytest.mark.parametrize("family", slow_except(["qwen-edit-2509", "flux2-dev", "longcat-edit"], "qwen-edit-2509"))
def test_an_editor_at_full_strength_draws_what_it_draws_without_one(family, rank):
    request = canvas_request(family, size=(128, 96))
    plain = rank(family).one(**request)
    assert_same_picture(rank(family).one(**request, strength=1), plain)
    assert levels_apart(rank(family).one(**request, strength=0.5), plain) > 20
