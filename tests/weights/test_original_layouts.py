"""The tables of original names, against diffusers' converters, which go the other way."""

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_ltx2_lora_to_diffusers

from impasto.weights.original_layouts import Origin, origins
from tests.support.original_layout import to_original

LTX_2_3 = dict.fromkeys(["gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"], True)
ONE_OF_EACH = dict(num_layers=1, num_single_layers=1)


def numbered_rows(architecture, **config):
    """A state dict of the released width, cut to one column, in which no two rows are equal."""
    with torch.device("meta"):
        model = getattr(diffusers, architecture)(**config)
    weights, count = {}, 0
    for key, tensor in model.state_dict().items():
        weights[key] = torch.arange(count, count + len(tensor)).view(-1, *[1] * (tensor.ndim - 1))
        count += len(tensor)
    return weights


def assert_same_weights(weights, expected):
    assert weights.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(weights[key], expected[key])] == []


@pytest.mark.parametrize(
    ("architecture", "converter", "config", "mark"),
    [
        ("ZImageTransformer2DModel", "z_image_transformer_checkpoint", dict(n_layers=2), "layers.1.attention.qkv"),
        ("FluxTransformer2DModel", "flux_transformer_checkpoint", ONE_OF_EACH | dict(guidance_embeds=True), "img_in"),
        ("Flux2Transformer2DModel", "flux2_transformer_checkpoint", ONE_OF_EACH, "single_stream_modulation.lin"),
        (
            "SD3Transformer2DModel",
            "sd3_transformer_checkpoint",
            dict(num_layers=3, dual_attention_layers=(0,), qk_norm="rms_norm"),
            "joint_blocks.0.x_block.attn2.qkv",
        ),
        (
            "WanTransformer3DModel",
            "wan_transformer",
            dict(num_layers=2, image_dim=1280, added_kv_proj_dim=5120),
            "blocks.1.cross_attn.k_img",
        ),
        (
            "WanVACETransformer3DModel",
            "wan_transformer",
            dict(num_layers=2, vace_layers=[0, 1]),
            "vace_blocks.0.before_proj",
        ),
        ("LTX2VideoTransformer3DModel", "ltx2_transformer", dict(num_layers=2), "av_ca_a2v_gate_adaln_single.linear"),
    ],
)
def test_diffusers_converts_the_original_layout_back(architecture, converter, config, mark):
    weights = numbered_rows(architecture, **config)
    original = to_original(architecture, weights)
    assert f"{mark}.weight" in original
    convert = getattr(single_file_utils, f"convert_{converter}_to_diffusers")
    assert_same_weights(convert(original), weights)


def test_ltx_2_3_s_names_are_those_that_diffusers_knows_from_adapters():
    weights = numbered_rows("LTX2VideoTransformer3DModel", num_layers=1, **LTX_2_3)
    original = to_original("LTX2VideoTransformer3DModel", weights)
    assert "audio_prompt_adaln_single.linear.weight" in original
    converted = _convert_non_diffusers_ltx2_lora_to_diffusers({f"diffusion_model.{k}": v for k, v in original.items()})
    assert_same_weights({key.removeprefix("transformer."): each for key, each in converted.items()}, weights)


def test_longcat_has_flux_s_names_without_the_pooled_text():
    longcat, flux = (
        to_original(architecture, numbered_rows(architecture, **ONE_OF_EACH))
        for architecture in ("LongCatImageTransformer2DModel", "FluxTransformer2DModel")
    )
    assert longcat.keys() == {key for key in flux if not key.startswith("vector_in.")}


def test_a_class_without_a_table_keeps_its_names_and_rows():
    shapes = {"norm_out.linear.weight": (8, 4), "gain": ()}
    assert origins("QwenImageTransformer2DModel", shapes) == {
        "norm_out.linear.weight": Origin("norm_out.linear.weight", (range(8),)),
        "gain": Origin("gain", ()),
    }


def test_fused_parts_may_differ_in_height_and_come_in_any_order():
    shapes = {f"layers.10.attention.to_{part}.weight": (rows, 8) for part, rows in [("v", 2), ("q", 8), ("k", 2)]}
    assert list(origins("ZImageTransformer2DModel", shapes).values()) == [
        Origin("layers.10.attention.qkv.weight", (rows,)) for rows in (range(10, 12), range(8), range(8, 10))
    ]
