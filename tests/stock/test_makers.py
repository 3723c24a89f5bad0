"""Pipelines of many makers give stock's result, plain and under each flag."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.catalog.tested_pipelines import TESTED
from impasto.errors import CheckpointError
from impasto.messages import Sleep, Wake
from impasto.worker.stock_loader import blocks_of
from tests.support.loras import random_lora, save_lora
from tests.support.other_pipelines import OTHERS, StockRank, stock_pixels
from tests.support.quantized import quantized_copies, weights_file
from tests.support.selection import slow_except
from tests.support.stock import Stock, assert_same_picture, levels_apart


def test_the_command_and_the_page_name_the_pipelines_that_run_here():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert {each.pipeline for each in TESTED} == {each.pipeline for each in OTHERS.values()}
    assert all(f"| {each.model} | {each.maker} | `{each.pipeline}` |" in page for each in TESTED)


def denoiser_of(name):
    return "unet" if name.startswith("sd") else "transformer"


@pytest.mark.parametrize("name", slow_except(OTHERS, "chroma", "ernie-modular"))
def test_it_gives_stocks_result_and_counts_its_steps(name, other):
    request = OTHERS[name].request
    rank = StockRank(other(name))
    assert_same_picture(rank.pixels(**request), stock_pixels(Stock(other(name)).pipe, **request))
    steps = [course.steps_done for course in rank.courses]
    assert steps == sorted(steps) and len(set(steps)) >= request["num_inference_steps"]


@pytest.mark.parametrize("flag", ["enable_layerwise_offload", "enable_cpu_offload"])
@pytest.mark.parametrize("name", slow_except(OTHERS, "sdxl"))
def test_offload_sleep_and_adapters_together_give_stocks_result(name, flag, other, tmp_path):
    request = OTHERS[name].request
    pipe = Stock(other(name)).pipe
    adapters = [random_lora(pipe, (denoiser_of(name), "text_encoder"), seed, wanted=is_run) for seed in (0, 1)]
    merged, _ = (save_lora(each, tmp_path / f"{index}.safetensors") for index, each in enumerate(adapters))
    rank = StockRank(other(name), lora_path=merged, lora_dir=tmp_path, enable_sleep_mode=True, **{flag: True})
    whole = sum(weight.nbytes for weight in rank.runner._weights())
    rank.runner.warm_up()
    assert rank.runner.weight_bytes() < whole
    rank.runner.execute(Sleep())
    assert rank.runner.weight_bytes() == 0
    rank.runner.execute(Wake())

    add_to_weights(pipe, adapters[0], 1.0)
    without = stock_pixels(pipe, **request)
    add_to_weights(pipe, adapters[1], 0.5)
    expected = stock_pixels(pipe, **request)
    assert levels_apart(expected, without) > 2
    assert_same_picture(rank.pixels(**request, lora={"name": "1", "scale": 0.5}), expected)
    assert_same_picture(rank.pixels(**request), without)


def is_run(layer):
    return "lm_head" not in layer  # which is tied to the vocabulary


@torch.no_grad()
def add_to_weights(pipe, adapter, scale):
    for key in (key for key in adapter if key.endswith(".lora_A.weight")):
        component, _, layer = key.removesuffix(".lora_A.weight").partition(".")
        difference = adapter[key.replace("lora_A", "lora_B")] @ adapter[key]
        getattr(pipe, component).get_submodule(layer).weight.add_(difference, alpha=scale)


@pytest.mark.parametrize(("name", "method"), slow_except([*((name, "int8") for name in OTHERS), ("sdxl", "fp8")]))
def test_quantized_blocks_give_nearly_stocks_result(name, method, other):
    request = OTHERS[name].request
    rank = StockRank(other(name), quantization=method)
    blocks = blocks_of(rank.runner._models[denoiser_of(name)])
    layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
    assert layers and all(type(layer.weight).__module__.startswith("torchao") for layer in layers)
    expected = stock_pixels(Stock(other(name)).pipe, **request).astype(int)
    unrelated = np.abs(expected - expected[..., ::-1, :]).mean()
    assert 0 < np.abs(rank.pixels(**request) - expected).mean() < unrelated / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_weight_files_stand_in_for_its_denoiser_and_its_encoder(name, other, tmp_path):
    components = (denoiser_of(name), "text_encoder")
    quantized, truth = quantized_copies(other(name), tmp_path, "fp8-comfy", components=components)
    files = {each: shutil.copy(weights_file(quantized, each), tmp_path / f"{each}.safetensors") for each in components}
    rank = StockRank(other(name), transformer_weights_path=files.pop(components[0]), component_weights_paths=files)
    request = OTHERS[name].request
    assert_same_picture(rank.pixels(**request), stock_pixels(Stock(truth).pipe, **request))


def test_a_file_in_its_makers_layout_goes_through_diffusers_converter(other, tmp_path):
    names = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "norm_q": "q_norm", "norm_k": "k_norm"}
    tensors = {}
    for key, tensor in load_file(weights_file(other("ltx-modular"), "transformer")).items():
        tensors["model.diffusion_model." + ".".join(names.get(part, part) for part in key.split("."))] = tensor
    save_file(tensors, path := tmp_path / "ltx.safetensors")
    request = OTHERS["ltx-modular"].request
    expected = stock_pixels(Stock(other("ltx-modular")).pipe, **request)
    assert_same_picture(StockRank(other("ltx-modular"), transformer_weights_path=path).pixels(**request), expected)

    save_file(tensors | {"model.diffusion_model.extra.weight": torch.ones(2)}, path := tmp_path / "more.safetensors")
    with pytest.raises(CheckpointError, match="would not use, such as 'extra.weight'"):  # noqa: RUF043
        StockRank(other("ltx-modular"), transformer_weights_path=path)
