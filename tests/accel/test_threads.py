"""What a worker's stages share when each has a thread of its own."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from impasto.accel.compiler import Compiler
from impasto.accel.offload import Offload


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_second_thread_may_compile_more_graphs_than_torch_allows_by_default(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    compiler = Compiler(enabled=True)

    def double(tokens):
        return tokens * 2

    def run(widths):
        for width in widths:  # each takes a graph
            assert_close(compiler.run(double, torch.ones(2, width)), torch.full((2, width), 2.0))

    on_another_thread(run, [2])
    on_another_thread(run, range(3, 13))
    assert compiler.enabled


@pytest.fixture(params=[False, True], ids=["by_component", "by_layer"])
def offloaded(request):
    """An offload, and the one layer of each of its two components. Both give their input back."""
    offload = Offload(torch.device("cpu"), by_layer=request.param)
    layers = [nn.Linear(2, 2, bias=False).requires_grad_(False) for _ in range(2)]
    for layer in layers:
        nn.init.eye_(layer.weight)
        offload.add(layer, [])
    return offload, *layers


def test_no_thread_frees_an_offloaded_layer_that_another_is_running(offloaded):
    offload, running, other = offloaded
    features = torch.ones(1, 2)
    refusals = []

    def interrupt(*_):
        for attempt in (partial(other, features), offload.clear):
            with pytest.raises(RuntimeError, match="two threads") as refusal:
                on_another_thread(attempt)
            refusals.append(refusal)

    running.register_forward_pre_hook(interrupt)
    assert_close(running(features), features)
    assert len(refusals) == 2


def test_threads_take_turns_with_offloaded_layers_even_after_one_has_failed(offloaded):
    _, first, second = offloaded
    features = torch.ones(1, 2)
    with pytest.raises(RuntimeError, match="shapes"):
        first(torch.ones(1, 3))
    assert_close(on_another_thread(second, features), features)
    assert_close(first(features), features)
