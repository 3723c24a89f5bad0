"""Whole checkpoints with quantized weights, against stock diffusers on the values that those stand for."""

import logging
import shutil
from functools import cache
from types import SimpleNamespace

import diffusers
import numpy as np
import psutil
import pytest
import torch
import transformers
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer
from safetensors.torch import load_file, save_file

from impasto.accel.parking import held_bytes
from impasto.messages import Sleep, Wake
from impasto.worker.warm_up import warm_up
from tests.support.checkpoints import MATRIX
from tests.support.loras import random_lora, save_lora, stock_with
from tests.support.quantized import FORMATS, SMALL, WIDENED, quantized_copies, weights_file
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow_except
from tests.support.stock import Stock, assert_same_picture, levels_apart

# Neighbouring layers take these by turns, so that a fused query, key and value has several.
MIXED = ("fp8-blockwise", "int8-convrot", "fp8-comfy-older", "nf4", "int8-per-row")
GGUF = ("gguf-Q8_0", "gguf-Q4_0", "gguf-Q5_1")
MIXTURES = {"mixed": MIXED, "gguf": GGUF}
REQUEST = plain_request("z-image", num_inference_steps=2)


@pytest.fixture(scope="module")
def copies(checkpoint, tmp_path_factory):
    """A family's checkpoint in these formats, and one with the values that they stand for."""

    @cache
    def build(family, *formats):
        folder = checkpoint(family)
        parts = [path.name for path in folder.iterdir() if path.name.startswith(("transformer", "text_encoder"))]
        return quantized_copies(folder, tmp_path_factory.mktemp(family), *formats, components=parts)

    return build


@pytest.fixture(scope="module")
def expected(copies):
    return cache(lambda *formats: Stock(copies("z-image", *formats)[1]).pixels(**REQUEST))


@pytest.mark.parametrize("name", slow_except(FORMATS, "fp8-comfy", "int8-convrot", "gguf-Q4_0", "nvfp4-comfy"))
def test_each_format_gives_stocks_picture_of_its_values(name, copies, expected, caplog):
    folder, _ = copies("z-image", name)
    with caplog.at_level(logging.INFO, "impasto"):
        rank = Rank(folder)
    assert_same_picture(rank.one(**REQUEST), expected(name))
    lines = [line for line in caplog.messages if " weights that " in line]
    assert len(lines) == 2
    assert all(line.endswith("are widened to float32" if name in WIDENED else "stay so in memory") for line in lines)


@pytest.mark.parametrize("name", slow_except(SMALL, "fp8-comfy", "int8-convrot", "gguf-Q4_0"))
def test_fp8_int8_and_gguf_stay_as_small_as_their_files(name, copies):
    folder, _ = copies("z-image", name)
    family = Rank(folder).family
    held = {
        "transformer": (family.denoiser.networks, family.denoiser.refine_caption),
        "text_encoder": (family.encoder.text_encoder,),
    }
    for component, modules in held.items():
        stored = sum(path.stat().st_size for path in (folder / component).iterdir() if path.suffix != ".json")
        assert held_bytes(weight for module in modules for weight in module.parameters()) < 1.2 * stored


@pytest.mark.parametrize("family", slow_except(MATRIX, "flux1", "wan22"))
def test_every_family_takes_quantized_transformers_and_text_encoders(family, copies):
    folder, truth = copies(family, *MIXED)
    request = plain_request(family)
    assert_same_picture(Rank(folder).one(**request), Stock(truth).pixels(**request))


def resident_after_freeing(folder, size):
    """The change in this process's memory, when it frees that many bytes and then serves a request."""
    rank, process = Rank(folder), psutil.Process()
    rank.one(**REQUEST)
    widened = torch.ones(size, dtype=torch.uint8)
    before = process.memory_info().rss
    del widened
    rank.one(**REQUEST)
    return process.memory_info().rss - before


def test_a_cpu_rank_does_not_hoard_the_memory_of_widened_weights(copies, world):
    size = 2**28
    changes = world(2).run(resident_after_freeing, copies("z-image", "fp8-comfy")[0], size)
    assert max(changes) < -size / 2


def test_ltx_2_takes_gguf(copies):
    """Its text encoder scales what it looks up in the vocabulary."""
    folder, truth = copies("ltx2", *GGUF)
    request = plain_request("ltx2", num_inference_steps=2)
    assert_same_picture(Rank(folder).one(**request), Stock(truth).pixels(**request))


def on_rank(folder, settings):
    rank = Rank(folder, **settings)
    return rank.one(**REQUEST), held_bytes(rank.family.denoiser.networks.parameters())


LAYOUTS = {
    "tensor": (2, dict(tensor_parallel_size=2)),
    "hsdp": (2, dict(use_hsdp=True, ulysses_degree=2)),
    "uneven-tensor": (4, dict(tensor_parallel_size=4)),  # which cuts through blocks and groups of columns
    "ring-cfg-vae": (4, dict(ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=2)),
    "tensor-offload": (3, dict(tensor_parallel_size=3, enable_layerwise_offload=True)),
}


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "tensor", "hsdp"))
@pytest.mark.parametrize("mixture", MIXTURES)
def test_every_layout_gives_the_same_picture(mixture, layout, copies, expected, world):
    (size, settings), (folder, _) = LAYOUTS[layout], copies("z-image", *MIXTURES[mixture])
    pictures, held = zip(*world(size).run(on_rank, folder, settings), strict=True)
    assert_same_picture(pictures[0], expected(*MIXTURES[mixture]))
    if layout in ("tensor", "hsdp"):
        assert max(held) < 0.65 * held_bytes(Rank(folder).family.denoiser.networks.parameters())


@pytest.mark.parametrize("switch", ["enable_cpu_offload", "enable_layerwise_offload", "enable_sleep_mode"])
def test_packed_weights_leave_the_device_and_come_back(switch, copies, expected):
    rank = Rank(copies("z-image", *MIXED)[0], **{switch: True})
    if switch == "enable_sleep_mode":
        rank.runner.execute(Sleep())
        assert held_bytes(rank.family.parameters()) == 0
        rank.runner.execute(Wake())
    else:
        assert held_bytes(rank.family.denoiser.networks[0].blocks.parameters()) == 0
    assert_same_picture(rank.one(**REQUEST), expected(*MIXED))


def with_adapters(folder, start, requested, settings):
    rank = Rank(folder, lora_path=start, lora_scale=0.7, lora_dir=requested.parent, **settings)
    return rank.one(**REQUEST, lora={"name": requested.stem}), held_bytes(rank.family.denoiser.networks.parameters())


@pytest.mark.parametrize("layout", slow_except(["alone", "tensor", "hsdp", "tensor-offload"], "alone", "tensor"))
def test_adapters_apply_in_full_and_leave_the_weights_small(layout, copies, stock, world, tmp_path):
    (size, settings), (folder, truth) = LAYOUTS.get(layout, (1, {})), copies("z-image", *GGUF)
    start, requested = (
        save_lora(random_lora(stock("z-image").pipe, seed=seed), tmp_path / f"{seed}.safetensors") for seed in (1, 2)
    )
    picture, held = world(size).run(with_adapters, folder, start, requested, settings)[0]
    assert_same_picture(picture, stock_with(truth, REQUEST, (start, 0.7, {}), (requested, 1.0, {})))
    assert held < 0.5 * weights_file(truth, "transformer").stat().st_size


def compiled(folder, adapter):
    torch.compiler.reset()
    rank = Rank(folder, compiled=True, lora_path=adapter)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        picture = rank.run([REQUEST, mixed_requests("z-image")[1]])[0]
    assert rank.compiler.enabled
    return picture


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-comfy-older", "fp8-blockwise", "int8-convrot", "gguf-Q5_1"])
def test_packed_weights_and_their_adapter_compile(name, copies, stock, world, tmp_path):
    folder, truth = copies("z-image", name)
    adapter = save_lora(random_lora(stock("z-image").pipe, ranks=(2,)), tmp_path / "style.safetensors")
    assert_same_picture(world(1).run(compiled, folder, adapter)[0], stock_with(truth, REQUEST, (adapter, 1.0, {})))


def test_in_bfloat16_each_weight_is_rounded_once(copies):
    folder, truth = copies("z-image", "fp8-comfy")
    ours, widened = (Rank(each, dtype="bfloat16").one(**REQUEST) for each in (folder, truth))
    assert levels_apart(ours, widened) == 0


def test_quantization_takes_the_files_values(copies):
    folder, truth = copies("z-image", "int8-per-row")
    ours, widened = (Rank(each, quantization="int8").one(**REQUEST) for each in (folder, truth))
    assert np.abs(ours.astype(int) - widened).mean() < 0.05 * widened.std()


def _by_bitsandbytes(library, **options):
    return library.BitsAndBytesConfig(**options)


def _by_torchao(library, recipe):
    from torchao import quantization

    return library.TorchAoConfig(getattr(quantization, recipe)(set_inductor_config=False))


SAVED = {
    "nf4": (_by_bitsandbytes, dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)),
    "bitsandbytes-int8": (_by_bitsandbytes, dict(load_in_8bit=True)),
    "torchao-int8": (_by_torchao, dict(recipe="Int8WeightOnlyConfig")),
    "torchao-fp8": (_by_torchao, dict(recipe="Float8WeightOnlyConfig")),
}


def _values_of(weight):
    import bitsandbytes.functional as bnb

    if getattr(weight, "quant_state", None) is not None:
        return bnb.dequantize_4bit(weight.data, weight.quant_state)
    if getattr(weight, "SCB", None) is not None:
        return bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
    return weight.dequantize()


@pytest.mark.parametrize("name", slow_except(SAVED, "nf4", "torchao-fp8"))
def test_folders_as_diffusers_and_transformers_save_them(name, checkpoint, tmp_path, monkeypatch):
    """The transformer's torchao tensors are pickled, and the text encoder's flattened into safetensors."""
    for quantizer in (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):  # they ask for a GPU, and need none
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    source, (configure, options) = checkpoint("z-image"), SAVED[name]
    folder, stock = shutil.copytree(source, tmp_path / "quantized"), Stock(source)
    for component, library in (("transformer", diffusers), ("text_encoder", transformers)):
        plain = getattr(stock.pipe, component)
        model = type(plain).from_pretrained(
            source / component, quantization_config=configure(library, **options), dtype=torch.float32, device_map="cpu"
        )
        shutil.rmtree(folder / component)
        model.save_pretrained(folder / component, safe_serialization="torchao" not in name)
        assert weights_size(folder / component) < 0.75 * weights_size(source / component)
        plain.load_state_dict({key: _values_of(weight) for key, weight in model.named_parameters()})
    assert_same_picture(Rank(folder).one(**REQUEST), stock.pixels(**REQUEST))


def weights_size(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix != ".json")


def test_a_cpu_that_cannot_hold_float32_weights_keeps_16_bits_and_computes_in_32(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("z-image"), tmp_path / "halves")
    for path in folder.glob("*/*.safetensors"):
        save_file({key: tensor.bfloat16() for key, tensor in load_file(path).items()}, path, {"format": "pt"})
    stored = sum(path.stat().st_size for path in folder.glob("*/*.safetensors"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * stored))
    for instructions in ("_is_amx_tile_supported", "_is_avx512_bf16_supported"):
        monkeypatch.setattr(torch.cpu, instructions, lambda: False)
    rank = Rank(folder, dtype="auto")
    assert rank.family.dtype == torch.float32
    assert rank.runner.weight_bytes() < 1.2 * stored
    assert_same_picture(rank.one(**REQUEST), Stock(folder).pixels(**REQUEST))
