"""Folders and files of another model in a component's place. No model is loaded."""

import json
import re
import shutil

import pytest

from impasto.catalog.registry import installed
from impasto.errors import CheckpointError
from tests.catalog.test_replacements import opened, weights_of
from tests.support.checkpoints import MATRIX


def edited(folder, copy, file="config.json", **values):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | values))
    return copy


def named_copy(folder, tmp_path, name):
    return shutil.copy(weights_of(folder), tmp_path / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("family", "component", "other", "part", "fault"),
    [
        ("flux1", "text_encoder", "flux1", "text_encoder_2", "'t5' model, where 'clip_text_model'"),
        ("flux1", "text_encoder_2", "flux1", "text_encoder", "'clip_text_model' model, where 't5'"),
        ("flux1", "text_encoder_2", "z-image", "text_encoder", "'qwen3' model, where 't5'"),
        ("z-image", "text_encoder", "flux1", "text_encoder", "where 'qwen3'"),
        ("qwen-image", "text_encoder", "z-image", "text_encoder", "where 'qwen2_5_vl'"),
        ("z-image", "text_encoder", "z-image", "vae", "'AutoencoderKL' model, where 'qwen3'"),
        ("z-image", "vae", "z-image", "text_encoder", "'qwen3' model, where 'AutoencoderKL'"),
        ("z-image", "vae", "qwen-image", "vae", "'AutoencoderKLQwenImage' model"),
        ("z-image", "vae", "flux2-klein", "vae", "'AutoencoderKLFlux2' model"),
        ("z-image", "transformer", "flux1", "transformer", "'FluxTransformer2DModel' model"),
        ("z-image", "tokenizer", "flux1", "tokenizer", "CLIP tokenizer, where a Qwen one"),
        ("z-image", "tokenizer", "z-image", "vae", "holds no tokenizer"),
        ("z-image", "scheduler", "wan21", "scheduler", "'UniPCMultistepScheduler', where"),
        ("z-image", "scheduler", "z-image", "vae", "no scheduler_config.json"),
    ],
)
def test_a_folder_of_the_wrong_class_is_blamed(family, component, other, part, fault, checkpoint):
    folder = checkpoint(other) / part
    with pytest.raises(CheckpointError, match=f"^{re.escape(str(folder))} cannot be the {component} .*{fault}"):
        opened(checkpoint(family), component_paths={component: folder})


@pytest.mark.parametrize(
    ("family", "component", "file", "values", "fault"),
    [
        ("z-image", "vae", "config.json", dict(latent_channels=3), "latent_channels is 3"),
        ("z-image", "text_encoder", "config.json", dict(hidden_size=4096), "hidden_size is 4096"),
        (
            "wan21",
            "scheduler",
            "scheduler_config.json",
            dict(_class_name="DDIMScheduler", prediction_type="epsilon"),
            "not set up for flow matching",
        ),
    ],
)
def test_a_folder_whose_config_does_not_fit_is_blamed(family, component, file, values, fault, checkpoint, tmp_path):
    folder = edited(checkpoint(family) / component, tmp_path / "mine", file, **values)
    with pytest.raises(CheckpointError, match=f"mine cannot be the {component} .*{fault}"):
        opened(checkpoint(family), component_paths={component: folder})


def test_a_chat_template_is_needed_only_where_it_is_used(checkpoint, tmp_path):
    without = shutil.ignore_patterns("chat_template.*")
    paths = dict(tokenizer=shutil.copytree(checkpoint("z-image") / "tokenizer", tmp_path / "mine", ignore=without))
    assert "tokenizer" in opened(checkpoint("qwen-image"), component_paths=paths).checkpoint.replaced
    with pytest.raises(CheckpointError, match="no chat template"):
        opened(checkpoint("z-image"), component_paths=paths)


@pytest.mark.parametrize("family", [*MATRIX, "omnigen2", "wan21-i2v"])
def test_a_models_own_folders_pass(family, checkpoint, tmp_path):
    base = opened(checkpoint(family)).checkpoint
    (copy := tmp_path / "mine").symlink_to(base.folder)
    for component in set(base.components()) & set(installed().families[base.pipeline].components):
        assert opened(base.folder, component_paths={component: copy}).checkpoint.path(component) == copy / component


def test_a_language_model_alone_and_another_flow_scheduler_pass(checkpoint, tmp_path):
    encoder = shutil.copytree(checkpoint("flux2-dev") / "text_encoder", tmp_path / "mine")
    config = encoder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text())["text_config"]))
    flux = opened(checkpoint("flux2-dev"), component_paths=dict(text_encoder=encoder)).checkpoint
    assert flux.config("text_encoder")["model_type"] == "mistral"
    wan = opened(checkpoint("wan21"), component_paths=dict(scheduler=checkpoint("z-image"))).checkpoint
    assert wan.config("scheduler")["_class_name"] == "FlowMatchEulerDiscreteScheduler"


def test_swapped_encoder_files_are_told_their_places(checkpoint):
    folder = checkpoint("flux1")
    for given, own in (("text_encoder", "text_encoder_2"), ("text_encoder_2", "text_encoder")):
        with pytest.raises(CheckpointError, match=f"give it with --component-paths.{own}$"):
            opened(folder, component_paths={given: weights_of(folder, own)})


@pytest.mark.parametrize("component", ["transformer", "vae", "text_encoder"])
def test_a_components_folder_alone_is_told_its_flag(component, checkpoint):
    with pytest.raises(CheckpointError, match=f"serve BASE --component-paths.{component} "):
        opened(checkpoint("z-image") / component)


@pytest.mark.parametrize(
    ("family", "name", "other"),
    [
        ("wan21", "wan2.2_t2v_high_noise_14B_fp16", "Wan-AI/Wan2.2-T2V-A14B"),
        ("wan21", "wan2.1_t2v_14B_fp16", None),
        ("wan22", "wan2.1_t2v_14B_fp16", "Wan-AI/Wan2.1-T2V-14B"),
        ("wan22", "wan2.2_t2v_high_noise_14B_fp16", None),
        ("qwen-image", "qwen_image_edit_2509_bf16", "Qwen/Qwen-Image-Edit-2509"),
        ("qwen-image", "qwen_image_2512_bf16", None),
        ("qwen-image", "checkpoint-2509", None),
        ("flux1", "flux1-dev-kontext_fp8_scaled", "black-forest-labs/FLUX.1-Kontext-dev"),
        ("flux1", "flux1-dev-fulfilled", None),
        ("z-image", "z_image_turbo_bf16", None),
    ],
)
def test_a_file_named_after_another_model_is_warned_of(family, name, other, checkpoint, tmp_path, caplog):
    opened(checkpoint(family), transformer_weights_path=named_copy(checkpoint(family), tmp_path, name))
    warned = [line for line in caplog.messages if "of another model" in line]
    assert [f"is of {other}" in line for line in warned] == ([True] if other else [])


def test_one_file_as_both_transformers_is_warned_of(checkpoint, tmp_path, caplog):
    file = named_copy(checkpoint("wan22"), tmp_path, "mine")
    opened(checkpoint("wan22"), component_paths=dict(transformer=file, transformer_2=file))
    assert "given as both transformers" in caplog.text


@pytest.mark.parametrize("model", ["Canny", "Depth", "Redux"])
def test_a_relative_without_a_family_is_refused_alone(model, checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=f"is of FLUX.1 {model}, which cannot be served"):
        opened(named_copy(checkpoint("flux1"), tmp_path, f"flux1-{model.lower()}-dev"))
