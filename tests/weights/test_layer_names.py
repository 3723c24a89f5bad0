"""Every naming of an adapter's keys leads to the right stored tensors."""

import codecs
from itertools import cycle, product

import pytest
import torch

from impasto.catalog.lora import LoraFile, fingerprint_of
from impasto.catalog.lora_keys import LoraKey, parse_key
from impasto.weights.changes import Changes
from impasto.weights.layer_names import LayerNames
from impasto.weights.lora_formats import AdapterError, read_adapter
from impasto.weights.placeholders import Piece
from tests.support.adapter_kinds import adapter_of_everything, lora
from tests.support.loras import kohya_lora, save_lora

DOTTED = ["", "transformer.", "diffusion_model.", "model.diffusion_model.", "base_model.model.", "unet.", "pipe.dit."]
DOTTED += ["base_model.model.transformer.", "transformer._orig_mod."]
JOINED = ["lora_unet_", "lora_unet__", "lora_transformer_", "lycoris_"]
PAIRS = [
    (".lora_down.weight", ".lora_up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    ("_lora.down.weight", "_lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    (".lora_A", ".lora_B"),
]


def spelled(prefix, layer):
    return prefix + (layer.replace(".", "_") if prefix in JOINED else layer)


def placed(pipe, path):
    """What the adapter adds to each tensor that it changes, by component; and its warnings."""
    models = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    changes, found = Changes(*read_adapter(LoraFile(path, 0, fingerprint_of(path)), list(models))), {}
    for component, model in models.items():
        shapes = {key: tuple(each.shape) for key, each in model.named_parameters()}
        pieces = [Piece(None, key, shape, tuple(map(range, shape)), component) for key, shape in shapes.items()]
        changes.place(component, LayerNames(type(model).__name__, pieces))
        for piece in filter(changes.of, pieces):
            found[f"{component}.{piece.key}"] = changes.of(piece).difference_at(piece, torch.device("cpu"))
    return found, changes.finish()


def test_any_prefix_goes_with_any_suffix():
    for prefix, pair in product(DOTTED + JOINED, PAIRS):
        name = spelled(prefix, "transformer_blocks.0.attn.to_out.0")
        assert [parse_key(name + suffix) for suffix in pair] == [
            LoraKey("transformer", name.removeprefix(prefix), role) for role in ("down", "up")
        ]


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux1", "flux2-klein", "sd3-medium", "wan21-i2v", "ltx2"])
def test_the_namings_in_turn_reach_every_tensor(family, original, stock, tmp_path):
    pipe, namings, renamed = stock(family).pipe, cycle(product(PAIRS, DOTTED + JOINED)), {}
    tensors, differences = adapter_of_everything(pipe, original=original, kinds=[lora])
    naming_of = {}
    for key, tensor in tensors.items():
        layer, _, suffix = key.partition(".")[2].removesuffix(".weight").rpartition(".")
        if layer not in naming_of:
            naming_of[layer] = next(namings)
        (down, up), prefix = naming_of[layer]
        renamed[spelled(prefix, layer) + {"lora_down": down, "lora_up": up}.get(suffix, f".{suffix}")] = tensor
    found, warnings = placed(pipe, save_lora(renamed, tmp_path / "a.safetensors"))
    torch.testing.assert_close(found, {f"transformer.{key}": each for key, each in differences["transformer"].items()})
    assert not warnings


def xlabs(width):
    shapes = {f"double_blocks.1.processor.qkv_lora{n}": (3 * width, width) for n in (1, 2)}
    shapes |= {f"double_blocks.1.processor.proj_lora{n}": (width, width) for n in (1, 2)}
    shapes["single_blocks.0.processor.qkv_lora"] = (3 * width, width)
    shapes["single_blocks.0.processor.proj_lora"] = (width, 5 * width)
    return {key.replace(".lora_", "."): each for key, each in kohya_lora(shapes).items() if "alpha" not in key}


def kohya_split_qkv(width):
    name, generator = "lora_unet_double_blocks_0_txt_attn_qkv", torch.Generator().manual_seed(0)
    up = torch.block_diag(*torch.randn(3, width, 2, generator=generator))
    down = torch.randn(6, width, generator=generator)
    return {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down, f"{name}.alpha": torch.tensor(2.0)}


def one_trainer(width):
    layers = ["transformer_blocks_0_attn_to_out_0", "transformer_blocks_1_attn_add_k_proj"]
    return kohya_lora({f"lora_transformer_{layer}": (width, width) for layer in layers})


def musubi_wan(width):
    return kohya_lora(
        {f"lora_unet_blocks_0_{kind}_attn_{part}": (width, width) for kind, part in product(["self", "cross"], "qkvo")}
        | {"lora_unet_blocks_0_ffn_0": (2 * width, width), "lora_unet_blocks_0_ffn_2": (width, 2 * width)}
    )


def kohya_z_image(width):
    shapes = {"layers_0_attention_qkv": (3 * width, width), "context_refiner_0_attention_out": (width, width)}
    return kohya_lora({f"lora_unet_{layer}": shape for layer, shape in shapes.items()})


def both_layouts_z_image(width):
    return kohya_z_image(width) | kohya_lora(
        {f"lora_unet_layers_0_attention_to_{part}": (width, width) for part in "qkv"}, 1
    )


def kohya_flux2(width):
    shapes = {"double_blocks_0_img_attn_qkv": (3 * width, width), "single_blocks_1_linear1": (9 * width, width)}
    return kohya_lora({f"lora_unet_{layer}": shape for layer, shape in shapes.items()})


def cut_prefix_flux2(width):
    tensors = kohya_lora({"diffusion_model.sformer_blocks.0.attn.to_q": (width, width)})
    return {
        key.replace("_down", "_A").replace("_up", "_B"): each for key, each in tensors.items() if "alpha" not in key
    }


@pytest.mark.parametrize(
    ("family", "make"),
    [
        ("flux1", xlabs),
        ("flux1", kohya_split_qkv),
        ("flux1", one_trainer),
        ("wan21", musubi_wan),
        ("z-image", kohya_z_image),
        ("z-image", both_layouts_z_image),
        ("flux2-klein", kohya_flux2),
        ("flux2-klein", cut_prefix_flux2),
    ],
)
def test_the_trainers_that_diffusers_knows_are_read_as_it_reads_them(family, make, stock, tmp_path):
    pipe = stock(family).pipe
    width = next(each for key, each in pipe.transformer.named_parameters() if "to_q" in key).shape[1]
    found, warnings = placed(pipe, save_lora(make(width), tmp_path / "a.safetensors"))
    converted = pipe.lora_state_dict(make(width))
    downs = {key: each for key, each in converted.items() if ".lora_A" in key}
    expected = {key.replace(".lora_A", ""): converted[key.replace("_A.", "_B.")] @ each for key, each in downs.items()}
    torch.testing.assert_close(found, expected)
    assert len(warnings) == (make is both_layouts_z_image)


CLIP, T5 = "encoder.layers.0.self_attn.q_proj", "encoder.block.0.layer.0.SelfAttention.q"


@pytest.mark.parametrize(
    ("family", "name", "layers"),
    [
        ("flux1", "lora_te_text_model_encoder_layers_0_self_attn_q_proj", [f"text_encoder.{CLIP}"]),
        ("flux1", f"text_encoders.clip_l.transformer.text_model.{CLIP}", [f"text_encoder.{CLIP}"]),
        ("flux1", "text_encoder.text_model.encoder.layers.0.self_attn.to_q", [f"text_encoder.{CLIP}"]),
        ("flux1", spelled("lora_unet_", T5).replace("unet", "te2"), [f"text_encoder_2.{T5}"]),
        ("flux1", spelled("lora_unet_", T5).replace("unet", "te3"), [f"text_encoder_2.{T5}"]),
        ("sd3-medium", f"text_encoders.t5xxl.transformer.{T5}", [f"text_encoder_3.{T5}"]),
        ("sd3-medium", f"text_encoders.clip_g.transformer.text_model.{CLIP}", [f"text_encoder_2.text_model.{CLIP}"]),
        (
            "z-image",
            "text_encoders.qwen3_4b.transformer.model.layers.0.mlp.up_proj",
            ["text_encoder.layers.0.mlp.up_proj"],
        ),
        ("ltx2", "text_embedding_projection.aggregate_embed", ["connectors.text_proj_in"]),
        (
            "ltx2",
            "diffusion_model.audio_embeddings_connector.transformer_1d_blocks.0.attn1.to_k",
            ["connectors.audio_connector.transformer_blocks.0.attn1.to_k"],
        ),
        ("wan21", "blocks.0.attn2.processor.to_out", ["transformer.blocks.0.attn2.to_out.0"]),
        ("wan21", "blocks.0.attn2.to_kv", [f"transformer.blocks.0.attn2.to_{part}" for part in "kv"]),
        ("wan21", "blocks.0.attn1.to_qkv", [f"transformer.blocks.0.attn1.to_{part}" for part in "qkv"]),
    ],
)
def test_other_components_and_diffusers_own_fused_layers(family, name, layers, stock, tmp_path):
    pipe = stock(family).pipe
    parts = (layer.partition(".") for layer in layers)
    weight = torch.cat([getattr(pipe, component).get_submodule(layer).weight for component, _, layer in parts])
    difference = torch.arange(float(weight.numel())).view_as(weight)
    found, _ = placed(pipe, save_lora({f"{name}.diff": difference}, tmp_path / "a.safetensors"))
    assert list(found) == [f"{layer}.weight" for layer in layers]
    assert torch.equal(torch.cat(list(found.values())), difference)


def peft_folder_with(config, folder):
    layer = "base_model.model.blocks.0.attn1.to_q"
    tensors = {f"{layer}.lora_A.weight": torch.ones(2, 64), f"{layer}.lora_B.weight": torch.ones(64, 2)}
    (folder / "adapter_config.json").write_bytes(config)
    return save_lora(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    "config", [codecs.BOM_UTF8 + b'{"lora_alpha": 3}\r\n', '{"lora_alpha": "3", "peft_type": "lora"}'.encode("utf-16")]
)
def test_a_config_that_was_edited_on_windows(config, stock, tmp_path):
    (difference,) = placed(stock("wan21").pipe, peft_folder_with(config, tmp_path))[0].values()
    assert torch.equal(difference, torch.full((64, 64), 3.0))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b'{"r": 2,}', "has a damaged adapter_config.json: .* line 1"),
        (b"[]", "not a JSON object"),
        (b'{"lora_alpha": null}', "lora_alpha for .* is None, and not a number"),
        (b'{"lora_alpha": NaN}', "not a number"),
        (b'{"peft_type": "ADALORA"}', "is of peft's type 'ADALORA'"),
        (b'{"init_lora_weights": "pissa_niter_4"}', "save it as a plain LoRA"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(config, message, stock, tmp_path):
    with pytest.raises(AdapterError, match=message):
        placed(stock("wan21").pipe, peft_folder_with(config, tmp_path))
