"""What the front makes of LTX-2's checkpoints, recipes and requests."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.engine.costs import Costs
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError, ConfigError, RequestError
from impasto.messages import Decode, Step
from impasto.plan.census import Workload
from impasto.plan.hardware import find_device
from impasto.plan.predict import Forecast
from impasto.request import Request
from tests.support.loras import save_lora
from tests.support.mock_hub import MockHub
from tests.support.rank import Rank
from tests.support.requests import sample_picture

WEIGHTS = "diffusion_pytorch_model.safetensors"
FULL_2_5 = "Lightricks/LTX-2.5-Diffusers/transformer_full"


def job_of(folder, asked=(), pictures=(), **settings):
    config = build_config(model=folder, **settings)
    (job,) = Intake(open_model(config), config).jobs("id", Request("a cat", dict(asked), pictures=pictures))
    return job


def some_lora(path, layer="proj_in"):
    halves = dict(lora_A=torch.ones(2, 128), lora_B=torch.ones(64, 2))
    return save_lora({f"transformer.{layer}.{name}.weight": half for name, half in halves.items()}, path)


@pytest.mark.parametrize("asked", [{}, dict(num_inference_steps=8)])
def test_a_distilled_checkpoint_has_its_sigmas_and_one_row(asked, checkpoint):
    job = job_of(checkpoint("ltx25"), asked)
    assert (job.settings.sigmas, job.rows, job.warnings) == (DISTILLED_SIGMA_VALUES, 1, ())
    assert job.settings.stage_2_sigmas == STAGE_2_DISTILLED_SIGMA_VALUES


def test_vllm_omnis_class_doubles_the_default_size_and_a_request_may_opt_out(checkpoint):
    recipe = dict(model_class_name="LTX2DistilledTwoStagePipeline")
    two, one = (job_of(checkpoint("ltx25"), asked, **recipe) for asked in ({}, dict(two_stage=False)))
    assert (two.settings.size, two.estimate.steps) == ("1536x1024", 11)
    assert (one.settings.size, one.estimate.steps) == ("768x512", 8)


def test_vllm_omnis_names_for_guidance_are_read(checkpoint):
    asked = dict(video_cfg_scale=2, audio_cfg_guidance_scale=5, a2v_guidance_scale=4, video_stg_blocks=1)
    settings = job_of(checkpoint("ltx23"), asked).settings
    assert (settings.guidance_scale, settings.audio_guidance_scale, settings.modality_scale) == (2, 5, 4)
    assert settings.spatio_temporal_guidance_blocks == [1]


@pytest.mark.parametrize("pipeline", ["LTX2ImageToVideoPipeline", "LTX2ModularPipeline", "LTX25ModularPipeline"])
def test_the_other_indexes_have_the_family(pipeline, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("ltx25"), tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | dict(_class_name=pipeline)))
    settings = job_of(folder, pictures=[sample_picture()]).settings
    assert len(settings.inputs.references) == 1
    assert settings.use_diffusion_decoder == (pipeline == "LTX25ModularPipeline")
    assert not job_of(folder, dict(num_frames=1)).settings.use_diffusion_decoder


@pytest.mark.parametrize(
    ("family", "name", "card"),
    [
        ("ltx2", "ltx-2-19b-distilled-fp8", "rootonchair/LTX-2-19b-distilled"),
        ("ltx23", "ltx-2.3-22b-distilled-1.1", "diffusers/LTX-2.3-Distilled-Diffusers"),
        ("ltx23", "ltx-2.3-22b-dev", "diffusers/LTX-2.3-Diffusers"),
        ("ltx25", "ltx-2.5-22b-dev", FULL_2_5),
        ("ltx25", "mine", "Lightricks/LTX-2.5-Diffusers"),
    ],
)
def test_a_transformers_file_gets_the_card_of_its_name(family, name, card, checkpoint, tmp_path, caplog):
    file = shutil.copy(checkpoint(family) / "transformer" / WEIGHTS, tmp_path / f"{name}.safetensors")
    assert open_model(build_config(model=checkpoint(family), transformer_weights_path=file)).card_id == card
    assert "of another model" not in caplog.text


@pytest.mark.parametrize(
    ("family", "asked", "param"),
    [
        ("ltx23", dict(two_stage=True), "two_stage"),
        ("ltx25", dict(two_stage=True, height=160), "height"),
        ("ltx25", dict(two_stage=True, width=64), "width"),
        ("ltx25", dict(stage_2_sigmas=[0.5, 0.9]), "stage_2_sigmas"),
        ("ltx25", dict(stage_1_sigmas=[1, 0.5], sigmas=[1, 0.4]), "stage_1_sigmas"),
        ("ltx25", dict(stage_1_sigmas=[1, 0.5], num_inference_steps=3), "stage_1_sigmas"),
        ("ltx25", dict(min_seconds=5, max_seconds=2), "min_seconds"),
        ("ltx25", dict(max_seconds=600), "max_seconds"),
        ("ltx25", dict(use_diffusion_decoder=True), "use_diffusion_decoder"),
        ("ltx25", dict(image_crf=52), "image_crf"),
        ("ltx25", dict(enable_prompt_enhancement=True), "enable_prompt_enhancement"),
    ],
)
def test_a_bad_request_is_refused_by_name(family, asked, param, checkpoint):
    with pytest.raises(RequestError) as refusal:
        job_of(checkpoint(family), asked)
    assert refusal.value.param == param


def test_a_picture_that_no_codec_takes_is_refused(checkpoint):
    with pytest.raises(RequestError, match="image_crf=0") as refusal:
        job_of(checkpoint("ltx2"), pictures=[sample_picture(size=(1, 9))])
    assert refusal.value.param == "image"


@pytest.mark.parametrize(
    "asked",
    [dict(image_crf=20), dict(stage_2_sigmas=[0.5]), dict(max_seconds=3), dict(audio_guidance_rescale=0)],
    ids=str,
)
def test_a_setting_that_cannot_do_what_it_says_is_warned_of(asked, checkpoint):
    (warning,) = job_of(checkpoint("ltx23"), asked).warnings
    assert warning.startswith(*asked)


def test_wrong_parts_stop_the_start(checkpoint, tmp_path):
    folder = checkpoint("ltx25")
    for part, path, reason in [
        ("latent_upsampler", folder / "vae", "it holds a 'AutoencoderKLLTX2Video'"),
        ("latent_upsampler", folder / "vae" / WEIGHTS, "not an LTX-2 latent upsampler"),
        ("distilled_lora", folder / "vae" / WEIGHTS, "holds no LoRA weights"),
        ("distilled_lora", some_lora(tmp_path / "other.safetensors", "no_such_layer"), "the LoRA"),
    ]:
        with pytest.raises(CheckpointError, match=reason):
            Rank(folder, component_paths={part: str(path)})
    for family, recipe in [("ltx25", "LTX2TwoStagePipeline"), ("ltx23", "LTX2DistilledPipeline")]:
        with pytest.raises(ConfigError, match="by its scheduler this is not one"):
            job_of(checkpoint(family), model_class_name=recipe)


def test_two_stages_cost_what_their_steps_do(checkpoint):
    folder = checkpoint("ltx25")
    both, first, second = (
        job_of(folder, asked | dict(num_frames=121))
        for asked in (dict(two_stage=True), {}, dict(height=1024, width=1536, num_inference_steps=3))
    )
    costs = Costs(20 * 10**9)
    small, large = (costs.expected(Step, [job.estimate]) for job in (first, second))
    decoding = costs.expected(Decode, [second.estimate])
    assert both.tokens == second.tokens  # by which its memory is judged
    assert costs.nominal(both.estimate, 11) == pytest.approx(costs.nominal(second.estimate, 3) + 8 * small, rel=1e-6)
    assert costs.left(both.estimate, 4) == pytest.approx(small + 3 * large + decoding)
    assert replace(both.estimate, steps_done=8).share_left == pytest.approx(12 / 20)

    config = build_config(model=folder)
    work = Workload.of(open_model(config), config, dict(two_stage=True, num_frames=121))
    forecast = Forecast(Census.guess(20 * 10**9, 2), work, find_device("h100", 1), config)
    alone = Forecast(Census.guess(20 * 10**9, 2), replace(work, steps=3, phases=()), find_device("h100", 1), config)
    assert forecast.latency - alone.latency == pytest.approx(8 * forecast.costs.step.seconds([first.estimate]))


@pytest.mark.parametrize(("seconds", "kept"), [(5, None), (1, 1)])
def test_seconds_that_the_frames_overrule_are_warned_of_and_not_reported(seconds, kept, checkpoint):
    settings = job_of(checkpoint("ltx2"), dict(seconds=seconds, num_frames=25)).settings
    assert (settings.frames_made, settings.seconds) == (25, kept)
    assert any("seconds has no effect" in each for each in settings.warnings) == (kept is None)


def opened_from_hub(repos, settings, home):
    """What each of these settings opens, and the files that were fetched."""
    hub = MockHub({repo: {"main": folder} for repo, folder in repos.items()})
    try:
        command = [sys.executable, "-m", "tests.support.open_model", json.dumps(settings)]
        result = subprocess.run(command, env=os.environ | hub.environment(home), capture_output=True, text=True)
    finally:
        hub.close()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), hub.downloads


def test_the_full_transformer_of_2_5_is_served_by_its_own_id(checkpoint, tmp_path):
    base = "Lightricks/LTX-2.5-Diffusers"
    folder = shutil.copytree(checkpoint("ltx25"), tmp_path / "repo")
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    settings = [dict(model=FULL_2_5), dict(model=FULL_2_5, transformer_weights_path="mine.safetensors")]
    (opened, twice), downloads = opened_from_hub({base: folder}, settings, tmp_path)
    assert (opened["base"], opened["card"]) == (base, FULL_2_5)
    assert f"transformer_full/{WEIGHTS}" in downloads
    assert f"transformer/{WEIGHTS}" not in downloads
    assert "given twice" in twice["error"]


@pytest.mark.slow
def test_a_recipe_fetches_the_makers_files_from_their_repository(checkpoint, tmp_path):
    files = tmp_path / "files"
    lora = some_lora(files / "ltx-2.3-22b-distilled-lora-384-1.1.safetensors")
    upsampler = files / "ltx-2.3-spatial-upscaler-x2-1.1.safetensors"
    shutil.copy(checkpoint("ltx25") / "latent_upsampler" / WEIGHTS, upsampler)
    shutil.copy(checkpoint("ltx23") / "transformer" / WEIGHTS, files / "mine.safetensors")
    base = "diffusers/LTX-2.3-Diffusers"
    repos = {base: checkpoint("ltx23"), "Lightricks/LTX-2.3": files, "acme/other": checkpoint("ltx25")}
    settings = [
        dict(model=base, model_class_name="LTX2TwoStagePipeline"),
        dict(model=base, component_paths=dict(latent_upsampler="acme/other")),
        dict(model="acme/other"),
        dict(model="Lightricks/LTX-2.3/mine.safetensors"),
    ]
    found, downloads = opened_from_hub(repos, settings, tmp_path)
    assert [each.get("latent_upsampler", each.get("error")) for each in found] == [
        upsampler.name,
        WEIGHTS,
        WEIGHTS,
        None,
    ]
    assert found[3]["base"] == base
    assert lora.name in downloads
