"""What a rank holds, and the most that it holds while loading, from the allocator's own record."""

import gc
from unittest.mock import patch

import pytest

from tests.support.memory import measure_load
from tests.support.rank import Rank
from tests.support.selection import slow_except


@pytest.fixture(scope="module")
def whole(world, checkpoint):
    return world(1).run(measure_load, checkpoint("qwen-image-memory"), {})[0]


@pytest.mark.parametrize("degree", slow_except([2, 3, 4], 2))
@pytest.mark.parametrize("method", ["tensor", "hsdp"])
def test_each_component_shrinks_and_no_rank_loads_more_than_its_share(method, degree, whole, world, checkpoint):
    layout = dict(tensor_parallel_size=degree) if method == "tensor" else dict(use_hsdp=True, hsdp_shard_size=degree)
    assert whole.text_encoder > whole.denoiser > 50e6
    for load in world(degree).run(measure_load, checkpoint("qwen-image-memory"), layout):
        assert load.text_encoder <= 1.1 / degree * whole.text_encoder
        assert load.denoiser <= 1.1 / degree * whole.denoiser
        assert load.weights <= 1.1 / degree * whole.weights
        assert load.weights <= load.peak_while_loading <= 1.1 / degree * whole.weights + whole.block


def measure_twice_collecting_as_the_load_begins(folder):
    """HSDP's modules have reference cycles, so only a collection frees them."""

    def load(folder, **layout):
        gc.collect()
        return Rank(folder, **layout)

    gc.disable()
    try:
        with patch("tests.support.memory.Rank", load):
            return [measure_load(folder, dict(use_hsdp=True, hsdp_shard_size=2)) for _ in range(2)]
    finally:
        gc.enable()


def test_an_earlier_model_does_not_lower_the_measured_peak(world, checkpoint):
    for load in world(2).run(measure_twice_collecting_as_the_load_begins, checkpoint("qwen-image-memory"))[0]:
        assert load.weights <= load.peak_while_loading
