"""What a rank holds, and the most that it holds while loading, from the allocator's own record."""

import pytest

from tests.support.memory import measure_load


@pytest.fixture(scope="module")
def whole(world, checkpoint):
    return world(1).run(measure_load, checkpoint("qwen-image-memory"), {})[0]


@pytest.mark.parametrize("degree", [2, 3, 4])
@pytest.mark.parametrize("method", ["tensor", "hsdp"])
def test_each_component_shrinks_and_no_rank_loads_more_than_its_share(method, degree, whole, world, checkpoint):
    layout = dict(tensor_parallel_size=degree) if method == "tensor" else dict(use_hsdp=True, hsdp_shard_size=degree)
    assert whole.text_encoder > whole.denoiser > 50e6
    for load in world(degree).run(measure_load, checkpoint("qwen-image-memory"), layout):
        assert load.text_encoder <= 1.1 / degree * whole.text_encoder
        assert load.denoiser <= 1.1 / degree * whole.denoiser
        assert load.weights <= 1.1 / degree * whole.weights
        assert load.weights <= load.peak_while_loading <= 1.1 / degree * whole.weights + whole.block
