"""Offload changes where weights wait, and no pixel. On a CPU the same code moves them within one memory."""

import numpy as np
import pytest
import torch

from impasto.accel.parking import held_bytes
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow_except

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(1))]
MODES = ["enable_cpu_offload", "enable_layerwise_offload"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-edit", "sd3-medium", "wan22", "omnigen2"))
def test_offload_changes_no_pixel(family, device, checkpoint):
    def run(**settings):
        return Rank(checkpoint(family), device=torch.device(device), **settings).run(requests, join_at=(0, 1))

    requests = mixed_requests(family)[:2]
    expected = run()
    for mode in MODES:
        for picture, reference in zip(run(**{mode: True}), expected, strict=True):
            np.testing.assert_array_equal(picture, reference)


@pytest.mark.parametrize(("mode", "blocks_held"), [(MODES[0], 12), (MODES[1], 2)])
@pytest.mark.slow
def test_the_device_holds_one_component_or_two_layers(mode, blocks_held, checkpoint):
    rank, held = Rank(checkpoint("qwen-image-memory"), **{mode: True}), set()
    blocks, text_layers = (
        rank.family.denoiser.networks[0].blocks,
        rank.family.encoder.text_encoder.stock.model.language_model.layers,
    )

    def count(*_):
        held.add(tuple(sum(held_bytes(each.parameters()) > 0 for each in layers) for layers in (blocks, text_layers)))

    for block in blocks:
        block.register_forward_hook(count)
    rank.one(**plain_request("qwen-image", num_inference_steps=2))
    assert held == {(blocks_held, 0)}


@pytest.mark.slow
def test_by_layer_the_released_qwen_image_leaves_most_of_a_24_gb_card_free(checkpoint, tmp_path):
    folder = write_released("qwen-image", checkpoint("qwen-image"), tmp_path / "full", shallow=False)
    family = Rank(folder, device=torch.device("meta"), dtype="bfloat16", diffusion_load_format="dummy").family
    layers = [*family.denoiser.networks[0].blocks, *family.encoder.text_encoder.stock.model.language_model.layers]
    sizes = sorted(held_bytes(layer.parameters()) for layer in layers)
    whole = held_bytes(family.parameters())
    assert whole > 54e9
    modulation = held_bytes(family.denoiser.networks[0].modulation.layers.parameters())  # none of which stays
    assert whole - modulation - sum(sizes[:-2]) < 3e9
