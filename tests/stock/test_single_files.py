"""Stable Diffusion's all-in-one files, against diffusers' own reading of them."""

import json
import os
import subprocess
import sys

import diffusers as df
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint, convert_open_clip_checkpoint
from safetensors.torch import load_file, save_file

from impasto.catalog.pipeline_files import stable_diffusion_base
from impasto.errors import CheckpointError, ConfigError
from tests.support.loras import random_lora, save_lora
from tests.support.mock_hub import MockHub
from tests.support.original_layout import to_original
from tests.support.other_pipelines import OTHERS, StockRank, stock_pixels
from tests.support.quantized import weights_file
from tests.support.random_weights import randomise
from tests.support.server import impasto
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart
from tests.weights.test_original_layouts import assert_same_weights, numbered_rows
from tests.weights.test_single_files import as_ldm_vae

REQUEST = OTHERS["sdxl"].request
SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
_OPEN_CLIP = {
    "encoder.layers.": "transformer.resblocks.",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


def as_open_clip(encoder):
    weights = {key.removeprefix("text_model."): each for key, each in encoder.state_dict().items()}
    tensors = {"text_projection": weights.pop("text_projection.weight").T, "logit_scale": torch.tensor(4.6)}
    for key in [key for key in weights if ".q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    for key, each in weights.items():
        for ours, theirs in _OPEN_CLIP.items():
            key = key.replace(ours, theirs)
        tensors[key] = each
    return tensors


def fine_tune(folder):
    """A stock pipeline whose every model differs from the folder's."""
    pipe = Stock(folder).pipe
    for name, part in pipe.components.items():
        if isinstance(part, torch.nn.Module):
            randomise(part, f"tuned/{name}")
    return pipe


def all_in_one(pipe, path, **more):
    clip = {
        f"text_model.{key.removeprefix('text_model.')}": each for key, each in pipe.text_encoder.state_dict().items()
    }
    clip["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    parts = {
        "model.diffusion_model.": to_original("UNet2DConditionModel", pipe.unet.state_dict()),
        "first_stage_model.": as_ldm_vae(pipe.vae.state_dict()),
    }
    if hasattr(pipe, "text_encoder_2"):
        parts["conditioner.embedders.0.transformer."] = clip
        parts["conditioner.embedders.1.model."] = as_open_clip(pipe.text_encoder_2)
    else:
        parts["cond_stage_model.transformer."] = clip
        more |= {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.tensor(0.9)}
    tensors = {prefix + key: each for prefix, part in parts.items() for key, each in part.items()} | more
    save_file({key: each.contiguous() for key, each in tensors.items()}, path)
    return path


@pytest.mark.parametrize(
    "config",
    [
        dict(cross_attention_dim=768),
        dict(
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
    ],
    ids=["1.5", "xl"],
)
def test_the_unets_original_names_are_those_that_diffusers_reads(config):
    weights = numbered_rows("UNet2DConditionModel", **config)
    original = {
        f"model.diffusion_model.{key}": each for key, each in to_original("UNet2DConditionModel", weights).items()
    }
    assert_same_weights(convert_ldm_unet_checkpoint(original, config | dict(layers_per_block=2)), weights)


def test_the_tests_open_clip_names_are_those_that_diffusers_reads(other):
    encoder = Stock(other("sdxl")).pipe.text_encoder_2
    assert_same_weights(convert_open_clip_checkpoint(encoder, as_open_clip(encoder), prefix=""), encoder.state_dict())


@pytest.mark.parametrize("name", ["sdxl", "sd15"])
def test_an_all_in_one_file_gives_every_model(name, other, tmp_path, caplog):
    pipe = fine_tune(other(name))
    rank = StockRank(other(name), transformer_weights_path=all_in_one(pipe, tmp_path / "tuned.safetensors"))
    assert_same_picture(rank.pixels(**REQUEST), stock_pixels(pipe, **REQUEST))
    assert "not read" not in caplog.text


@pytest.mark.slow
def test_a_file_takes_adapters_offload_and_another_vae(other, tmp_path):
    pipe = fine_tune(other("sdxl"))
    file = all_in_one(pipe, tmp_path / "tuned.safetensors")
    lora = save_lora(random_lora(pipe, ("unet", "text_encoder_2")), tmp_path / "loras/ink.safetensors")
    pipe.vae = Stock(other("sdxl")).pipe.vae
    save_file({key: each.contiguous() for key, each in as_ldm_vae(pipe.vae.state_dict()).items()}, tmp_path / "vae.sft")
    pipe.load_lora_weights(lora.parent, weight_name=lora.name)
    rank = StockRank(
        other("sdxl"), transformer_weights_path=file, component_paths=dict(vae=tmp_path / "vae.sft"),
        lora_path=lora, lora_scale=0.25, lora_dir=lora.parent, enable_layerwise_offload=True,
    )  # fmt: skip
    assert_same_picture(rank.pixels(**REQUEST, lora={"name": "ink", "scale": 0.75}), stock_pixels(pipe, **REQUEST))


def test_a_file_that_predicts_velocity_sets_the_scheduler(other, tmp_path):
    pipe = Stock(other("sdxl")).pipe
    file = all_in_one(pipe, tmp_path / "v.safetensors", v_pred=torch.empty(0), ztsnr=torch.empty(0))
    plain = stock_pixels(pipe, **REQUEST)
    changes = dict(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **changes)
    expected = stock_pixels(pipe, **REQUEST)
    assert levels_apart(plain, expected) > 5
    assert_same_picture(StockRank(other("sdxl"), transformer_weights_path=file).pixels(**REQUEST), expected)


def test_a_folder_replaces_the_scheduler(other, tmp_path):
    pipe = Stock(other("sdxl")).pipe
    pipe.scheduler = df.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.scheduler.save_pretrained(tmp_path)
    rank = StockRank(other("sdxl"), component_paths=dict(scheduler=tmp_path))
    assert_same_picture(rank.pixels(**REQUEST), stock_pixels(pipe, **REQUEST))


def test_nothing_in_a_file_is_dropped_in_silence(other, tmp_path, caplog):
    pipe, folder = Stock(other("sd15")).pipe, other("sd15")
    stray = all_in_one(pipe, tmp_path / "stray.safetensors", **{"embedding_manager.word": torch.ones(2)})
    StockRank(folder, transformer_weights_path=stray)
    assert "1 tensor(s) of no part of the model, which are not read, such as 'embedding_manager.word'" in caplog.text
    more = all_in_one(pipe, tmp_path / "more.safetensors", **{"model.diffusion_model.extra.weight": torch.ones(2)})
    with pytest.raises(CheckpointError, match=r"unet would not use, such as '.*extra.weight'"):
        StockRank(folder, transformer_weights_path=more)
    less = {key: each for key, each in load_file(stray).items() if not key.endswith("out.2.bias")}
    save_file(less, tmp_path / "less.safetensors")
    with pytest.raises(CheckpointError, match=r"has no tensor 'conv_out.bias'"):
        StockRank(folder, transformer_weights_path=tmp_path / "less.safetensors")


def test_a_wrong_file_or_component_is_refused(other, tmp_path):
    folder = other("sdxl")
    with pytest.raises(CheckpointError, match="is a VAE, not the unet"):
        StockRank(folder, transformer_weights_path=weights_file(folder, "vae"))
    with pytest.raises(CheckpointError, match="but its config calls for"):
        StockRank(folder, transformer_weights_path=all_in_one(Stock(other("sd15")).pipe, tmp_path / "v1.safetensors"))
    with pytest.raises(ConfigError, match=r"has no component 'text_encoder_3'; it has .*unet"):
        StockRank(folder, component_paths=dict(text_encoder_3=folder / "text_encoder"))


@pytest.mark.parametrize(
    ("channels", "context", "base"),
    [
        (4, 2048, SDXL),
        (9, 2048, "diffusers/stable-diffusion-xl-1.0-inpainting-0.1"),
        (4, 768, "stable-diffusion-v1-5/stable-diffusion-v1-5"),
        (4, 1024, None),  # Stable Diffusion 2, whose files do not say what they predict
        (8, 768, None),
    ],
)
def test_a_unets_shapes_tell_its_base_model(channels, context, base):
    attention = "input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight"
    assert stable_diffusion_base({"input_blocks.0.0.weight": (320, channels, 3, 3), attention: (640, context)}) == base


@pytest.mark.slow
def test_a_file_alone_takes_only_configs_from_the_hub(other, tmp_path):
    file = all_in_one(fine_tune(other("sdxl")), tmp_path / "tuned.safetensors")
    hub = MockHub({SDXL: {"main": other("sdxl")}})
    environment = os.environ | hub.environment(tmp_path)
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in REQUEST.items()]
    try:
        command = [sys.executable, "-m", "tests.support.open_model", json.dumps([dict(model=str(file))])]
        (found,) = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
        words = [file, "a cat", "--seed=0", "--dtype=float32", "--enforce-eager", "--output", tmp_path / "out.png"]
        made = impasto("generate", *words, *settings, env=environment)
    finally:
        hub.close()
    assert found == dict(
        base=SDXL, card=None, **dict.fromkeys(["unet", "vae", "text_encoder", "text_encoder_2"], file.name)
    )
    assert made.returncode == 0, made.stderr
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == []
    expected = stock_pixels(fine_tune(other("sdxl")), **REQUEST)
    assert_same_picture(decode_picture((tmp_path / "out.png").read_bytes()), expected)
