"""Qwen-Image 2.1 against its stock pipelines: settings, pictures, Turbo's schedule, adapters and ComfyUI's files."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_qwen_image21_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from impasto.catalog.model import open_model
from impasto.catalog.original_names import renamed
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError, RequestError
from impasto.families.wan.original_names import WAN_22_VAE
from tests.support.canvases import normalised_mean, pixels_at, sample_mask, steered
from tests.support.families.qwen_image21 import TURBO_SIGMAS
from tests.support.loras import assert_applied_both_ways, matrices, random_lora, save_lora, stock_with
from tests.support.original_layout import to_original
from tests.support.quantized import weights_file
from tests.support.rank import Rank
from tests.support.requests import as_file, plain_request, sample_picture
from tests.support.selection import slow
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart

EDIT = plain_request("qwen21", num_inference_steps=2)
TURBO = plain_request("qwen21-turbo", pictures=[])
SEE_THROUGH = [sample_picture(seed, size, "RGBA") for seed, size in enumerate([(90, 50), (33, 95), (64, 64)])]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family="qwen21": Rank(checkpoint(family)))


def saved(weights, path):
    save_file({key: tensor.contiguous() for key, tensor in weights.items()}, path)
    return path


@pytest.mark.parametrize(
    "settings",
    [
        dict(height=127, width=70),
        dict(height=None, width=None, output_resolution=100),  # the last picture's shape
        dict(height=None, width=None, pictures=[]),
        dict(pictures=SEE_THROUGH),
        dict(sigmas=[1.0, 0.7, 0.2], num_inference_steps=3),
        dict(prompt="", negative_prompt=""),
        slow(dict(prompt="{braces} <|vision_start|> " * 40)),
        slow(dict(true_cfg_scale=1.0)),
    ],
)
def test_each_setting_changes_the_picture_as_in_stock(settings, rank, stock):
    ours = rank().one(**EDIT | settings)
    assert ours.shape[2] == 4
    assert_same_picture(ours, stock("qwen21").pixels(**EDIT | settings))
    assert not np.array_equal(ours, rank().one(**EDIT))


def test_the_defaults_are_stocks(rank):
    settings = rank().job("only", "a cat", 0).settings
    assert (settings.size, settings.num_inference_steps, settings.guided) == ("1024x1024", 40, False)


def test_a_prompt_is_cut_at_its_limit_and_cannot_claim_a_picture(rank, stock):
    ours = rank().one(**EDIT | dict(prompt="\0" * 50, negative_prompt="", max_sequence_length=7))
    assert_same_picture(ours, stock("qwen21").pixels(**EDIT | dict(prompt="\0" * 7, negative_prompt="")))
    claiming, plain = (rank().one(**EDIT | dict(prompt=each)) for each in ("<|image_pad|>", "< image_pad >"))
    assert levels_apart(claiming, plain) == 0


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        (dict(use_kv_cache=False), "use_kv_cache"),
        (dict(height=31), "height"),
        (dict(pictures=SEE_THROUGH * 4), "image"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, param, rank):
    with pytest.raises(RequestError) as caught:
        rank().job("only", **EDIT | settings)
    assert caught.value.param == param


@pytest.mark.parametrize(("masked", "strength", "first_step"), [(False, 0.5, 2), (True, None, 0), (True, 0.5, 2)])
def test_it_starts_from_its_first_picture_as_stock_does_when_steered(masked, strength, first_step, rank, stock):
    request = EDIT | dict(pictures=SEE_THROUGH[:2], num_inference_steps=4)
    size = request["width"], request["height"]
    pipe = stock("qwen21").pipe
    canvas = normalised_mean(pipe.vae, pixels_at(SEE_THROUGH[0], size).unsqueeze(2)).flatten(2).transpose(1, 2)
    mask = sample_mask(SEE_THROUGH[0].size) if masked else None
    may_change = mask and (pixels_at(mask.convert("RGB"), size)[0, 0, ::16, ::16] > 0).float().reshape(1, -1, 1)
    with steered(pipe.scheduler, canvas, first_step, may_change):
        expected = stock("qwen21").pixels(**request)
    assert_same_picture(rank().one(**request, mask=mask, strength=strength), expected)


@pytest.mark.parametrize("family", ["qwen21-turbo", slow("qwen21-turbo-modular")])
def test_turbo_keeps_its_own_steps_unless_it_is_given_sigmas(family, rank, stock):
    for steps, is_warned in [(None, False), (8, False), (30, True)]:
        settings = rank(family).job("only", **TURBO, num_inference_steps=steps).settings
        assert (settings.sigmas, settings.expected_steps) == (TURBO_SIGMAS, 8)
        assert any("num_inference_steps has no effect" in each for each in settings.warnings) == is_warned
    request = TURBO | dict(sigmas=[1.0, 0.6])
    assert_same_picture(rank(family).one(**request), stock(family).pixels(**request))


def with_index(source, folder, **changes):
    shutil.copytree(source, folder)
    (index,) = folder.glob("*model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sigmas", "steps"), [("qwen21-turbo-modular", None, 8), ("qwen21-modular", [1], 40)]
)
def test_only_turbos_blocks_read_sample_sigmas_and_take_eight_steps(family, sigmas, steps, checkpoint, tmp_path):
    rank = Rank(with_index(checkpoint(family), tmp_path / "m", sample_sigmas=sigmas))
    settings = rank.job("only", "a cat", 0).settings
    assert (settings.sigmas, settings.num_inference_steps) == (None, steps)


def test_damaged_sample_sigmas_stop_the_start(checkpoint, tmp_path):
    folder = with_index(checkpoint("qwen21-turbo"), tmp_path / "m", sample_sigmas=[1.0, "half"])
    with pytest.raises(CheckpointError, match="sample_sigmas"):
        open_model(build_config(model=folder))


def test_turbos_file_brings_its_schedule_to_the_base_models_folder(checkpoint, tmp_path):
    file = shutil.copy(weights_file(checkpoint("qwen21"), "transformer"), tmp_path / "qwen_image_2.1_turbo.safetensors")
    turbo = Stock(checkpoint("qwen21"))
    turbo.pipe.register_to_config(sample_sigmas=TURBO_SIGMAS)
    turbo.pipe.scheduler.register_to_config(use_dynamic_shifting=False, shift_terminal=None)
    ours = Rank(checkpoint("qwen21"), transformer_weights_path=file, model_card="Qwen-Image-2.1-Turbo")
    assert_same_picture(ours.one(**TURBO), turbo.pixels(**TURBO))


@pytest.mark.parametrize(
    ("family", "name", "steps"),
    [
        ("qwen21", "qwen_image_2.1_turbo_int8_convrot", 8),
        ("qwen21", "mine", 40),
        ("qwen21-turbo", "qwen_image_2.1_bf16", 40),
        ("qwen21-turbo", "mine", 8),
    ],
)
def test_a_files_name_says_whether_it_is_turbo_and_else_the_folder_does(family, name, steps, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(family), tmp_path / "m")
    file = shutil.copy(weights_file(folder, "transformer"), tmp_path / f"{name}.safetensors")
    config = build_config(model=folder, transformer_weights_path=file)
    assert Intake(open_model(config), config).defaults.num_inference_steps == steps


@pytest.mark.slow
def test_an_adapter_of_every_layer_gives_the_stock_picture(checkpoint, stock, tmp_path):
    path = save_lora(random_lora(stock("qwen21").pipe), tmp_path / "all.safetensors")
    expected = stock_with(checkpoint("qwen21"), EDIT, (path, 0.7, {}))
    assert_applied_both_ways(checkpoint("qwen21"), EDIT, path, 0.7, expected)


@pytest.mark.slow
def test_an_adapter_of_comfyuis_fused_mlp_changes_its_gate_and_its_value(checkpoint, tmp_path):
    down, up = matrices(2 * 192, 64, 4, torch.Generator().manual_seed(0))
    mlp = "transformer_blocks.0.img_mlp"
    fused = {f"diffusion_model.{mlp}.gate_up.lora_A.weight": down, f"diffusion_model.{mlp}.gate_up.lora_B.weight": up}
    apart = {}
    for name, half in zip(("gate_layer", "proj"), up.chunk(2), strict=True):
        apart[f"transformer.{mlp}.{name}.lora_A.weight"] = down.clone()
        apart[f"transformer.{mlp}.{name}.lora_B.weight"] = half.clone()
    expected = stock_with(checkpoint("qwen21"), EDIT, (save_lora(apart, tmp_path / "apart.safetensors"), 3.0, {}))
    path = save_lora(fused, tmp_path / "fused.safetensors")
    assert_applied_both_ways(checkpoint("qwen21"), EDIT, path, 3.0, expected)


def test_comfyuis_three_files_give_the_folders_picture(checkpoint, rank, tmp_path):
    folder = checkpoint("qwen21")
    transformer, vae, text = (load_file(weights_file(folder, part)) for part in ("transformer", "vae", "text_encoder"))
    fused = to_original("QwenImage21Transformer2DModel", transformer)
    assert "transformer_blocks.1.img_mlp.gate_up.weight" in fused
    torch.testing.assert_close(convert_qwen_image21_transformer_checkpoint_to_diffusers(dict(fused)), transformer)
    has_frames = re.compile(r"conv[^.]*\.weight$").search
    files = dict(
        transformer=fused,
        vae={renamed(key, WAN_22_VAE): each[:, :, None] if has_frames(key) else each for key, each in vae.items()},
        text_encoder={key.replace("model.language_model.", "model."): each for key, each in text.items()},
    )
    assert files["vae"]["decoder.upsamples.0.upsamples.3.time_conv.weight"].ndim == 5
    paths = {part: saved(weights, tmp_path / f"{part}.safetensors") for part, weights in files.items()}
    assert levels_apart(Rank(folder, component_paths=paths).one(**EDIT), rank().one(**EDIT)) == 0


def test_a_text_encoder_without_a_vision_tower_borrows_the_folders(checkpoint, rank, tmp_path):
    folder = checkpoint("qwen21")
    weights = load_file(weights_file(folder, "text_encoder"))
    blind = saved({key: each for key, each in weights.items() if "visual" not in key}, tmp_path / "blind.safetensors")
    assert levels_apart(Rank(folder, component_paths=dict(text_encoder=blind)).one(**EDIT), rank().one(**EDIT)) == 0


@pytest.mark.slow
def test_the_server_takes_and_gives_transparency(checkpoint, stock):
    settings = dict(output_resolution=64, seed=3)
    files = [as_file(picture) for picture in SEE_THROUGH[:2]]
    with Server(checkpoint("qwen21-turbo"), "--enforce-eager", "--dtype=float32") as server:
        edit = dict(image=files, prompt="a cat", extra_body=settings)
        transparent = server.openai.images.edit(**edit, background="transparent")
        opaque = server.openai.images.edit(**edit, background="opaque")
    expected = stock("qwen21-turbo").pixels("a cat", **settings, pictures=SEE_THROUGH[:2])
    assert_same_picture(decode_picture(transparent.data[0].b64_json), expected)
    assert decode_picture(opaque.data[0].b64_json).shape == (*expected.shape[:2], 3)
