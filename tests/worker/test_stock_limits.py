"""A stock pipeline obeys the limits, whatever its own arguments say."""

import re
from dataclasses import replace

import diffusers
import pytest
from PIL import Image

from impasto.catalog import pipeline_arguments as known
from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.families import FamilySpec
from impasto.catalog.model import Model
from impasto.catalog.pipeline import card_of, settings_of
from impasto.catalog.resolve import resolve_defaults, resolve_settings
from impasto.errors import RequestError
from impasto.request import Request
from impasto.server.guards.limits import check_limits
from impasto.server.options import HttpOptions
from impasto.worker.pipeline_sizes import SizeGuard
from impasto.worker.signature import describe
from tests.support.stock import Stock, assert_same_picture
from tests.support.stock_variants import as_pipeline, stock_engine

LIMIT = 16384
SMALL = dict(width=96, height=64, num_inference_steps=2, max_sequence_length=16)


@pytest.fixture(scope="module")
def kontext(checkpoint, tmp_path_factory):
    folder = as_pipeline("FluxKontextPipeline", checkpoint("flux1"), tmp_path_factory.mktemp("kontext") / "model")
    with stock_engine(folder, diffusion_load_format="diffusers", max_generated_image_size=LIMIT) as engine:
        yield engine


@pytest.fixture
def resolve(tmp_path):
    """Resolves a request against the real call of a pipeline, which needs no weights."""

    def resolved(pipeline, pictures=(), **settings):
        call = describe(pipeline)
        (tmp_path / "model_index.json").write_text(f'{{"_class_name": "{pipeline}"}}')
        family = FamilySpec(name=pipeline, pipeline=pipeline, implementation="", settings=settings_of(call))
        model = Model(replace(Checkpoint(tmp_path, None), call=call), family, card_of(call), 1, 0)
        request = Request("a cat" if "prompt" in call else "", settings, pictures=pictures)
        return resolve_settings(model, resolve_defaults(model, {}), request, max_pixels=1024**2)

    return resolved


def test_kontext_makes_the_size_that_is_asked_for(kontext):
    (output,) = kontext.submit(Request("a cat", SMALL, seed=1)).result().outputs
    assert output.data.shape == (64, 96, 3)
    assert_same_picture(output.data, Stock(kontext.config.model).pixels("a cat", 1, **SMALL, max_area=96 * 64))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_inference_steps=2), "would work at 1024x1024, over the limit of 16384"),
        (SMALL | dict(width=32, height=32, max_area=LIMIT), "makes 128x128 of these settings, and not width 32"),
    ],
)
def test_a_size_that_the_pipeline_chooses_is_refused_before_any_step(settings, message, kontext):
    steps = []
    ticket = kontext.submit(Request("a cat", settings), lambda done, _: steps.append(done))
    with pytest.raises(RequestError, match=message) as refusal:
        ticket.result()
    assert (refusal.value.param, any(steps)) == ("size", False)


@pytest.mark.parametrize(
    ("pipeline", "settings", "param"),
    [
        ("FluxKontextPipeline", dict(max_area=2**21), "max_area"),
        ("FluxKontextPipeline", dict(max_sequence_length=10**6), "max_sequence_length"),
        ("FluxKontextPipeline", dict(sigmas=[0.5] * 1001), "sigmas"),
        ("QwenImage21Pipeline", dict(output_resolution=2048), "output_resolution"),
        ("StableDiffusionXLPipeline", dict(timesteps=list(range(1001))), "timesteps"),
        ("StableDiffusionXLPipeline", dict(num_images_per_prompt=2), "num_images_per_prompt"),
        ("StableCascadeCombinedPipeline", dict(prior_num_inference_steps=10**6), "prior_num_inference_steps"),
        ("CogVideoXPipeline", dict(num_videos_per_prompt=2), "num_videos_per_prompt"),
        ("LattePipeline", dict(video_length=2000), "video_length"),
        ("SanaVideoPipeline", dict(frames=2000), "frames"),
        ("LTX2ConditionPipeline", dict(max_seconds=3600), "max_seconds"),
        ("StableDiffusionPanoramaPipeline", dict(height=1024), "size"),  # its default width is 2048
        ("StableDiffusionUpscalePipeline", dict(pictures=[Image.new("RGB", (512, 512))]), "size"),
    ],
)
def test_an_argument_over_a_limit_is_refused_by_its_name(pipeline, settings, param, resolve):
    with pytest.raises(RequestError) as refusal:
        resolve(pipeline, **settings)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("pipeline", "settings", "flag"),
    [
        ("StableDiffusionXLPipeline", dict(timesteps=list(range(51))), "--max-steps"),
        ("FluxKontextPipeline", dict(sigmas=[0.5] * 51), "--max-steps"),
        ("StableCascadeCombinedPipeline", dict(prior_num_inference_steps=51), "--max-steps"),
        ("LattePipeline", dict(video_length=51), "--max-frames"),
    ],
)
def test_the_servers_limits_see_steps_and_frames_under_any_name(pipeline, settings, flag, resolve):
    options = HttpOptions(max_steps=50, max_frames=50)
    check_limits(dict(resolve(pipeline)), options)
    with pytest.raises(RequestError, match=flag):
        check_limits(dict(resolve(pipeline, **settings)), options)


def test_a_clips_length_and_rate_reach_the_call_under_its_own_names(resolve):
    assert resolve("LattePipeline", num_frames=8).arguments["video_length"] == 8
    assert resolve("LTXPipeline", fps=30).arguments["frame_rate"] == 30
    assert resolve("LTXPipeline").frame_rate == 25


def test_an_input_picture_is_brought_within_the_limit(resolve):
    settings = resolve("FluxKontextPipeline", [Image.new("RGB", (4096, 1024))], _auto_resize=False)
    assert settings.inputs.references[0].image.size == (2048, 512)


def test_an_upscaler_gets_the_input_that_makes_the_size(resolve):
    settings = resolve("StableDiffusionUpscalePipeline", [Image.new("RGB", (512, 512))], width=256, height=128)
    assert settings.inputs.references[0].image.size == (64, 32)


def test_a_size_may_be_rounded_or_binned_but_not_replaced(resolve):
    settings = resolve("PixArtSigmaPipeline", width=500, height=300)
    guard = SizeGuard(settings, max_pixels=1024**2, bins_sizes=True)
    guard.check_planned(1280, 768)
    guard.check_made(512, 320)
    for size in ((1280, 768), (64, 64)):
        with pytest.raises(RequestError, match="not width 500 and height 300; use_resolution_binning=false"):
            guard.check_made(*size)


# Whole numbers that sound like an amount of work, and add none: they pick a part, or only condition the model.
HARMLESS = {
    "ar_step", "causal_block_size", "condition_num_frames", "decode_chunk_size", "edit_cooldown_steps",
    "edit_warmup_steps", "frame_index", "jump_length", "mixed_precision_first_steps", "mixed_precision_last_steps",
    "num_conditional_frames", "num_first_chunk_conditional_frames", "num_latent_conditional_frames",
    "num_temporal_reasoning_steps", "spatial_patch_size", "temporal_patch_size", "vae_batch_size", "zero_steps",
}  # fmt: skip


@pytest.mark.slow
def test_every_amount_of_work_in_the_installed_pipelines_is_known():
    sounds_like_work = re.compile(r"size|area|resolution|frame|length|step|tokens|width|height|^num_|_per_")
    held = {"width", "height", "num_frames", *known.CLIP_ALIASES, *known.AREAS, *known.CEILINGS}
    found = set()
    for pipeline in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        try:
            call = describe(pipeline)
        except SystemExit:  # it cannot be served
            continue
        found |= {name for name, each in call.items() if each["type"] == "int" and sounds_like_work.search(name)}
    assert "max_area" in found
    assert {name for name in found - held if not known.counts_steps(name)} == HARMLESS
