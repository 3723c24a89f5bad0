import os

# Before any library reads them. No test may reach the real hub.
os.environ |= {"HF_HUB_OFFLINE": "1", "DIFFUSERS_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # as in a worker
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests share the cores out among processes
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process that compiles first probes the compiler
# Many containers forbid bytecode files, and then each of the tests' processes would compile our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import gc
import signal
import subprocess
from contextlib import closing
from functools import cache, partial
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fork_server import FORK_SERVER
from tests.support.forked_worker import popen_that_forks_workers

# The fixtures make the slow imports themselves, because xdist's controlling process reads this file too.

_PLAIN_POPEN = subprocess.Popen

untimed = dict(deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("seeded", derandomize=True, database=None, max_examples=60, **untimed)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ranks-per-gpu", type=int, default=1, help="lets NCCL ranks share a card, which is slow")
    parser.addoption("--cold-workers", action="store_true", help="starts every worker afresh, and forks none")


def _uses_gpus(config):
    return config.option.markexpr == "gpu"


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and would hand that on to the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not _uses_gpus(config):  # the ordinary suite means the same with or without a GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries. Keeping their objects from the garbage collector speeds up all that follows."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    _deselect_what_lacks_gpus(config, items)
    for item in items:
        if not item.get_closest_marker("xdist_group"):  # a file's tests share its servers, so they stay together
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def _deselect_what_lacks_gpus(config, items):
    count = 0
    if _uses_gpus(config):
        import torch

        count = torch.cuda.device_count() * config.option.ranks_per_gpu
    beyond = [item for item in items if any(mark.args[0] > count for mark in item.iter_markers("gpu"))]
    config.hook.pytest_deselected(items=beyond)
    left_out = set(beyond)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all of xdist's processes share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, run_folder):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(run_folder / "compiled")


@pytest.fixture(scope="session", autouse=True)
def _forked_workers(request, _private_cache):
    """For the engines in this process, and for those that `Server` and `impasto` start."""
    FORK_SERVER.enabled = not (request.config.option.cold_workers or _uses_gpus(request.config))  # CUDA cannot fork
    popen = popen_that_forks_workers(FORK_SERVER.folder) if FORK_SERVER.enabled else subprocess.Popen
    with patch.object(subprocess, "Popen", popen):
        yield
    FORK_SERVER.close()


@pytest.fixture
def cold_workers(monkeypatch):
    """The test's own engines start their workers afresh."""
    monkeypatch.setattr(subprocess, "Popen", _PLAIN_POPEN)


@pytest.fixture(scope="session")
def world():
    """A long-lived world of ranks, by size and backend."""
    from tests.support.world import Worlds

    with closing(Worlds()) as worlds:
        yield worlds.of


@pytest.fixture(scope="session")
def checkpoint(run_folder):
    """The folder of a family's tiny checkpoint. Every test shares it, so a test that changes one copies it first."""
    from tests.support import checkpoints

    return partial(checkpoints.build, root=run_folder / "checkpoints")


@pytest.fixture(scope="session")
def stock(checkpoint):
    """A family's stock pipeline, in float32."""
    from tests.support.stock import Stock

    return cache(lambda family: Stock(checkpoint(family)))


@pytest.fixture(scope="session")
def server(checkpoint):
    """`impasto serve` with the tiny Qwen-Image."""
    from tests.support.server import Server

    with Server(checkpoint("qwen-image"), "--dtype=float32", "--enforce-eager", "--served-model-name=tiny") as running:
        yield running
