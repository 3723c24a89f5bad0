"""After the warm-up, every shape runs compiled, with no new compilation.

A count of graphs includes the decoder's: three for Qwen-Image's, and four for a FLUX-type one.
"""

import os
import subprocess
import sys

import pytest
import torch

from impasto.worker.warm_up import warm_up
from tests.support.rank import Rank
from tests.support.requests import mixed_requests
from tests.support.stock import assert_same_picture
from tests.support.world import World

pytestmark = pytest.mark.slow  # `make test` compiles once, for tests/server/test_server.py


def run_compiled(folder, family, layout):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    rank = Rank(folder, compiled=True, **layout)
    warm_up(rank.runner, rank.model)
    requests = mixed_requests(family)
    with torch.compiler.set_stance("fail_on_recompile"):
        alone = [rank.one(**request) for request in requests]
        rank.run(requests)
    assert rank.compiler.enabled
    return alone, counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.parametrize(
    ("family", "size", "layout", "graphs"),
    [
        ("qwen-image", 1, {}, 5),
        ("z-image", 2, dict(ulysses_degree=2, use_hsdp=True), 6),
        ("wan22", 2, dict(tensor_parallel_size=2), 4),
    ],
)
def test_a_few_graphs_serve_every_block_and_shape_and_are_kept_on_disk(family, size, layout, graphs, checkpoint, stock):
    for start in ("first", "later"):
        world = World(size)
        pictures, compiled, misses = world.run(run_compiled, checkpoint(family), family, layout)[0]
        world.close()
        assert compiled == graphs
        assert start == "first" or misses == 0
        for request, picture in zip(mixed_requests(family), pictures, strict=True):
            assert_same_picture(picture, stock(family).pixels(**request))


@pytest.mark.parametrize(("family", "graphs"), [("omnigen2", 6), ("hunyuan-instruct", 4), ("dreamid", 6)])
def test_the_families_that_diffusers_lacks_compile_during_the_warm_up(family, graphs, checkpoint, world):
    pictures, compiled, _ = world(1).run(run_compiled, checkpoint(family), family, {})[0]
    assert compiled == graphs
    for picture, eager in zip(pictures, Rank(checkpoint(family)).run(mixed_requests(family)), strict=True):
        assert_same_picture(picture, eager)


@pytest.mark.parametrize(
    ("family", "graphs"), [("flux1", 8), ("flux2-klein", 8), ("sd3-medium", 7), ("wan21-i2v", 4), ("ltx23", 10)]
)
def test_the_other_kinds_of_block_compile_during_the_warm_up(family, graphs, checkpoint, stock, world):
    pictures, compiled, _ = world(1).run(run_compiled, checkpoint(family), family, {})[0]
    assert compiled == graphs
    for request, picture in zip(mixed_requests(family), pictures, strict=True):
        assert_same_picture(picture, stock(family).pixels(**request))


COMPILE_ONCE = """
import torch
from impasto.accel.compiler import Compiler

def region(values):
    return (values * 2).sin()

compiler = Compiler(enabled=True)
assert torch.allclose(compiler.run(region, torch.ones(8)), region(torch.ones(8)))
print(compiler.enabled)
"""


@pytest.mark.slow
def test_a_kernel_that_a_kill_cut_short_costs_only_one_start_its_compilation(tmp_path):
    def compiles():
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        done = subprocess.run([sys.executable, "-c", COMPILE_ONCE], env=environment, capture_output=True, check=True)
        return done.stdout.strip() == b"True"

    assert compiles()
    max(tmp_path.rglob("*.main.so"), key=lambda path: path.stat().st_mtime).write_bytes(b"")
    assert [compiles(), compiles()] == [False, True]
