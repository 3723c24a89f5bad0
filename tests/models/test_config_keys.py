"""A changed config key gives stock's result, or stops the start by name."""

import json
import shutil
from contextlib import suppress

import diffusers
import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from diffusers.pipelines import ltx2
from safetensors.torch import save_file

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError
from impasto.models.config_keys import ignored_keys, with_defaults
from tests.support.checkpoints import FAMILIES, MATRIX, NATIVE, VARIANTS
from tests.support.published import changed, config_file
from tests.support.random_weights import randomise
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import Stock, assert_same_picture, constant_noise, levels_apart

# For the keys whose other values cannot be guessed from their type.
OTHER_VALUES = dict(
    act_fn="mish", activation_fn="geglu", qk_norm="layer_norm", rope_type="interleaved", time_shift_type="linear",
    shift_terminal=0.2, solver_type="bh1", timestep_spacing="trailing", final_sigmas_type="sigma_min",
    decoder_spatial_padding_mode="zeros", norm_type="group", causality_axis="none", vae_scale_factors=[4, 16, 16],
    all_patch_size=[4], temperal_downsample=[True, True, False], decoder_inject_noise=[True] * 4,
)  # fmt: skip


def edit(folder, name, **changes):
    path = folder / name
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of a family's checkpoint, with changes to one of its JSON files."""

    def make(family, name, **changes):
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
        edit(folder, name, **changes)
        return folder

    return make


def warnings_of(folder):
    return ignored_keys(open_model(build_config(model=folder), weights=False).checkpoint)


def small_request(family):
    side = 2 * FAMILIES[family].token_side
    request = plain_request(family, num_inference_steps=2)
    return request | dict(height=side, width=side) if "height" in request else request


@pytest.mark.parametrize(
    ("family", "component", "changes"),
    [
        ("flux2-klein", "transformer", dict(eps=0.1)),
        ("z-image", "transformer", dict(rope_theta=10.0, t_scale=500.0, norm_eps=0.1)),
        ("ltx2", "audio_vae", dict(mel_hop_length=80)),
    ],
)
def test_a_changed_key_gives_stocks_changed_picture(family, component, changes, edited, stock):
    folder, request = edited(family, config_file(component), **changes), small_request(family)
    expected = Stock(folder).pixels(**request)
    assert_same_picture(Rank(folder).one(**request), expected)
    assert levels_apart(expected, stock(family).pixels(**request)) > 1


@pytest.mark.parametrize(
    ("family", "name", "key", "value"),
    [
        ("qwen-image", "transformer/config.json", "guidance_embeds", True),
        ("qwen-image", "transformer/config.json", "use_layer3d_rope", True),
        ("flux2-klein", "transformer/config.json", "guidance_embeds", True),
        ("flux1", "transformer/config.json", "in_channels", 384),
        ("wan22", "transformer_2/config.json", "patch_size", [2, 2, 2]),
        ("ltx2", "transformer/config.json", "activation_fn", "gelu"),
        ("omnigen2", "transformer/config.json", "patch_size", 4),
        ("hunyuan", "config.json", "norm_type", "torch_nn"),
        ("hunyuan", "generation_config.json", "repetition_penalty", 1.2),
    ],
)
def test_a_refusal_names_the_file_the_key_the_value_and_the_way_out(family, name, key, value, edited):
    folder = edited(family, name, **{key: value})
    with pytest.raises(CheckpointError) as caught:
        Rank(folder)
    assert f"{folder / name} has {key}={value!r}" in str(caught.value)
    assert f"use a checkpoint with {key}=" in str(caught.value)


def test_a_component_of_another_class_is_refused(edited):
    with pytest.raises(CheckpointError, match=r"class 'AutoencoderTiny'.* use one of class AutoencoderKL$"):
        Rank(edited("z-image", "model_index.json", vae=["diffusers", "AutoencoderTiny"]))


def test_a_value_that_the_class_rejects_names_the_file(edited):
    with pytest.raises(CheckpointError, match=r"scheduler_config\.json: .*time_shift_type"):
        Rank(edited("z-image", config_file("scheduler"), time_shift_type="cubic"))


def test_the_index_chooses_the_scheduler_as_in_stock(edited):
    folder = edited("wan21", "model_index.json", scheduler=["diffusers", "FlowMatchEulerDiscreteScheduler"])
    request = small_request("wan21")
    assert_same_picture(Rank(folder).one(**request), Stock(folder).pixels(**request))
    assert any("'_class_name': 'UniPCMultistepScheduler'" in warning for warning in warnings_of(folder))


@pytest.mark.parametrize("family", [*MATRIX, *VARIANTS, *NATIVE])
def test_released_configs_start_without_a_warning(family, checkpoint):
    assert warnings_of(checkpoint(family)) == []


@pytest.mark.parametrize("name", ["model_index.json", *map(config_file, ["transformer", "vae", "scheduler"])])
def test_an_unknown_key_is_warned_of_unless_a_newer_diffusers_wrote_it(name, edited):
    folder = edited("z-image", name, _private=1, unset=None, quantization_config={}, _diffusers_version="99.0.dev0")
    assert warnings_of(folder) == []
    edit(folder, name, novel="line\nbreak")
    with pytest.raises(CheckpointError, match=r"written by diffusers '99\.0\.dev0' and has 'novel': 'line\\nbreak'"):
        warnings_of(folder)
    for version in (diffusers.__version__, "0.1", "no version", None):
        edit(folder, name, _diffusers_version=version)
        (warning,) = warnings_of(folder)
        assert rf"Ignoring 'novel': 'line\nbreak' in {folder / name}" in warning


def test_a_text_encoders_stored_dtype_does_not_round_its_constants(edited):
    folder = edited("ltx2", config_file("text_encoder"), dtype="bfloat16", text_config=dict(dtype="bfloat16"))
    assert float(Rank(folder).family.encoder.text_encoder.embed_tokens.embed_scale) == pytest.approx(32**0.5, rel=1e-6)


def test_omnigen2_needs_only_the_tokenizer_of_its_processor(checkpoint, tmp_path):
    folder, request = shutil.copytree(checkpoint("omnigen2"), tmp_path / "model"), small_request("omnigen2")
    (folder / "processor/processor_config.json").unlink()
    config = dict(image_processor_type="Qwen2VLImageProcessorFast", processor_class="Qwen2_5_VLProcessor")
    (folder / "processor/preprocessor_config.json").write_text(json.dumps(config))
    assert levels_apart(Rank(folder).one(**request), Rank(checkpoint("omnigen2")).one(**request)) == 0


def test_hunyuan_writes_at_most_what_its_generation_config_says(edited):
    folder = edited("hunyuan-instruct", "generation_config.json", max_new_tokens=7)
    assert Rank(folder).job("only", "a cat", 0).settings.max_new_tokens == 7


def other_value(key, value):
    """None if there is none to try."""
    if isinstance(value, bool):
        return not value
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if key == "patch_size" and isinstance(value, list | tuple):
        return [2 * side for side in value]
    if isinstance(value, int | float):
        return 0.1 if value < 0.01 and isinstance(value, float) else 2 * value or 1
    return None


def shapes_of(kind, config):
    with init_empty_weights():
        part = kind.from_config(config)
    return {name: weight.shape for name, weight in getattr(part, "state_dict", dict)().items()}


def variations(source, family, component, scratch):
    """For each argument of the component's class, the key and a checkpoint where it differs. Sizes are left alone."""
    config = json.loads((source / config_file(component)).read_text())
    kind = getattr(diffusers, config["_class_name"], None) or getattr(ltx2, config["_class_name"])
    shapes = shapes_of(kind, config)
    for key, value in with_defaults(config, kind).items():
        if key.startswith("_") or (other := other_value(key, value)) is None:
            continue
        try:
            reshapes = shapes_of(kind, config | {key: other}) != shapes
        except (ValueError, AssertionError, NotImplementedError, ImportError):  # the class itself refuses
            continue
        if reshapes and type(value) is int and "patch_size" not in key:
            continue
        folder = shutil.copytree(source, scratch / key)
        if reshapes:
            randomise(model := kind.from_config(config | {key: other}), f"{family}/{component}")
            weights = {name: weight.clone() for name, weight in model.state_dict().items()}  # some are shared
            save_file(weights, folder / component / "diffusion_pytorch_model.safetensors")
        edit(folder, config_file(component), **{key: other})
        yield key, folder
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "component"),
    [
        *((family, "transformer") for family in MATRIX if family not in ("longcat-edit", "qwen-edit", "wan22")),
        *((family, "vae") for family in ("qwen-image", "z-image", "flux2-klein", "wan21", "ltx2")),
        *((family, "scheduler") for family in ("qwen-image", "z-image", "sd3-medium", "wan21")),
        *(("ltx2", component) for component in ("connectors", "audio_vae", "vocoder")),
    ],
)
@constant_noise(diffusers.FlowMatchEulerDiscreteScheduler)  # for stochastic_sampling
def test_any_changed_key_gives_stocks_result_or_is_refused(family, component, checkpoint, tmp_path):
    request, tried, wrong = small_request(family), [], []
    for key, folder in variations(checkpoint(family), family, component, tmp_path):
        tried.append(key)
        try:
            rank = Rank(folder)
        except CheckpointError as error:
            named = "compression_ratio" if key == "vae_scale_factors" else key  # where two files disagree
            wrong += [(key, str(error))] * (named not in str(error))
            continue
        expected = None
        with suppress(RuntimeError, ValueError, IndexError, AssertionError, TypeError):
            expected = Stock(folder).call(output_type="np", **request)
        if expected is None or not np.isfinite(expected[0]).all():  # stock has no result to compare with
            continue
        (ours,) = rank.outputs([request])
        pixels = (np.asarray(expected[0][0]) * 255).round()
        if ours.data.shape != pixels.shape or levels_apart(ours.data, pixels) > 1:
            wrong.append((key, "another picture"))
        elif ours.sound and not torch.allclose(torch.tensor(ours.sound.samples), expected.audio[0], atol=1e-3):
            wrong.append((key, "another sound"))
    assert tried
    assert wrong == []
