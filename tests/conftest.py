import os

# Before any library reads them. No test may reach the real hub.
os.environ |= {"HF_HUB_OFFLINE": "1", "DIFFUSERS_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests share the cores out among processes
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process that compiles first probes the compiler

from functools import cache, partial

import pytest
import torch
from hypothesis import settings

from tests.support import checkpoints
from tests.support.server import Server
from tests.support.stock import Stock
from tests.support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ranks-per-gpu", type=int, default=1, help="lets NCCL ranks share a card, which is slow")


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the ordinary suite means the same with or without a GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    """Keeps the GPU tests that this machine has the devices for."""
    count = torch.cuda.device_count() * config.option.ranks_per_gpu
    beyond = [item for item in items if (mark := item.get_closest_marker("gpu")) and mark.args[0] > count]
    config.hook.pytest_deselected(items=beyond)
    items[:] = [item for item in items if item not in beyond]


@pytest.fixture(scope="session")
def world():
    """A long-lived world of ranks, by size and backend."""
    made = []
    yield cache(lambda size, backend="gloo": made.append(World(size, backend)) or made[-1])
    for each in made:
        each.close()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    compiled = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"  # one for the whole run
    os.environ |= {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")), "TORCHINDUCTOR_CACHE_DIR": str(compiled)}
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return partial(checkpoints.build, root=tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def stock(checkpoint):
    """A family's stock pipeline, in float32."""
    return cache(lambda family: Stock(checkpoint(family)))


@pytest.fixture(scope="session")
def server(checkpoint):
    """`impasto serve` with the tiny Qwen-Image and default flags, so it compiles."""
    with Server(checkpoint("qwen-image"), "--omni", "--dtype", "float32", "--served-model-name", "tiny") as running:
        yield running
