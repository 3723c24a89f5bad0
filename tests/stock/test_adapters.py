"""Adapters for a pipeline that has no family, against diffusers' own loader. SDXL stands for them all."""

import json
import logging

import diffusers as df
import numpy as np
import peft
import pytest
import torch
from PIL import Image, ImageOps

from impasto import Omni
from impasto.errors import CheckpointError, RequestError
from impasto.weights.original_layouts import origins
from tests.support.adapter_kinds import adapter_of_everything
from tests.support.loras import matrices, random_lora, save_lora
from tests.support.other_pipelines import OTHERS, StockRank, sample_mask, sibling, stock_pixels
from tests.support.quantized import weights_file
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart
from tests.support.stock_variants import describing_here

REQUEST = OTHERS["sdxl"].request


def kohya(pipe, seed, original):
    """As sd-scripts writes one: for attention and convolutions, and for both text encoders."""
    weights = dict(pipe.unet.named_parameters())
    places = origins("UNet2DConditionModel" if original else "", {name: each.shape for name, each in weights.items()})
    layers = {
        f"lora_unet_{places[name].key}": each
        for name, each in weights.items()
        if each.ndim > 1 and (".attentions." in name or "resnets.0.conv" in name)
    }
    for prefix, encoder in (("lora_te1", pipe.text_encoder), ("lora_te2", pipe.text_encoder_2)):
        for name, each in encoder.named_parameters():
            if each.ndim == 2 and "encoder.layers." in name:
                layers[f"{prefix}_text_model.{name.removeprefix('text_model.')}"] = each
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in layers.items():
        down, up = matrices(len(weight), weight[0].numel(), 4, generator)
        layer = name.removesuffix(".weight").replace(".", "_")
        tensors[f"{layer}.lora_down.weight"] = down.view(4, *weight.shape[1:])
        tensors[f"{layer}.lora_up.weight"] = up.view(*up.shape, *[1] * (weight.ndim - 2))
        tensors[f"{layer}.alpha"] = torch.tensor(6.0)
    return tensors


@pytest.fixture(scope="module")
def shelf(other, tmp_path_factory):
    root, pipe = tmp_path_factory.mktemp("loras"), Stock(other("sdxl")).pipe
    save_lora(kohya(pipe, 0, original=True), root / "ink.safetensors")
    save_lora(kohya(pipe, 1, original=False), root / "chalk.safetensors")
    layers = ["to_q", "to_k", "to_v"]
    plain = random_lora(pipe, ("unet",), ranks=(2,), wanted=lambda name: name.endswith(tuple(layers)))
    config = {"unet.r": 2, "unet.lora_alpha": 8, "unet.target_modules": layers}
    save_lora(plain, root / "oil.safetensors", config)
    save_lora({key: each[:, :5].contiguous() for key, each in plain.items()}, root / "narrow.safetensors")
    save_lora(random_lora(Stock(other("chroma")).pipe), root / "foreign.safetensors")
    save_lora(plain | {"unet.conv_in.lora_mid.weight": torch.ones(2, 2)}, root / "tucker.safetensors")
    save_lora({key: each * np.nan for key, each in plain.items()}, root / "nan.safetensors")
    return root


@pytest.fixture(scope="module")
def rank(other, shelf):
    return StockRank(other("sdxl"), lora_dir=shelf)


def stock_with(folder, shelf, **scales):
    pipe = Stock(folder).pipe
    for name in scales:
        pipe.load_lora_weights(shelf, weight_name=f"{name}.safetensors", adapter_name=name)
    pipe.set_adapters(list(scales), list(scales.values()))
    return pipe


@pytest.mark.parametrize("name", ["ink", "chalk", "oil"])
def test_a_file_gives_stocks_picture_at_the_start_and_for_a_request(name, other, shelf, rank):
    plain = rank.pixels(**REQUEST)
    expected = stock_pixels(stock_with(other("sdxl"), shelf, **{name: 0.8}), **REQUEST)
    assert levels_apart(plain, expected) > 5
    assert_same_picture(rank.pixels(**REQUEST, lora={"name": name, "scale": 0.8}), expected)
    assert np.array_equal(rank.pixels(**REQUEST), plain)
    stored = weights_file(other("sdxl"), "unet").read_bytes()
    merged = StockRank(other("sdxl"), lora_path=shelf / f"{name}.safetensors", lora_scale=0.8)
    assert_same_picture(merged.pixels(**REQUEST), expected)
    assert weights_file(other("sdxl"), "unet").read_bytes() == stored  # which the model maps


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, dict(enable_layerwise_offload=True)], ids=str)
def test_every_kind_of_adapter_on_every_tensor(settings, other, tmp_path):
    pipe = Stock(other("sdxl")).pipe
    tensors, differences = adapter_of_everything(pipe, ("unet", "text_encoder", "text_encoder_2"))
    path = save_lora({key: each.contiguous() for key, each in tensors.items()}, tmp_path / "all.safetensors")
    for component, own in differences.items():
        for key, difference in own.items():
            getattr(pipe, component).get_parameter(key).data.add_(difference, alpha=0.5)
    expected = stock_pixels(pipe, **REQUEST)
    beside = StockRank(other("sdxl"), lora_dir=tmp_path, **settings)
    assert_same_picture(beside.pixels(**REQUEST, lora={"name": "all", "scale": 0.5}), expected)
    assert_same_picture(
        StockRank(other("sdxl"), lora_path=path, lora_scale=0.5, **settings).pixels(**REQUEST), expected
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("narrow", "is for another model"),
        ("foreign", "matches no layer"),
        ("tucker", "would not be applied"),
        ("nan", "not finite"),
    ],
)
def test_a_bad_file_fails_its_request_or_the_start_and_changes_no_weight(name, message, other, shelf, rank):
    plain = rank.pixels(**REQUEST)
    with pytest.raises(RequestError, match=message):
        rank.pixels(**REQUEST, lora=["ink", name])
    assert np.array_equal(rank.pixels(**REQUEST), plain)
    with pytest.raises(CheckpointError, match=message):
        StockRank(other("sdxl"), lora_path=shelf / f"{name}.safetensors")


def test_layers_that_the_model_lacks_are_named(other, tmp_path, caplog):
    weights = random_lora(Stock(other("sdxl")).pipe, ("unet",))
    weights |= {f"unet.nowhere.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    with caplog.at_level(logging.WARNING):
        StockRank(other("sdxl"), lora_path=save_lora(weights, tmp_path / "more.safetensors"))
    assert "layers that this model lacks, such as 'unet.nowhere'" in caplog.text


def test_a_lora_and_a_mask_through_the_openai_sdk(other, shelf):
    picture, mask = sample_picture(), sample_mask()
    cut_out = Image.merge("RGBA", [*picture.split(), ImageOps.invert(mask)])  # transparent where it may change
    settings = dict(num_inference_steps=4, guidance_scale=3.0, strength=0.8, seed=5)
    loras = [{"name": "ink", "scale": 0.7}, {"name": "oil", "scale": -0.4}]
    inpaint = sibling(stock_with(other("sdxl"), shelf, ink=0.7, oil=-0.4), df.StableDiffusionXLInpaintPipeline)
    expected = stock_pixels(inpaint, image=picture, mask_image=mask, width=128, height=96, **settings)

    flags = ["--dtype=float32", "--enforce-eager", "--enable-sleep-mode", "--lora-dir", shelf]
    with Server(other("sdxl"), *flags) as server:

        def edit(lora):
            body = settings | {"lora": json.dumps(lora)}
            made = server.openai.images.edit(
                prompt="a cat", image=as_file(picture), mask=as_file(cut_out), extra_body=body
            )
            return decode_picture(made.data[0].b64_json)

        assert_same_picture(edit(loras), expected)
        loaded = {each["id"] for each in server.http.get("/v1/loras").json()["data"] if each["loaded"]}
        assert loaded == {"ink", "oil"}
        refused = server.generate(prompt="a cat", **REQUEST, lora="foreign")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "lora")
        assert server.http.post("/v1/omni/sleep").json()["status"] == "SUCCESS"
        assert server.http.post("/v1/omni/wakeup").json()["status"] == "SUCCESS"
        assert_same_picture(edit(loras), expected)
        plain = server.generate(prompt="a cat", seed=0, **REQUEST).json()["data"][0]["b64_json"]
        assert_same_picture(decode_picture(plain), stock_pixels(Stock(other("sdxl")).pipe, **REQUEST))


@pytest.mark.slow
def test_a_script_names_an_adapter_by_its_path(other, shelf):
    with describing_here(), Omni(other("sdxl"), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate("a cat", seed=0, lora=str(shelf / "ink.safetensors"), **REQUEST)
    assert_same_picture(output.images[0], stock_pixels(stock_with(other("sdxl"), shelf, ink=1.0), **REQUEST))


def test_pefts_dora_of_convolutions_has_a_magnitude_for_each_output(other, tmp_path):
    pipe = Stock(other("sdxl")).pipe
    torch.manual_seed(0)
    model = peft.get_peft_model(pipe.unet, peft.LoraConfig(r=4, use_dora=True, target_modules=["conv1", "conv2"]))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "magnitude" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "dora")
    model.merge_and_unload()
    expected = stock_pixels(pipe, **REQUEST)
    assert_same_picture(StockRank(other("sdxl"), lora_dir=tmp_path).pixels(**REQUEST, lora={"name": "dora"}), expected)
    assert_same_picture(StockRank(other("sdxl"), lora_path=tmp_path / "dora").pixels(**REQUEST), expected)
