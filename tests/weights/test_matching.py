"""Every stored tensor is used, is known to be unneeded, or stops the start."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.errors import CheckpointError
from tests.support.quantized import weights_file
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import Stock, assert_same_picture, levels_apart


def changed_copy(folder, component, root, added=(), removed=()):
    copy = shutil.copytree(folder, root / "changed")
    weights = load_file(file := weights_file(copy, component))
    kept = {key: tensor.clone() for key, tensor in weights.items() if key not in removed}
    save_file(kept | {key: torch.ones(2) for key in added}, file)
    return copy


@pytest.mark.parametrize(
    ("family", "component", "key", "advice"),
    [
        ("z-image", "transformer", "layers.2.attention.to_q.weight", "another variant"),  # one block more
        ("z-image", "transformer", "layers.0.attention.to_q.bias", "another variant"),
        ("z-image", "transformer", "layers.0.attention.to_q.weight_quantizer._scale", "quantization"),
        ("z-image", "transformer", "layers.0.attention.to_q.lora_A.weight", "lora_path"),
        ("z-image", "text_encoder", "layers.3.mlp.up_proj.weight", "another variant"),
        ("qwen-edit", "text_encoder", "visual.blocks.9.norm1.weight", "another variant"),
        ("z-image", "vae", "quant_conv.weight", "another variant"),
        ("flux1-schnell", "transformer", "time_text_embed.guidance_embedder.linear_1.bias", "base model"),
        ("qwen-edit-2509", "transformer", "__index_timestep_zero__", "Qwen-Image-Edit-2511"),
    ],
)
def test_a_tensor_that_would_be_left_over_stops_the_start(family, component, key, advice, checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=f"{component} would not use, such as '{key}'.*{advice}"):
        Rank(changed_copy(checkpoint(family), component, tmp_path, added=[key]))


@pytest.mark.parametrize(
    ("family", "component", "keys"),
    [
        ("z-image", "text_encoder", ["lm_head.weight", "layers.0.self_attn.rotary_emb.inv_freq"]),
        ("flux1", "text_encoder", ["text_model.embeddings.position_ids", "text_projection.weight", "logit_scale"]),
        ("wan21", "text_encoder", ["spiece_model", "decoder.final_layer_norm.weight"]),
        ("wan21", "transformer", ["blocks.0.attn2.norm_added_q.weight", "model_sampling.sigmas"]),
        ("z-image", "vae", ["model_ema.decay", "model_ema.num_updates"]),
        ("qwen-edit-2511", "transformer", ["__index_timestep_zero__"]),
    ],
)
def test_parts_that_are_known_to_be_unneeded_change_nothing(family, component, keys, checkpoint, tmp_path):
    folder, request = checkpoint(family), plain_request(family, num_inference_steps=1)
    changed = changed_copy(folder, component, tmp_path, added=keys)
    assert levels_apart(Rank(changed).one(**request), Rank(folder).one(**request)) == 0


def test_sd3s_own_clip_l_has_no_projection_which_stands_for_the_identity(checkpoint, tmp_path):
    folder, request = checkpoint("sd3-medium"), plain_request("sd3-medium", num_inference_steps=2)
    stock = Stock(folder)
    torch.nn.init.eye_(stock.pipe.text_encoder.text_projection.weight)
    changed = changed_copy(folder, "text_encoder", tmp_path, removed=["text_projection.weight"])
    assert_same_picture(Rank(changed).one(**request), stock.pixels(**request))


def test_a_vaes_statistics_may_not_be_missing(checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tensor 'bn\.running_var'"):
        Rank(changed_copy(checkpoint("flux2-klein"), "vae", tmp_path, removed=["bn.running_var"]))
