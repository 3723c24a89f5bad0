"""Released sizes on 8 fake CUDA ranks: evidence of shapes, dtypes, placement and weight bytes, and of nothing else."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.rank import Rank
from tests.support.released import RELEASED, FakeCuda, silence_streams, write_released
from tests.support.world import World

LAYOUTS = {
    "tensor": dict(tensor_parallel_size=8, vae_patch_parallel_size=8, vae_parallel_mode="spatial_shard_height"),
    "sequence": dict(ulysses_degree=2, ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=8),
    "hsdp": dict(ulysses_degree=8, use_hsdp=True),
}


def one_step(folder, request, layout, rank_index):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank_index, world_size=8)
    device = torch.device("cuda", 0)
    silence_streams()
    with FakeCuda():
        rank = Rank(folder, device=device, dtype="auto", diffusion_load_format="dummy", **layout)
        weight_bytes = rank.runner.weight_bytes()
        if request is None:
            return weight_bytes
        job = rank.job("only", "a cat", 0, **request)
        state = rank.family.prepare(job.settings, job.noise)
        rank.family.advance(state, *rank.runner._predict([state]))
        if state.latents.ndim == 5:  # the VAE treats every later frame as it treats the second
            state.latents = state.latents[:, :, :2]
        pixels = rank.family.decode(state)
    assert (
        {weight.device for weight in rank.family.parameters()} == {state.latents.device} == {pixels.device} == {device}
    )
    assert rank.family.dtype == torch.bfloat16
    assert pixels.shape[-2:] == (request["height"], request["width"])
    return weight_bytes


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = cache(
        lambda family: write_released(family, checkpoint(family), tmp_path_factory.mktemp("released") / family)
    )
    process = World(1)
    yield lambda family, *args: process.run(one_step, folder(family), *args)[0]
    process.close()


@pytest.fixture(scope="module")
def whole(run):
    return cache(lambda family: run(family, None, {}, 0))


@pytest.mark.parametrize("family", RELEASED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_released_sizes_run_and_shrink(family, layout, run, whole):
    held = run(family, RELEASED[family][1], LAYOUTS[layout], 7 if layout == "sequence" else 0)  # rank 0 has most heads
    assert held == whole(family) if layout == "sequence" else held <= (1 / 8 + 0.1) * whole(family)
