"""Components in the layouts of their authors, ComfyUI and llama.cpp give the picture of the diffusers folder."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

from impasto.catalog import original_names
from impasto.errors import CheckpointError
from impasto.families.wan.original_names import WAN_22_VAE, WAN_TEXT_ENCODER
from impasto.weights.formats import stored_weights
from impasto.weights.reader import attach, fill
from tests.support.checkpoints import MATRIX
from tests.support.original_layout import to_original
from tests.support.quantized import quantize, save_gguf, weights_file
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow_except
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart
from tests.support.tiny_pipelines import CAUSAL_BLOCKS

COMFY = "model.diffusion_model."
RESIDUAL = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}  # their places in a block of Wan's VAE


def weights_of(folder, component):
    return {key: tensor.float() for key, tensor in load_file(weights_file(folder, component)).items()}


def original_of(folder, component="transformer"):
    architecture = json.loads((folder / component / "config.json").read_text())["_class_name"]
    return to_original(architecture, weights_of(folder, component))


def saved(weights, path, prefix=""):
    save_file({prefix + key: tensor.contiguous() for key, tensor in weights.items()}, path)
    return path


def renamed(weights, rules):
    return {original_names.renamed(key, rules): tensor for key, tensor in weights.items()}


def assert_same_as_folder(family, folder, **paths):
    request = plain_request(family, num_inference_steps=2)
    assert levels_apart(Rank(folder, component_paths=paths).one(**request), Rank(folder).one(**request)) == 0


@pytest.mark.parametrize("family", slow_except([*MATRIX, "ltx23"], "sd3-medium", "wan22"))
def test_every_familys_transformer_in_the_original_layout(family, checkpoint, tmp_path):
    folder = checkpoint(family)
    components = [path.name for path in folder.glob("transformer*")]
    paths = {name: saved(original_of(folder, name), tmp_path / f"{name}.safetensors", COMFY) for name in components}
    assert_same_as_folder(family, folder, **paths)


def stock_z_image(folder, written):
    """With the values of a quantized single file, under the names that diffusers' own converter gives them."""
    stock = Stock(folder)
    convert = single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers
    stock.pipe.transformer.load_state_dict(convert(dict(written.values)))
    return stock


def on_rank(folder, file, request):
    return Rank(folder, transformer_weights_path=file, tensor_parallel_size=2).one(**request)


@pytest.mark.parametrize(
    "name", slow_except(["fp8-comfy-older", "int8-convrot-header", "gguf-Q4_0", "nvfp4-comfy"], "gguf-Q4_0")
)
def test_a_quantized_single_file_is_cut_among_ranks(name, checkpoint, world, tmp_path):
    folder, request = checkpoint("z-image"), plain_request("z-image", num_inference_steps=2)
    written = quantize(original_of(folder), name, prefix=COMFY)
    picture = world(2).run(on_rank, folder, written.save(tmp_path / "model"), request)[0]
    assert_same_picture(picture, stock_z_image(folder, written).pixels(**request))


def test_a_local_turbo_folder_with_a_scaled_fp8_file_is_served_at_eight_unguided_steps(checkpoint, tmp_path):
    source = checkpoint("z-image")
    folder = shutil.copytree(source, tmp_path / "Z-Image-Turbo", ignore=shutil.ignore_patterns("transformer"))
    shutil.copytree(source / "transformer", folder / "transformer", ignore=shutil.ignore_patterns("*.safetensors"))
    written = quantize(original_of(source), "fp8-comfy-older", prefix=COMFY)
    with Server(
        folder, "--transformer-weights-path", written.save(tmp_path / "mine"), "--enforce-eager", "--dtype=float32"
    ) as server:
        answer = server.openai.images.generate(prompt="a cat", size="96x64", extra_body={"seed": 1})
    expected = stock_z_image(source, written).pixels(
        "a cat", 1, width=96, height=64, num_inference_steps=8, guidance_scale=0
    )
    assert_same_picture(decode_picture(answer.data[0].b64_json), expected)


def test_flux_norms_as_comfyui_now_saves_them(checkpoint, tmp_path):
    folder = checkpoint("flux2-klein")
    weights = renamed(original_of(folder), {r"\.scale$": ".weight"})
    assert_same_as_folder("flux2-klein", folder, transformer=saved(weights, tmp_path / "klein.safetensors"))


def test_a_gguf_file_may_drop_leading_ones_and_fold_a_3d_convolution(checkpoint, tmp_path):
    folder = checkpoint("wan21")
    weights = {key: each.flatten(0, 1) if each.ndim > 2 else each for key, each in original_of(folder).items()}
    assert_same_as_folder("wan21", folder, transformer=save_gguf(weights, tmp_path / "wan.gguf", "wan"))


def as_ldm_vae(weights):
    rules = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda match: f"up.{3 - int(match[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"up.{3 - int(match[1])}.upsample",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1",
        "group_norm": "norm",
        "conv_norm_out": "norm_out",
        "conv_shortcut": "nin_shortcut",
    }
    return {key: each[..., None, None] if each.ndim == 2 else each for key, each in renamed(weights, rules).items()}


def test_flux_2s_own_vae_file(checkpoint, tmp_path):
    folder = checkpoint("flux2-klein")
    inside = {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"}
    weights = renamed(as_ldm_vae(weights_of(folder, "vae")), inside)
    assert_same_as_folder("flux2-klein", folder, vae=saved(weights, tmp_path / "ae.safetensors"))


def test_an_all_in_one_file_gives_its_vae_and_text_encoders_too(checkpoint, tmp_path):
    folder, request = checkpoint("flux1"), plain_request("flux1", num_inference_steps=2)
    parts = {
        COMFY: original_of(folder),
        "vae.": as_ldm_vae(weights_of(folder, "vae")),
        "text_encoders.clip_l.transformer.": weights_of(folder, "text_encoder"),
        "text_encoders.t5xxl.transformer.": weights_of(folder, "text_encoder_2"),
        "text_encoders.clip_l.": {"logit_scale": torch.tensor(4.6)},
    }
    weights = {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}
    base = shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    rank = Rank(base, transformer_weights_path=saved(weights, tmp_path / "all.safetensors"))
    assert levels_apart(rank.one(**request), Rank(folder).one(**request)) == 0


def test_ltx_2s_one_file_with_both_vaes_the_vocoder_and_the_connectors(checkpoint, tmp_path):
    folder, request = checkpoint("ltx2"), plain_request("ltx2", num_inference_steps=2)
    statistics = {
        "latents_mean": "per_channel_statistics.mean-of-means",
        "latents_std": "per_channel_statistics.std-of-means",
    }
    video = statistics | {
        r"down_blocks\.(\d)(\.downsamplers\.0)?": lambda match: f"down_blocks.{2 * int(match[1]) + bool(match[2])}",
        r"up_blocks\.(\d)(\.upsamplers\.0)?": lambda match: f"up_blocks.{2 * int(match[1]) + 2 - bool(match[2])}",
        r"encoder\.mid_block": "encoder.down_blocks.8",
        r"decoder\.mid_block": "decoder.up_blocks.0",
        "resnets": "res_blocks",
    }
    vocoder = {"upsamplers": "ups", "resnets": "resblocks", "conv_in": "conv_pre", "conv_out": "conv_post"}
    connectors = {
        r"^(video|audio)_connector\.": rf"{COMFY}\1_embeddings_connector.",
        "transformer_blocks": "transformer_1d_blocks",
        "^text_proj_in": "text_embedding_projection.aggregate_embed",
        "norm_q": "q_norm",
        "norm_k": "k_norm",
    }
    parts = {
        COMFY: original_of(folder),
        "vae.": renamed(weights_of(folder, "vae"), video) | {"per_channel_statistics.channel": torch.arange(128.0)},
        "audio_vae.": renamed(weights_of(folder, "audio_vae"), statistics),
        "vocoder.": renamed(weights_of(folder, "vocoder"), vocoder),
        "": renamed(weights_of(folder, "connectors"), connectors),
    }
    weights = {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}
    rank = Rank(folder, transformer_weights_path=saved(weights, tmp_path / "ltx-2-19b-dev.safetensors"))
    assert len(rank.model.checkpoint.replaced) == 5
    (ours,), (theirs,) = (each.outputs([request]) for each in (rank, Rank(folder)))
    assert levels_apart(ours.data, theirs.data) == 0
    assert (ours.sound.samples == theirs.sound.samples).all()


@pytest.mark.parametrize("kind", [diffusers.AutoencoderKLWan, diffusers.AutoencoderKLQwenImage])
def test_wan_21s_vae_which_qwen_image_shares(kind, tmp_path):
    """At the released depth, which diffusers' converter takes for granted."""
    sizes = CAUSAL_BLOCKS | dict(num_res_blocks=2, dim_mult=[1, 2, 4, 4])
    flat = {
        r"up_blocks\.(\d)\.resnets\.(\d)": lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"upsamples.{4 * int(match[1]) + 3}",
        "down_blocks": "downsamples",
        r"(samples\.\d+)\.(norm|conv)([12])\b": lambda match: f"{match[1]}.residual.{RESIDUAL[match[2] + match[3]]}",
    }
    weights = {key: torch.randn_like(tensor) for key, tensor in kind(**sizes).state_dict().items()}
    file = saved(renamed(renamed(weights, flat), WAN_22_VAE), tmp_path / "vae.safetensors")
    attach(model := kind(**sizes), stored_weights([file]), lambda _: torch.float32)
    fill(model, torch.device("cpu"))
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_wans_own_names_for_its_text_encoder_and_22s_vae(checkpoint, tmp_path):
    folder = checkpoint("wan22-5b")
    text = renamed(weights_of(folder, "text_encoder"), {r"^encoder\.": "", "^shared": "embed_tokens"})
    vae = renamed(weights_of(folder, "vae"), WAN_22_VAE)
    assert_same_as_folder(
        "wan22-5b",
        folder,
        text_encoder=saved(renamed(text, WAN_TEXT_ENCODER), tmp_path / "umt5.safetensors"),
        vae=saved(vae, tmp_path / "vae.safetensors"),
    )


DECODER_NAMES = {
    r"^(model\.)?(language_model\.)?(model\.)?": "",
    "embed_tokens": "token_embd",
    r"^norm\.": "output_norm.",
    "lm_head": "output",
    r"^layers\.": "blk.",
    "input_layernorm": "attn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}
GEMMA_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
T5_NAMES = {
    r"^(shared|encoder\.embed_tokens)": "token_embd",
    r"^encoder\.final_layer_norm": "enc.output_norm",
    r"^encoder\.block": "enc.blk",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
    r"layer\.0\.SelfAttention\.": "attn_",
    r"layer\.0\.layer_norm": "attn_norm",
    r"layer\.1\.layer_norm": "ffn_norm",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn_gate",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn_up",
    r"layer\.1\.DenseReluDense\.wo": "ffn_down",
}


def as_llama_cpp(weights, architecture):
    """What llama.cpp's converter makes of a text encoder. A vision tower would go to a file of its own."""
    if architecture == "t5encoder":
        return renamed(weights, T5_NAMES)
    weights = {key: tensor for key, tensor in weights.items() if not re.search("visual|vision|multi_modal", key)}
    own_names = GEMMA_NAMES if architecture == "gemma3" else {"post_attention_layernorm": "ffn_norm"}
    weights = renamed(weights, DECODER_NAMES | own_names)
    for key, tensor in weights.items():
        if architecture == "llama" and re.search(r"attn_[qk]\.", key):
            weights[key] = tensor.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)  # heads of 8
        if architecture == "gemma3" and key.endswith("norm.weight"):
            weights[key] = tensor + 1
        if architecture == "gemma3" and key == "token_embd.weight":
            weights[key] = tensor[:-64]
    return weights


@pytest.mark.parametrize(
    ("family", "component", "architecture"),
    [
        ("z-image", "text_encoder", "qwen3"),
        ("qwen-image", "text_encoder", "qwen2vl"),
        ("qwen-edit", "text_encoder", "qwen2vl"),  # with the base model's vision tower
        ("flux2-dev", "text_encoder", "llama"),
        ("ltx2", "text_encoder", "gemma3"),
        ("flux1", "text_encoder_2", "t5encoder"),
        ("wan21", "text_encoder", "t5encoder"),
    ],
)
def test_text_encoders_under_llama_cpps_names(family, component, architecture, checkpoint, tmp_path):
    folder, request = checkpoint(family), plain_request(family, num_inference_steps=2)
    file = save_gguf(as_llama_cpp(weights_of(folder, component), architecture), tmp_path / "text.gguf", architecture)
    assert_same_picture(Rank(folder, component_paths={component: file}).one(**request), Rank(folder).one(**request))


def test_an_editor_names_the_vision_tower_that_neither_its_gguf_nor_its_base_has(checkpoint, tmp_path):
    folder = checkpoint("qwen-edit")
    file = save_gguf(as_llama_cpp(weights_of(folder, "text_encoder"), "qwen2vl"), tmp_path / "text.gguf", "qwen2vl")
    base = shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("model.safetensors"))
    with pytest.raises(CheckpointError, match="no vision tower"):
        Rank(base, component_paths={"text_encoder": file})
