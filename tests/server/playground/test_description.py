"""What the page is told of each kind of model."""

import pytest
from PIL import Image

from impasto.catalog.model import open_model
from impasto.catalog.resolve import resolve_settings
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.request import Request
from impasto.server.playground.form import describe_form
from tests.support.checkpoints import FAMILIES
from tests.support.requests import plain_request


@pytest.fixture
def form_of(checkpoint):
    def form_of(family):
        model = open_model(config := build_config(model=checkpoint(family)))
        return describe_form(model, Intake(model, config).defaults)

    return form_of


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("flux1", {"sample_solver", "strength", "guidance_scale", "true_cfg_scale", "negative_prompt"}),
        ("flux2-distilled", {"sample_solver", "strength", "guidance_scale"}),
        ("hunyuan", {"sample_solver", "strength", "guidance_scale"}),
        ("sdxl", {"strength", "guidance_scale", "negative_prompt"}),
    ],
)
def test_the_form_has_the_settings_that_the_model_takes(family, settings, form_of):
    assert form_of(family)["defaults"].keys() == {"width", "height", "num_inference_steps"} | settings


@pytest.mark.slow
def test_a_default_that_means_more_when_it_is_named_is_not_filled_in(form_of):
    form = form_of("qwen-image")
    assert (form["defaults"]["true_cfg_scale"], form["defaults"]["negative_prompt"]) == (4, None)
    assert form["presets"].keys() == {"width", "height", "num_inference_steps"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "inputs", "has_strength"),
    [
        ("qwen-image", {"image", "mask"}, True),
        ("wan21", {"video_reference"}, True),
        ("wan-vace", {"image", "last_image", "reference_images", "video_reference", "mask", "mask_video"}, False),
        ("minimax-h3", {"image", "last_image", "reference_images", "video_reference", "audio"}, False),
    ],
)
def test_the_form_has_the_inputs_that_the_model_takes(family, inputs, has_strength, form_of):
    form = form_of(family)
    assert (form["inputs"].keys(), "strength" in form["defaults"]) == (inputs, has_strength)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_sending_the_filled_in_defaults_changes_no_familys_request(family, checkpoint):
    model = open_model(config := build_config(model=checkpoint(family)))
    defaults = Intake(model, config).defaults
    form = describe_form(model, defaults)
    inputs = {name: files for name, files in plain_request(family).items() if name in ("pictures", "voices")}
    if "mask" in form["inputs"] and form["inputs"]["mask"]["least"]:
        inputs["mask"] = Image.new("L", inputs["pictures"][0].size, 255)
    left_blank = ("width", "height") if "pictures" in inputs else ()
    presets = {name: value for name, value in form["presets"].items() if name not in left_blank}
    plain, filled = (resolve_settings(model, defaults, Request("a cat", asked, **inputs)) for asked in ({}, presets))
    assert "num_inference_steps" in presets
    assert (filled.model_dump(), filled.warnings) == (plain.model_dump(), plain.warnings)
