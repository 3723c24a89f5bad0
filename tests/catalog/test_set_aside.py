"""Which settings are set aside, or read as vLLM-Omni reads them, by model and mode. No process is started."""

from functools import cache

import pytest
from prometheus_client import CollectorRegistry

from impasto.api.params import OmniDiffusionSamplingParams, build_request, gather_options
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.engine.set_aside_tally import SetAsideTally
from impasto.errors import ConfigError, RequestError
from impasto.request import Request
from tests.support.canvases import sample_mask
from tests.support.checkpoints import FAMILIES
from tests.support.rank import Rank
from tests.support.requests import plain_request, sample_picture
from tests.support.selection import slow
from tests.support.stock import assert_same_picture, levels_apart


@pytest.fixture(scope="module")
def intake(checkpoint):
    model = cache(lambda family: open_model(build_config(model=checkpoint(family)), weights=False))
    return lambda family, **settings: Intake(model(family), build_config(**settings))


def job_of(intake, family, settings, **mode):
    pictures = [sample_picture()] * (family in ("qwen-edit", "wan21-i2v"))
    size = dict.fromkeys(("width", "height"), 4 * FAMILIES[family].token_side)
    return intake(family, **mode).jobs("id", Request("a cat", size | settings, seed=0, pictures=pictures))[0]


@pytest.mark.parametrize(
    ("family", "applied", "dropped"),
    [
        ("qwen-edit", {}, dict(guidance_scale=7.5)),
        ("qwen-image", dict(true_cfg_scale=2), dict(strength=0.6, num_frames="81", fps=16, made_up={"a": 1})),
        ("qwen-image", {}, dict(cfg_normalize=True, enable_frame_interpolation=True)),
        ("z-image", dict(guidance_scale=30), dict(true_cfg_scale=4.0, layers=3)),
        ("flux2-distilled", {}, dict(negative_prompt="blurry")),
        ("wan21", dict(guidance_scale=4), dict(guidance_scale_2=4.0, boundary_ratio=0.875)),
        ("wan21", {}, dict(generate_sound=True, aspect_ratio="16:9", frame_interpolation_exp=2)),
        ("wan21-i2v", {}, dict(guidance_scale_2=2.0, strength=0.5)),
        ("wan22", dict(guidance_scale_2=2.0, boundary_ratio=0.5), dict(true_cfg_scale=4.0)),
        slow("hunyuan", {}, dict(negative_prompt="blurry")),
        slow("sdxl", dict(eta=0.5), dict(true_cfg_scale=4.0, fps=8, made_up=1, output_type="pil")),
    ],
)
def test_a_request_runs_as_it_would_without_what_is_set_aside(family, applied, dropped, intake):
    job = job_of(intake, family, applied | dropped, omni=True)
    assert job.set_aside == tuple(sorted(dropped))
    assert job.settings == job_of(intake, family, applied).settings
    for name, value in dropped.items():
        for mode in ({}, dict(omni=True, strict_settings=True)):
            if name != "true_cfg_scale" or "guidance_scale" not in applied:  # a pair only warns
                with pytest.raises(RequestError) as refusal:
                    job_of(intake, family, applied | {name: value}, **mode)
                assert (refusal.value.param, "With --omni" in str(refusal.value)) == (name, not mode)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        # vLLM-Omni would make another picture.
        ("qwen-image", "prompt_embeds", [[0.1]]),
        ("z-image", "cfg_normalize", True),
        ("flux2-dev", "negative_prompt", "blurry"),
        ("flux2-dev", "caption_upsample_temperature", 0.15),
        ("wan21", "enable_frame_interpolation", True),
        ("wan21", "guidance_scale_2", 2.0),
        ("ltx2", "decode_timestep", 0.05),
        # Bad values.
        ("qwen-image", "guidance_scale", -1),
        ("qwen-image", "guidance_scale", float("nan")),
        ("qwen-image", "strength", 1.5),
        ("qwen-image", "num_frames", 0),
        ("qwen-image", "fps", "fast"),
        ("qwen-image", "num_inference_steps", 0),
        ("wan21", "boundary_ratio", 2),
    ],
)
def test_what_would_matter_there_and_a_bad_value_are_refused_in_either_mode(family, name, value, intake):
    for mode in ({}, dict(omni=True)):
        with pytest.raises(RequestError) as refusal:
            job_of(intake, family, {name: value}, **mode)
        assert (refusal.value.param, "--omni" in str(refusal.value)) == (name, False)


def test_the_defaults_that_clients_always_send_are_not_named(intake):
    sent = dict(num_frames=1, layers=4, eta=0.0, enable_frame_interpolation="false", made_up=None)
    assert job_of(intake, "qwen-image", sent, omni=True).set_aside == ()


def test_urgency_is_set_aside_only_where_the_order_is_kept(intake):
    assert job_of(intake, "qwen-image", dict(priority=3), omni=True).priority == 3
    job = job_of(intake, "qwen-image", dict(priority=3), omni=True, scheduling_policy="fifo")
    assert (job.priority, job.set_aside) == (0, ("priority",))


def test_an_operators_default_is_set_aside_too(intake, caplog):
    defaults = dict(default_sampling_params=dict(guidance_scale=7.5, num_inference_steps=7))
    assert intake("qwen-edit", omni=True, **defaults).defaults.num_inference_steps == 7
    assert "setting aside 'guidance_scale'" in caplog.text
    with pytest.raises(ConfigError, match="guidance_scale"):
        intake("qwen-edit", **defaults)


def test_a_refusal_lists_this_models_settings(intake):
    with pytest.raises(RequestError, match=r"the supported settings are .*cfg_truncation, .*seed") as refusal:
        job_of(intake, "z-image", dict(made_up=1))
    assert "true_cfg_scale" not in str(refusal.value)


@pytest.mark.parametrize(
    ("mode", "takes_field", "takes_keyword"),
    [
        ({}, True, False),
        (dict(omni=True), True, True),
        (dict(strict_settings=False), True, True),
        (dict(strict_settings=True), False, False),
    ],
)
def test_python_sets_aside_a_field_of_the_params_and_refuses_a_keyword(mode, takes_field, takes_keyword, intake):
    params = OmniDiffusionSamplingParams(guidance_scale=7.5, extra_args=dict(use_norm=True))
    calls = [
        (params, {}, takes_field, ("guidance_scale", "use_norm")),
        (None, dict(hieght=3), takes_keyword, ("hieght",)),
    ]
    for given, keywords, is_taken, names in calls:
        request = build_request("a cat", gather_options(given, keywords))
        if is_taken:
            assert intake("qwen-image", **mode).jobs("id", request)[0].set_aside == names
        else:
            with pytest.raises(RequestError):
                intake("qwen-image", **mode).jobs("id", request)


def test_made_up_names_cannot_fill_the_metrics_or_the_log(caplog):
    tally = SetAsideTally(registry := CollectorRegistry(), ["height"])
    tally.note(["hieght", "fps", "fps", "my private dog", *(f"name_{number}" for number in range(1000))])
    samples = [each for metric in registry.collect() for each in metric.samples if each.name.endswith("_total")]
    assert {each.labels["setting"]: each.value for each in samples} == {"fps": 2, "other": 1002}
    assert (len(caplog.records), caplog.text.count("'fps'")) == (201, 1)
    assert "did you mean 'height'" in caplog.text
    assert "private" not in caplog.text


def test_wans_size_is_rounded_down_as_there_and_the_answer_says_so(intake):
    job = job_of(intake, "wan21", dict(width="640", height="360"), omni=True)
    assert (job.settings.size, job.adjusted) == ("640x352", {"height": 352})
    assert job.warnings == ("height is taken as 352, for vLLM-Omni's result",)
    with pytest.raises(RequestError, match="multiple of 16"):
        job_of(intake, "wan21", dict(width=640, height=360))


def test_each_of_wans_scales_turns_its_own_guidance_on_as_there(checkpoint, stock):
    rank = Rank(checkpoint("wan22"), omni=True)

    def clip(high, low, make=rank.one):
        return make(**plain_request("wan22", num_inference_steps=4, guidance_scale=high, guidance_scale_2=low))

    assert_same_picture(clip(1, 3), clip(1 + 1e-9, 3, stock("wan22").pixels))
    assert levels_apart(clip(1, 3), clip(1, 1)) > 10
    assert_same_picture(clip(3, 0), clip(3, 1, stock("wan22").pixels))


def test_a_mask_of_another_size_is_scaled_as_there(intake):
    request = Request("a cat", pictures=[sample_picture(size=(64, 64))], mask=sample_mask((128, 96)))
    assert intake("flux2-klein", omni=True).jobs("id", request)[0].settings.inputs.mask.size == (64, 64)
    with pytest.raises(RequestError, match="the mask is 128x96"):
        intake("flux2-klein").jobs("id", request)
