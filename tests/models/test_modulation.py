"""Modulation is computed for many steps at once, and its weights rest in between."""

import pytest
import torch

from impasto.accel.parking import held_bytes
from impasto.models.modulation import STEPS_AT_ONCE
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import plain_request
from tests.support.stock import assert_same_picture


def counted(rank):
    """A list that gains an entry whenever the modulation's layers run."""
    calls = []
    rank.family.denoiser.networks[0].modulation.register_forward_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("family", ["flux1", "z-image"])
def test_a_long_schedule_gives_stocks_picture_from_two_tables(family, checkpoint, stock):
    rank = Rank(checkpoint(family))
    calls = counted(rank)
    request = plain_request(family, height=32, width=32, num_inference_steps=STEPS_AT_ONCE + 2)
    assert_same_picture(rank.one(**request), stock(family).pixels(**request))
    assert len(calls) == 2


def test_qwen_images_requests_share_a_schedules_table(checkpoint, stock):
    rank = Rank(checkpoint("qwen-image"))
    calls = counted(rank)
    first = plain_request("qwen-image")
    for request, tables in [(first, 1), (first | dict(prompt="a cow"), 1), (first | dict(width=160), 2)]:
        assert_same_picture(rank.one(**request), stock("qwen-image").pixels(**request))
        assert len(calls) == tables


def test_offloaded_modulation_leaves_the_device_when_its_table_is_made(checkpoint, stock):
    rank = Rank(checkpoint("qwen-image"), enable_cpu_offload=True)
    request = plain_request("qwen-image")
    assert_same_picture(rank.one(**request), stock("qwen-image").pixels(**request))
    assert held_bytes(rank.family.denoiser.networks[0].modulation.layers.parameters()) == 0


@pytest.mark.slow
def test_modulation_is_a_third_of_qwen_image(checkpoint, tmp_path):
    folder = write_released("qwen-image", checkpoint("qwen-image"), tmp_path / "qwen", shallow=False)
    rank = Rank(folder, device=torch.device("meta"), dtype="bfloat16", diffusion_load_format="dummy")
    layers = rank.family.denoiser.networks[0].modulation.layers
    assert sum(weight.nbytes for weight in layers.parameters()) == pytest.approx(13.6e9, rel=0.01)
