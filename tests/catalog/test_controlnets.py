"""Finding a ControlNet, refusing a wrong one, and the settings of a request for one."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.catalog.model import open_model, reopen_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.engine.admission import held_bytes
from impasto.engine.engine import Engine
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError, ConfigError, RequestError
from impasto.families.z_image.control_settings import CONTROLNET_SPEC as Z_IMAGE
from impasto.media.deferred_pictures import Outline
from impasto.models.config_keys import ignored_keys
from impasto.plan.census import Workload
from impasto.request import Request
from impasto.worker.census import count
from tests.support.controlnets import (
    CASES,
    ONE_OF_EACH,
    ControlRank,
    base_folder,
    controlled_request,
    controlled_stock,
    controlnet_folder,
    edit_json,
    lone_file,
    new_controlnet,
)
from tests.support.mock_hub import MockHub
from tests.support.published import published
from tests.support.requests import sample_picture
from tests.support.selection import slow
from tests.support.stock import assert_same_picture

PICTURE = sample_picture(size=(300, 200))
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def config(run_folder):
    def of(name, **settings):
        paths = dict(model=base_folder(name, run_folder), controlnet=controlnet_folder(name, run_folder))
        return build_config(**paths | settings)

    return of


@pytest.fixture(scope="module")
def resolve(config):
    intake = cache(lambda name: Intake(open_model(config(name)), config(name)))

    def settings_of(name, control=PICTURE, pictures=(), **settings):
        return intake(name).jobs("a", Request("a cat", settings, control=control, pictures=pictures))[0].settings

    return settings_of


@pytest.mark.parametrize(
    ("name", "asked", "param", "words"),
    [
        ("qwen", dict(control=None, controlnet_conditioning_scale=1), "controlnet_conditioning_scale", "needs a contr"),
        ("qwen", dict(control=None, control_guidance_end=0.5), "control_guidance_end", "needs a control_image"),
        ("qwen", dict(control_guidance_start=0.5, control_guidance_end=0.5), "control_guidance_start", "below"),
        ("qwen", dict(control_guidance_start=1), "control_guidance_start", "below"),
        ("qwen", dict(control_guidance_end=0), "control_guidance_end", "below"),
        ("qwen", dict(control_guidance_end=1.5), "control_guidance_end", "1"),
        ("qwen", dict(controlnet_conditioning_scale=-1), "controlnet_conditioning_scale", "0"),
        ("qwen", dict(controlnet_conditioning_scale="nan"), "controlnet_conditioning_scale", "finite"),
        ("qwen", dict(controlnet_conditioning_scale=[1, 1]), "controlnet_conditioning_scale", "number"),
        ("qwen", dict(control_mode=1), "control_mode", "control_mode"),
        ("qwen", dict(control=sample_picture(size=(420, 20))), "control_image", "at most 20 times"),
        ("flux-union", {}, "control_mode", "needs a control_mode, from 0 to 9"),
        ("flux-union", dict(control_mode=10), "control_mode", "from 0 to 9"),
        ("flux-union", dict(control=None, control_mode=1), "control_mode", "needs a control_image"),
        ("flux-double", dict(control_mode=0), "control_mode", "has no modes"),
    ],
)
def test_a_bad_request_is_refused_by_name(name, asked, param, words, resolve):
    with pytest.raises(RequestError, match=words) as refusal:
        resolve(name, **asked)
    assert refusal.value.param == param


@pytest.mark.parametrize("family", ["z-image", "qwen-edit", "wan21", slow("sdxl")])
def test_a_model_without_a_controlnet_refuses_a_control_picture_and_its_settings(family, checkpoint):
    config = build_config(model=checkpoint(family))
    intake = Intake(open_model(config), config)
    pictures = [PICTURE] * (family == "qwen-edit")
    with pytest.raises(RequestError) as refusal:
        intake.jobs("a", Request("a cat", control=PICTURE, pictures=pictures))
    assert refusal.value.param == "control_image"
    with pytest.raises(RequestError) as refusal:
        intake.jobs("a", Request("a cat", dict(controlnet_conditioning_scale=0.5), pictures=pictures))
    assert refusal.value.param == "controlnet_conditioning_scale"


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("asked", "size"),
    [
        ({}, (1248, 832)),
        (dict(width=96), (96, 64)),
        (dict(height=96), (144, 96)),
        (dict(width=64, height=96), (64, 96)),
        (dict(pictures=[sample_picture(size=(64, 128))]), (64, 128)),
    ],
)
def test_the_control_picture_gives_its_shape_to_what_the_request_leaves_open(name, asked, size, resolve):
    settings = resolve(name, **asked, **CASES[name].settings)
    assert (settings.width, settings.height) == settings.inputs.control.image.size == size
    assert settings.extent.input_pixels == size[0] * size[1]


def test_a_size_from_the_control_picture_stays_within_the_operators_limit(config):
    limited = config("qwen", max_generated_image_size=1024 * 1024)
    (job,) = Intake(open_model(limited), limited).jobs("a", Request("a", control=sample_picture(size=(160, 90))))
    assert job.settings.size == "1360x768"
    (job,) = Intake(open_model(limited), limited).jobs("a", Request("a", control=sample_picture(size=(120, 90))))
    assert 0.95 < job.settings.width * job.settings.height / 1024**2 <= 1
    assert held_bytes([job]) > 3 * 0.95 * 1024**2


def test_an_outline_shows_what_a_control_picture_will_take(resolve):
    scratch = []
    settings = resolve("z-2.1", control=Outline("RGBA", (3000, 2000), scratch))
    assert isinstance(settings.inputs.control.image, Outline)
    assert settings.size == "1248x832" and scratch


def test_a_range_that_holds_no_step_is_warned_of(resolve):
    asked = dict(num_inference_steps=4, control_guidance_start=0.3)
    assert "none of the 4 steps" in resolve("qwen", **asked, control_guidance_end=0.6).warnings[0]
    assert not resolve("qwen", **asked, control_guidance_end=0.75).warnings


def test_the_operators_control_settings_wait_for_a_control_picture(config):
    own = config("flux-union", default_sampling_params=dict(control_mode=2, controlnet_conditioning_scale=0.4))
    intake = Intake(open_model(own), own)
    plain, controlled = (intake.jobs("a", Request("a", control=each))[0].settings for each in (None, PICTURE))
    assert plain.inputs.control is None
    assert (controlled.control_mode, controlled.controlnet_conditioning_scale) == (2, 0.4)


@pytest.mark.parametrize(
    ("name", "other", "words"),
    [("z-2.1", "qwen", "Qwen-Image"), ("qwen", "flux-union", "FLUX.1"), ("flux-union", "z-1.0", "Z-Image")],
)
def test_another_familys_controlnet_is_refused(name, other, words, config, run_folder, tmp_path):
    for path in (controlnet_folder(other, run_folder), lone_file(other, tmp_path / "a.safetensors")):
        with pytest.raises(CheckpointError, match=f"a ControlNet for {words}"):
            open_model(config(name, controlnet=path))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("z-2.1", dict(dim=48), "its dim is 48, and the transformer's is 96"),
        ("z-1.0", dict(control_layers_places=[0, 2, 4]), "transformer's 4"),
        ("z-1.0", dict(control_in_dim=4), "control_in_dim is 4"),
        ("qwen", dict(num_attention_heads=2), "its num_attention_heads is 2, and the transformer's is 4"),
        ("qwen", dict(extra_condition_channels=4), "inpainting"),
        ("flux-union", dict(num_attention_heads=2), "num_attention_heads is 2"),
        ("flux-double", dict(conditioning_embedding_channels=16), "XLabs"),
    ],
)
def test_a_controlnet_that_does_not_fit_is_refused_with_the_cause(name, changes, words, config, tmp_path):
    new_controlnet(name, **changes).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / WEIGHTS):
        with pytest.raises(CheckpointError, match=words):
            open_model(config(name, controlnet=path))


def test_what_is_no_controlnet_is_refused_and_a_controlnet_is_no_transformer(config, run_folder, checkpoint, tmp_path):
    base = base_folder("qwen", run_folder)
    wrong = {
        base / "transformer": "holds a 'QwenImageTransformer2DModel'",
        base / "transformer" / WEIGHTS: "it is a Qwen-Image transformer",
        tmp_path: "neither a config.json nor",
        tmp_path / "absent.safetensors": "for the ControlNet, .* is not a file",
    }
    for path, words in wrong.items():
        with pytest.raises(CheckpointError, match=words):
            open_model(config("qwen", controlnet=path))
    with pytest.raises(CheckpointError, match="give it with --controlnet"):
        open_model(build_config(model=base, transformer_weights_path=controlnet_folder("qwen", run_folder) / WEIGHTS))
    with pytest.raises(ConfigError, match="controlnet cannot apply to Qwen-Image-Edit"):
        open_model(config("qwen", model=checkpoint("qwen-edit")))


def test_every_stored_tensor_and_config_key_is_applied_or_named(config, run_folder, tmp_path):
    folder = shutil.copytree(controlnet_folder("qwen", run_folder), tmp_path / "own")
    edit_json(folder / "config.json", global_pool=True)
    assert "'global_pool': True" in ignored_keys(open_model(config("qwen", controlnet=folder)).checkpoint)[0]
    edit_json(folder / "config.json", num_layers="2")
    with pytest.raises(CheckpointError, match="its num_layers is '2'"):
        open_model(config("qwen", controlnet=folder))
    edit_json(folder / "config.json", num_layers=2)
    weights = load_file(controlnet_folder("qwen", run_folder) / WEIGHTS)
    save_file(weights | {"task_embedder.weight": torch.ones(2)}, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"controlnet would not use, such as 'task_embedder\.weight'"):
        ControlRank.of("qwen", run_folder, controlnet=folder)
    del weights["controlnet_blocks.1.bias"]
    save_file(weights, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"no tensor 'controlnet_blocks\.1\.bias'"):
        ControlRank.of("qwen", run_folder, controlnet=folder)


@pytest.mark.parametrize(
    ("blocks", "channels", "refiner", "places", "design"),
    [
        (6, 16, None, [0, 5, 10, 15, 20, 25], None),
        (15, 33, "zero", list(range(0, 30, 2)), "control_layers"),
        (15, 33, None, list(range(0, 30, 2)), "control_layers"),
        (15, 33, "trained", list(range(0, 30, 2)), "control_noise_refiner"),
        (3, 33, "trained", [0, 10, 20], "control_noise_refiner"),
    ],
    ids=["1.0", "2.0", "2.0 without its refiner", "2.1", "2.1-lite"],
)
def test_the_files_of_z_images_releases_get_their_authors_configs(blocks, channels, refiner, places, design):
    shapes = {f"control_layers.{index}.after_proj.bias": (3840,) for index in range(blocks)}
    shapes["control_all_x_embedder.2-1.weight"] = (3840, 4 * channels)
    if refiner:
        shapes["control_noise_refiner.0.before_proj.weight"] = (3840, 3840)
    found = Z_IMAGE.config_of(shapes, published("Z-Image-Turbo/transformer"), lambda _: refiner == "zero")
    assert (found["control_layers_places"], found["add_control_noise_refiner"]) == (places, design)
    assert found["control_in_dim"] == channels


def test_a_folders_own_controlnet_is_loaded_if_it_can_be_and_never_stops_the_start(run_folder, tmp_path, caplog):
    folder = shutil.copytree(base_folder("flux-union", run_folder), tmp_path / "model")
    edit_json(folder / "model_index.json", controlnet=["diffusers", "FluxControlNetModel"])

    def has_controlnet(**settings):
        config = build_config(model=folder, **settings)
        model = open_model(config)
        assert model.has_family and reopen_model(model, config).has_controlnet == model.has_controlnet
        return model.has_controlnet

    assert not has_controlnet()
    assert "cannot use the ControlNet" in caplog.text
    shutil.copytree(controlnet_folder("flux-union", run_folder), folder / "controlnet")
    assert has_controlnet()
    assert not has_controlnet(controlnet="none")
    edit_json(folder / "controlnet/config.json", conditioning_embedding_channels=16)
    assert not has_controlnet()
    assert has_controlnet(controlnet=controlnet_folder("flux-double", run_folder))


@pytest.mark.slow
def test_a_pipeline_whose_controlnet_has_no_family_runs_as_stock_with_the_control_picture(run_folder, tmp_path):
    stock = controlled_stock("flux-double", run_folder)
    stock.pipe.register_modules(
        controlnet=new_controlnet("flux-double", conditioning_embedding_channels=16, patch_size=2)
    )
    stock.pipe.save_pretrained(tmp_path)
    settings = controlled_request("flux-double", controlnet_conditioning_scale=0.5)
    expected = stock.pixels(**settings)
    inputs = dict(prompt=settings.pop("prompt"), seed=settings.pop("seed"), control=settings.pop("control_image"))
    with closing(Engine(build_config(model=tmp_path, dtype="float32", enforce_eager=True))) as engine:
        assert not engine.model.has_family
        (output,) = engine.submit(Request(settings=settings, **inputs)).result(180).outputs
    assert_same_picture(output.data, expected)


_OPEN = """
import json, sys
from impasto.catalog.model import open_model, reopen_model
from impasto.config.build import build_config
for given in sys.argv[2:]:
    config = build_config(model=sys.argv[1], controlnet=given)
    checkpoint = reopen_model(open_model(config), config).checkpoint
    print(json.dumps([checkpoint.count_parameters("controlnet"), checkpoint.config("controlnet")["num_mode"]]))
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_a_controlnet_comes_from_the_hub_as_a_folder_or_a_file(run_folder, tmp_path):
    (files := tmp_path / "files").mkdir()
    lone_file("flux-union", files / "union.safetensors")
    lone_file("flux-double", files / "other.safetensors")
    repos = {"acme/union": controlnet_folder("flux-union", run_folder), "acme/files": files}
    with closing(MockHub({repo: {"main": folder} for repo, folder in repos.items()})) as hub:
        arguments = [base_folder("flux-union", run_folder), "acme/union", "acme/files/union.safetensors"]
        environment = os.environ | hub.environment(tmp_path / "home")
        printed = subprocess.check_output([sys.executable, "-c", _OPEN, *arguments], env=environment, text=True)
    parameters = sum(weight.numel() for weight in new_controlnet("flux-union").parameters())
    assert list(map(json.loads, printed.splitlines())) == [[parameters, 10]] * 2
    assert not any("other" in str(each) for each in hub.downloads)


def test_a_stage_file_names_a_controlnet(tmp_path):
    file = tmp_path / "stages.yaml"
    file.write_text("stage_args:\n  - stage_type: diffusion\n    engine_args:\n      controlnet: acme/union\n")
    assert build_config(stage_configs_path=file).controlnet == "acme/union"


@pytest.mark.parametrize(("name", "residuals"), [slow("z-2.1", 2), ("qwen", 2), slow("flux-union", 4)])
def test_both_censuses_and_the_planners_request_count_the_controlnet(name, residuals, config):
    configs = config(name, controlnet="none"), config(name)
    models = list(map(open_model, configs))
    own_bytes = 4 * models[1].checkpoint.count_parameters("controlnet")
    for take in (lambda model: Census.estimate(model, 4), lambda model: Census(**count(model, "float32"))):
        plain, controlled = map(take, models)
        assert 0.8 * own_bytes < controlled.denoiser_bytes - plain.denoiser_bytes <= own_bytes
        assert controlled.text_bytes == plain.text_bytes
        assert (plain.control_residuals, controlled.control_residuals) == (0, residuals)
    plain, controlled = (Workload.of(model, each, {}) for model, each in zip(models, configs, strict=True))
    assert controlled.tokens > 1.5 * plain.tokens
