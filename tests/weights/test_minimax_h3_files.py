"""MiniMax-H3's single files and adapters, under the names that ComfyUI and the trainers give them."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference

from impasto.catalog.lora import lora_at
from impasto.catalog.model import open_model
from impasto.catalog.single_file import with_base_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError
from impasto.weights.lora_formats import read_adapter
from tests.support.loras import assert_applied_both_ways, kohya_lora, matrices, save_lora, stock_with
from tests.support.minimax_h3 import FAMILY, assert_same_clip_and_sound
from tests.support.original_layout import to_original
from tests.support.quantized import quantize
from tests.support.rank import Rank
from tests.support.requests import plain_request, sample_picture
from tests.support.selection import slow
from tests.support.stock import Stock, assert_same_picture, levels_apart
from tests.weights.test_original_layouts import assert_same_weights, numbered_rows
from tests.weights.test_single_files import original_of, saved

CLASS = "MiniMaxH3Transformer3DModel"
REQUEST = plain_request(FAMILY, pictures=[], num_inference_steps=2)


def test_diffusers_converts_the_original_layout_back():
    weights = numbered_rows(CLASS, num_layers=2)
    original = to_original(CLASS, weights)
    assert "token_refiner.blocks.1.attn.qkv_proj.weight" in original
    assert_same_weights(convert_minimax_h3_transformer_checkpoint_to_diffusers(original, {}), weights)


@pytest.mark.parametrize(
    ("name", "component", "other"),
    [("minimax_h3_fl2va_bf16", "transformer", "transformer_ref"), ("h3_Ref2VA", "transformer_ref", "transformer")],
)
def test_a_file_alone_is_the_transformer_of_its_name_and_the_other_stays_out(name, component, other, tmp_path):
    weights = {key: torch.zeros(1) for key in to_original(CLASS, numbered_rows(CLASS))}
    config = with_base_model(build_config(model=saved(weights, tmp_path / f"{name}.safetensors")))
    assert config.model == "MiniMaxAI/MiniMax-H3"
    assert (list(config.component_weights_paths), config.component_paths) == ([component], {other: "none"})


@pytest.mark.parametrize(("name", "is_warned"), [("my_h3_mix", True), ("my_h3_fl2va_mix", False)])
def test_a_file_alone_is_warned_of_if_its_name_has_no_task(name, is_warned, tmp_path, caplog):
    weights = {key: torch.zeros(1) for key in to_original(CLASS, numbered_rows(CLASS))}
    config = with_base_model(build_config(model=saved(weights, tmp_path / f"{name}.safetensors")))
    assert list(config.component_weights_paths) == ["transformer"]
    assert ("does not say which transformer" in caplog.text) == is_warned


def statistics_of(vae):
    return {name: torch.tensor(vae.config[name]) for name in ("latents_mean", "latents_std")}


def comfy_vae(vae):
    """As ComfyUI's modules read it: a head's query, key and value side by side, and an MLP's gate first."""
    own = vae.state_dict()
    weights = statistics_of(vae) | {"decoder.mask_token": torch.zeros(1, 1, 8)}
    names = {
        "down_blocks": "down",
        "resnets": "block",
        "conv_shortcut": "nin_shortcut",
        "downsamplers.0": "downsample",
        "proj_in": "x_embedder",
        "to_out.0": "to_out",
        "net.0.proj": "w1",
        "net.2": "w2",
        "to_q": "to_qkv",
    }
    heads = vae.config.decoder_num_attention_heads
    for key, weight in own.items():
        if ".to_q." in key:
            parts = [own[key.replace("to_q", f"to_{part}")].unflatten(0, (heads, -1)) for part in "qkv"]
            weight = torch.cat(parts, dim=1).flatten(0, 1)
        if ".net.0.proj." in key:
            weight = torch.cat(weight.chunk(2)[::-1])
        if not re.search(r"\.to_[kv]\.", key):
            weights[re.sub("|".join(names), lambda match: names[match[0]], key)] = weight
    return weights


def comfy_audio_vae(vae):
    """With plain weights, where diffusers has each one's length and direction."""
    own = vae.state_dict()
    weights = statistics_of(vae) | {key: each for key, each in own.items() if not key.endswith(("_g", "_v"))}
    for name in (key.removesuffix("_g") for key in own if key.endswith("_g")):
        direction = F.normalize(own[f"{name}_v"].flatten(1)).view_as(own[f"{name}_v"])
        weights[name] = own[f"{name}_g"] * direction
    return weights


def test_comfyuis_files_of_both_vaes_give_stocks_picture_and_sound(checkpoint, stock, tmp_path):
    pipe = stock(FAMILY).pipe
    assert pipe.vae.config.decoder_num_attention_heads > 1
    files = dict(vae=comfy_vae(pipe.vae), audio_vae=comfy_audio_vae(pipe.audio_vae))
    paths = {name: str(saved(weights, tmp_path / f"{name}.safetensors")) for name, weights in files.items()}
    request = REQUEST | dict(pictures=[sample_picture()])
    (ours,) = Rank(checkpoint(FAMILY), component_paths=paths).outputs([request])
    assert_same_clip_and_sound(ours, stock(FAMILY).call(output_type="np", **request))


def test_a_file_that_is_named_for_the_other_transformer_is_warned_of(checkpoint, tmp_path, caplog):
    file = saved(original_of(checkpoint(FAMILY)), tmp_path / "minimax_h3_ref2va.safetensors")
    open_model(build_config(model=checkpoint(FAMILY), transformer_weights_path=file))
    assert "by its name it is the transformer_ref" in caplog.text


def test_the_makers_own_shards_are_refused_for_their_order_of_rows(checkpoint, tmp_path):
    saved(original_of(checkpoint(FAMILY)), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "MiniMaxH3DiTModel"}))
    with pytest.raises(CheckpointError, match="MiniMax's own code"):
        Rank(checkpoint(FAMILY), transformer_weights_path=tmp_path)


@torch.no_grad()
def pruned(folder, transformer, rank=8):
    """As ComfyUI's files: each time's activated embedding in a small basis, and the modulation layers in it too."""
    curve = F.silu(transformer.time_embedder(transformer.time_proj(torch.linspace(0, 1, 1025))))
    basis = torch.linalg.svd(curve, full_matrices=False).Vh[:rank].T
    weights = {key: each for key, each in original_of(folder).items() if not key.startswith("time_embedder.")}
    weights |= {key: each @ basis for key, each in weights.items() if key.endswith("adaln_proj.linear.weight")}
    return weights | {"adaln_t_table": curve @ basis}


def test_a_pruned_file_gives_the_picture_of_the_whole_one(checkpoint, stock, tmp_path):
    folder = checkpoint(FAMILY)
    file = saved(pruned(folder, stock(FAMILY).pipe.transformer), tmp_path / "pruned.safetensors")
    request = REQUEST | dict(pictures=[sample_picture()])
    assert_same_picture(Rank(folder, transformer_weights_path=file).one(**request), stock(FAMILY).pixels(**request))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [dict(dtype="bfloat16"), dict(dtype="bfloat16", quantization="int8"), dict(quantization="fp8")], ids=str
)
def test_a_pruned_file_with_quantized_blocks_runs_in_any_precision(options, checkpoint, stock, tmp_path):
    folder = checkpoint(FAMILY)
    weights = pruned(folder, stock(FAMILY).pipe.transformer)
    in_blocks = {key: each for key, each in weights.items() if key.startswith("blocks.") and "adaln" not in key}
    written = quantize(in_blocks, "fp8-comfy-older")
    written.tensors.update({key: weights[key].contiguous() for key in weights.keys() - in_blocks.keys()})
    ours = Rank(folder, transformer_weights_path=written.save(tmp_path / "model"), **options).one(**REQUEST)
    expected = stock(FAMILY).pixels(**REQUEST).astype(int)
    assert abs(ours - expected).mean() < 0.2 * abs(ours[:, ::-1] - expected).mean()


def original_lora(folder, path, flat):
    """For every linear layer, as ai-toolkit or musubi-tuner names them."""
    layers = {key.removesuffix(".weight"): each.shape for key, each in original_of(folder).items() if each.ndim == 2}
    names = {name: f"lora_unet_{name.replace('.', '_')}" if flat else f"diffusion_model.{name}" for name in layers}
    return save_lora(kohya_lora({names[name]: shape for name, shape in layers.items()}), path)


@pytest.mark.parametrize("flat", [slow(False), slow(True)])
def test_an_adapter_under_the_original_names_gives_stocks_picture(flat, checkpoint, tmp_path):
    folder = checkpoint(FAMILY)
    path = original_lora(folder, tmp_path / "a.safetensors", flat)
    assert_applied_both_ways(folder, REQUEST, path, 0.8, stock_with(folder, REQUEST, (path, 0.8, {})))


@pytest.mark.parametrize("paths", [{}, slow({"transformer": "none"})], ids=["both", "alone"])
def test_an_adapter_changes_the_transformer_for_references_too(paths, checkpoint, stock, tmp_path):
    folder = checkpoint(FAMILY)
    path = original_lora(folder, tmp_path / "a.safetensors", flat=False)
    theirs = REQUEST | dict(references=[MiniMaxH3ImageReference(sample_picture())])
    adapted = Stock(folder)
    adapted.pipe.load_lora_weights(tmp_path, weight_name=path.name, load_into_transformer_ref=True)
    expected = adapted.pixels(**theirs)
    assert levels_apart(expected, stock(FAMILY).pixels(**theirs)) > 5
    ours = REQUEST | dict(task="ref2va", pictures=[sample_picture()], lora={"name": "a"})
    assert_same_picture(Rank(folder, lora_dir=tmp_path, component_paths=paths).one(**ours), expected)


def test_diffsynths_rows_are_put_in_the_order_that_diffusers_gives_them(checkpoint, tmp_path):
    down, up = matrices(2 * 3 * 128, 8, 4, torch.Generator().manual_seed(0))
    weights = {"blocks.0.attn.qkv_proj.lora_A.default.weight": down, "blocks.0.attn.qkv_proj.lora_B.default.weight": up}
    converted = _convert_non_diffusers_minimax_h3_lora_to_diffusers(weights)
    stacked = torch.cat([converted[f"transformer.transformer_blocks.0.attn.to_{part}.lora_B.weight"] for part in "qkv"])
    path = save_lora(weights, tmp_path / "a.safetensors")
    lora = lora_at(path, "a", open_model(build_config(model=checkpoint(FAMILY))).checkpoint)
    (entry,), _ = read_adapter(lora.files[0], ["transformer"])
    assert torch.equal(entry.difference.up, stacked)
