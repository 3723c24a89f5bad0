"""Full differences, DoRA, LoKr and LoHa, against the stock pipeline with the change added by hand, or by peft."""

import logging
from functools import partial

import numpy as np
import peft
import pytest
import torch

from impasto.errors import CheckpointError
from tests.support.adapter_kinds import adapter_of_everything, lora, stock_plus
from tests.support.loras import assert_applied_both_ways, both_ways, kohya_lora, save_lora
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import Stock, assert_same_picture

slow = partial(pytest.param, marks=pytest.mark.slow)

COMPONENTS = {
    "flux1": ("transformer", "text_encoder", "text_encoder_2"),
    "sd3-medium": ("transformer", "text_encoder", "text_encoder_2", "text_encoder_3"),
    "z-image": ("transformer", "text_encoder"),
    "ltx2": ("transformer", "connectors"),
    "wan22": ("transformer", "transformer_2"),
}
OTHERS = [
    "hvideo-meanflow",
    "z-image",
    "qwen-image",
    "qwen-layered",
    "flux2-klein",
    "sd3-medium",
    "longcat",
    "ovis",
    "wan22",
    "ltx2",
    "ltx23",
]


@pytest.fixture
def everything(checkpoint, stock, tmp_path):
    """A family's folder, a request, an adapter of every tensor, and the picture with it at 0.7."""

    def make(family, **options):
        tensors, differences = adapter_of_everything(
            stock(family).pipe, COMPONENTS.get(family, ["transformer"]), **options
        )
        folder, request = checkpoint(family), plain_request(family, num_inference_steps=2)
        path = save_lora(tensors, tmp_path / "everything.safetensors")
        return folder, request, path, stock_plus(folder, request, differences, 0.7)

    return make


@pytest.mark.parametrize("family", ["flux1", "wan21-i2v", *map(slow, OTHERS)])
def test_every_kind_on_every_tensor_in_the_original_layout(family, everything):
    folder, request, path, expected = everything(family)
    assert_applied_both_ways(folder, request, path, 0.7, expected)


@pytest.mark.parametrize(
    ("family", "original", "settings"),
    [
        ("flux1", False, dict(tensor_parallel_size=2)),
        ("wan21", True, dict(use_hsdp=True, hsdp_shard_size=2)),
        ("wan21", True, dict(tensor_parallel_size=2, enable_layerwise_offload=True)),
        slow("flux1", True, dict(ulysses_degree=2, enable_cpu_offload=True)),
        slow("flux1", True, dict(use_hsdp=True, hsdp_shard_size=2)),
        *(
            slow(family, True, dict(tensor_parallel_size=2))
            for family in ["z-image", "flux2-klein", "sd3-medium", "ltx2"]
        ),
        slow("ltx2", True, dict(use_hsdp=True, hsdp_shard_size=2)),
        slow("z-image", False, dict(ring_degree=2, enable_layerwise_offload=True)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_every_kind_on_two_ranks(family, original, settings, world, everything):
    folder, request, path, expected = everything(family, original=original)
    for picture in world(2).run(both_ways, folder, path, request, 0.7, **settings)[0]:
        assert_same_picture(picture, expected)


@pytest.mark.slow
def test_every_kind_beside_eight_bit_layers_in_bfloat16(everything):
    folder, request, path, _ = everything("flux2-klein")
    settings = dict(dtype="bfloat16", quantization="int8")
    side, merged = (each.astype(int) for each in both_ways(folder, path, request, 0.7, **settings))
    plain = Rank(folder, **settings).one(**request)
    assert np.abs(side - merged).mean() < 0.25 * np.abs(plain - merged).mean()


def _randomise_adapters(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "magnitude" in name:
            parameter.data *= 1 + 0.1 * noise
        elif any(mark in name for mark in ("lora_", "lokr_", "hada_")):
            parameter.data = noise * (0.07 if "lora_" in name else 0.2)


TARGETS = dict(target_modules=["to_q", "to_v", "to_out.0", "img_in"], alpha_pattern={"to_v": 5})


@pytest.mark.parametrize(
    "config",
    [
        partial(peft.LoraConfig, r=4, lora_alpha=6, use_dora=True),
        partial(peft.LoKrConfig, r=2, alpha=3, decompose_both=True, rank_pattern={"to_q": 16}),
        partial(peft.LoHaConfig, r=4, alpha=6),
    ],
    ids=["dora", "lokr", "loha"],
)
def test_a_folder_that_peft_saved_gives_peft_s_picture(config, checkpoint, tmp_path):
    folder, request = checkpoint("flux2-klein"), plain_request("flux2-klein", num_inference_steps=2)
    stock = Stock(folder)
    model = peft.get_peft_model(stock.pipe.transformer, config(**TARGETS)).eval()
    _randomise_adapters(model)
    model.save_pretrained(tmp_path / "peft")
    assert_applied_both_ways(folder, request, tmp_path / "peft", 1.0, stock.pixels(**request))


def test_a_dora_comes_on_top_of_another_adapter_as_in_peft(checkpoint, tmp_path):
    folder, request = checkpoint("flux2-klein"), plain_request("flux2-klein", num_inference_steps=2)
    stock = Stock(folder)
    model = peft.get_peft_model(stock.pipe.transformer, peft.LoraConfig(r=2, **TARGETS), "first")
    model.add_adapter("second", peft.LoraConfig(r=4, use_dora=True, **TARGETS))
    model.base_model.set_adapter(["first", "second"])
    _randomise_adapters(model.eval())
    model.save_pretrained(tmp_path)
    expected, paths = stock.pixels(**request), [tmp_path / "first", tmp_path / "second"]
    assert_same_picture(Rank(folder, lora_path=paths).one(**request), expected)
    rank = Rank(folder, lora_path=paths[0], lora_dir=tmp_path)
    assert_same_picture(rank.one(**request, lora={"name": "second"}), expected)


def test_layers_that_the_model_lacks_are_skipped_with_a_warning(checkpoint, stock, tmp_path, caplog):
    folder, request = checkpoint("wan22"), plain_request("wan22", num_inference_steps=2)
    tensors, differences = adapter_of_everything(stock("wan22").pipe, kinds=[lora])
    lacking = kohya_lora({f"diffusion_model.blocks.0.cross_attn.{part}_img": (64, 64) for part in "kv"})
    path = save_lora(tensors | lacking, tmp_path / "for_wan21.safetensors")
    with caplog.at_level(logging.WARNING, "impasto"):
        assert_applied_both_ways(folder, request, path, 1.0, stock_plus(folder, request, differences))
    warnings = [message for message in caplog.messages if "cross_attn.k_img': 2 of its" in message]
    assert len(warnings) == 2  # for the request, and at the start
    few = {key: each for key, each in tensors.items() if ".blocks.0.ffn.0.lora" in key}
    with pytest.raises(CheckpointError, match="2 of its 3 changes, so it seems to be for another model"):
        Rank(folder, lora_path=save_lora(few | lacking, path))
