"""Files and folders in place of a checkpoint's components, as the front process finds and judges them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from impasto.catalog.file_kinds import recognise
from impasto.catalog.model import open_model
from impasto.catalog.registry import installed
from impasto.config.build import build_config
from impasto.errors import CheckpointError, ConfigError
from tests.support.checkpoints import MATRIX, VARIANTS
from tests.support.original_layout import to_original
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import Stock, assert_same_picture, levels_apart


def opened(model, **settings):
    return open_model(build_config(model=model, **settings))


def weights_of(folder, component="transformer"):
    (file,) = (folder / component).glob("*.safetensors")
    return file


def saved(path, keys):
    save_file({key: np.zeros(2, np.float16) for key in keys}, path)
    return path


@pytest.mark.parametrize("family", [*MATRIX, *VARIANTS, "omnigen2"])
def test_a_transformers_keys_say_what_its_config_says(family, checkpoint):
    base = opened(checkpoint(family)).checkpoint
    architecture = installed().family_of(base.pipeline).architecture
    plain = base.shapes("transformer")
    packed = {
        f"model.diffusion_model.{key}": (shape[0], 1) if len(shape) == 2 else shape for key, shape in plain.items()
    }
    for shapes in (plain, packed):
        assert recognise(shapes) == architecture
        assert [each for each in installed().architectures if each.matches(shapes)] == [architecture]
        facts = architecture.facts_of_weights(shapes)
        assert facts.items() <= architecture.facts_of_config(base.config("transformer")).items()


@pytest.mark.parametrize(
    "family",
    [
        "hvideo-meanflow",
        "z-image",
        "flux1",
        "flux1-schnell",
        "flux2-dev",
        "flux2-klein",
        "sd3-medium",
        "wan21-i2v",
        "wan22",
        "ltx2",
        "ltx23",
    ],
)
def test_the_original_layouts_keys_say_the_same(family, checkpoint):
    base = opened(checkpoint(family)).checkpoint
    architecture, plain = installed().family_of(base.pipeline).architecture, base.shapes("transformer")
    original = to_original(base.class_name("transformer"), {key: torch.empty(shape) for key, shape in plain.items()})
    shapes = {key: tuple(tensor.shape) for key, tensor in original.items()}
    assert shapes != plain and recognise(shapes) == architecture
    assert [each for each in installed().architectures if each.matches(shapes)] == [architecture]
    assert architecture.facts_of_weights(shapes) == architecture.facts_of_weights(plain)


def test_replaced_components_give_the_picture_of_a_folder_that_holds_them(checkpoint, stock, tmp_path):
    base, whole = (shutil.copytree(checkpoint("z-image"), tmp_path / name) for name in ("base", "whole"))
    for component in ("transformer", "vae"):
        file = weights_of(whole, component)
        save_file({key: value * np.float32(0.9) for key, value in load_file(file).items()}, file)
    config = whole / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"shift": 7.0}))
    weights_of(base).unlink()
    for component in ("vae", "scheduler", "tokenizer"):
        shutil.rmtree(base / component)
    paths = dict(vae=whole, scheduler=whole / "scheduler", tokenizer=whole / "tokenizer")
    request = plain_request("z-image")
    ours = Rank(base, transformer_weights_path=weights_of(whole), component_paths=paths).one(**request)
    assert_same_picture(ours, Stock(whole).pixels(**request))
    assert levels_apart(ours, stock("z-image").pixels(**request)) > 5


def test_an_all_in_one_file_supplies_what_it_holds_unless_a_flag_names_another(checkpoint, tmp_path):
    folder = checkpoint("sd3-medium")
    prefixes = dict(transformer="model.diffusion_model.", vae="first_stage_model.")
    prefixes |= dict(
        text_encoder="text_encoders.clip_l.transformer.", text_encoder_3="text_encoders.t5xxl.transformer."
    )
    parts = {
        component: {prefix + key: value for key, value in load_file(weights_of(folder, component)).items()}
        for component, prefix in prefixes.items()
    }
    everything = {key: value for part in parts.values() for key, value in part.items()}
    save_file(everything, file := tmp_path / "all.safetensors")

    model = opened(folder, transformer_weights_path=file)
    assert model.checkpoint.replaced.keys() == prefixes.keys()
    for component, part in parts.items():
        assert model.checkpoint.weight_files(component) == [file]
        assert {key for key in everything if model.checkpoint.owns(component, key)} == part.keys()
    assert (model.parameters, model.stored_bytes) == (opened(folder).parameters, 4 * opened(folder).parameters)

    named = opened(folder, transformer_weights_path=file, component_paths=dict(vae=folder / "vae")).checkpoint
    assert named.weight_files("vae") == [weights_of(folder, "vae")]
    only_vae = opened(folder, component_paths=dict(vae=file)).checkpoint
    assert (list(only_vae.replaced), only_vae.tensors("vae").keys()) == (["vae"], parts["vae"].keys())


@pytest.mark.parametrize("has_projection", [True, False])
def test_ltx2s_connectors_come_from_its_file_only_if_it_has_all_of_them(has_projection, checkpoint, tmp_path):
    own = [f"model.diffusion_model.{key}" for key in load_file(weights_of(checkpoint("ltx2")))]
    others = ["vae.decoder.a", "audio_vae.decoder.a", "vocoder.a", "model.diffusion_model.video_embeddings_connector.a"]
    others += ["text_embedding_projection.aggregate_embed.weight"] * has_projection
    found = opened(checkpoint("ltx2"), transformer_weights_path=saved(tmp_path / "ltx.safetensors", own + others))
    assert found.checkpoint.tensors("transformer").keys() == set(own)
    assert found.checkpoint.replaced.keys() - {"connectors"} == {"transformer", "vae", "audio_vae", "vocoder"}
    assert ("connectors" in found.checkpoint.replaced) == has_projection


@pytest.mark.parametrize(
    ("family", "component", "message"),
    [
        ("z-image", "transformer", "is a Z-Image transformer, not a transformer of FLUX.1"),
        ("flux1-schnell", "transformer", "guidance_embeds is False in the weights, and True in the config"),
        ("flux1", "vae", "is a VAE, .* --component-paths.vae"),
        ("flux1", "text_encoder_2", "is a text encoder, .* --component-paths.text_encoder_2$"),
        ("flux1", "text_encoder", "is a text encoder, .* --component-paths.text_encoder$"),
        ("z-image", "text_encoder", "is a text encoder, .* reads only CLIP and T5"),
    ],
)
def test_another_kind_of_file_is_refused_as_what_it_is(family, component, message, checkpoint):
    with pytest.raises(CheckpointError, match=message):
        opened(checkpoint("flux1"), transformer_weights_path=weights_of(checkpoint(family), component))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["blocks.0.q.lora_A.weight", "blocks.0.q.lora_B.weight"], "is a LoRA, .* --lora-path"),
        (["a.qweight", "a.wscales", "a.lora_up", "a.lora_down", "b.lora_up"], "Nunchaku"),
        (["model.diffusion_model.input_blocks.0.0.weight", "first_stage_model.decoder.conv_in.bias"], "Diffusion UNet"),
    ],
)
def test_such_a_file_is_refused_with_or_without_a_base(keys, message, checkpoint, tmp_path):
    file = saved(tmp_path / "mine.safetensors", keys)
    for model, settings in ((file, {}), (checkpoint("flux1"), dict(transformer_weights_path=file))):
        with pytest.raises(CheckpointError, match=message):
            opened(model, **settings)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("flux1", dict(component_paths=dict(vea="x")), "reads no component 'vea'.*it has transformer, vae"),
        ("flux1", dict(component_paths=dict(vae="none")), "the vae is needed"),
        ("flux1", dict(transformer_weights_path="./gone.gguf"), "for the transformer, './gone.gguf' is not a file"),
        ("flux1", dict(transformer_weights_path=__file__), "is not a .safetensors or .gguf file"),
        ("flux1", dict(quantization="gguf"), "the transformer is not stored so"),
        ("flux1", dict(quantization="bitsandbytes"), "the transformer is not stored so"),
        ("wan21-i2v", dict(component_paths=dict(image_encoder="none")), "names no image_encoder"),
        ("hunyuan", dict(transformer_weights_path="x.gguf"), "so transformer_weights_path cannot apply"),
        ("sdxl", dict(component_paths=dict(transformer="x")), "has no component 'transformer'"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(family, settings, message, checkpoint):
    with pytest.raises((ConfigError, CheckpointError), match=message):
        opened(checkpoint(family), **settings)


def test_a_file_does_not_inherit_the_quantization_of_the_weights_that_it_replaces(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("z-image"), tmp_path / "base")
    config = base / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "sdnq"}}))
    with pytest.raises(CheckpointError, match="sdnq"):
        opened(base)
    replaced = opened(base, transformer_weights_path=weights_of(checkpoint("z-image"))).checkpoint
    assert "quantization_config" not in replaced.config("transformer")
