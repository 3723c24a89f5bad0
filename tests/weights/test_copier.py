"""Weights that are read in threads have the same values, take bounded memory, and fail with their own error."""

import threading
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from impasto.config.build import build_config
from impasto.weights import copier
from impasto.weights.copier import Copier, copy_through
from impasto.weights.files import tensors_in
from impasto.weights.placeholders import concatenate, narrow
from impasto.weights.reader import attach, fill
from impasto.weights.stored import Plain

CPU = torch.device("cpu")
SIDE = 1024  # a matrix of 2 MB in bfloat16, which goes to the threads


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(copier, "CHUNK_BYTES", 300_000)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(1))])
@pytest.mark.parametrize("threads", [1, 3])
def test_sliced_fused_and_narrowed_weights_are_whole_before_they_are_amended(threads, device, tmp_path):
    model = nn.Sequential(nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE))
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    save_file(weights, file := tmp_path / "model.safetensors")
    attach(model, {key: Plain(raw, raw.shape) for key, raw in tensors_in(file).items()}, lambda name: torch.bfloat16)
    model[0].weight = concatenate([model[0].weight, narrow(model[1].weight, 0, range(7, SIDE))])
    model[2].weight = narrow(model[2].weight, 1, range(100, 900))
    amended = []

    def amend(piece, data):
        assert threading.current_thread() is caller
        amended.append(torch.equal(data.cpu(), weights[piece.key][piece.slices].bfloat16()))
        data.neg_()

    caller = threading.current_thread()
    fill(model, torch.device(device), amend, threads=threads)
    assert amended == [True] * 7
    assert torch.equal(model[0].weight.cpu(), -torch.cat([weights["0.weight"], weights["1.weight"][7:]]).bfloat16())
    assert torch.equal(model[2].weight.cpu(), -weights["2.weight"][:, 100:900].bfloat16())


def test_the_threads_copy_at_once_and_end_with_the_copier(monkeypatch):
    all_three = threading.Barrier(3, timeout=60)
    threads = set()
    monkeypatch.setattr(copier, "_copy_chunk", lambda *_: (threads.add(threading.current_thread()), all_three.wait()))
    with Copier(CPU, threads=3) as copying:
        copying.copy(torch.empty(6, 100_000), torch.empty(6, 100_000))
    assert len(threads) == 3 and not any(thread.is_alive() for thread in threads)


def test_only_a_few_sources_are_held_at_a_time():
    sources = []
    with Copier(CPU, threads=2) as copying:
        for _ in range(40):
            array = torch.ones(1, 2**18).numpy()
            sources.append(weakref.ref(array))
            copying.copy(torch.empty(1, 2**18), torch.from_numpy(array))
            assert sum(source() is not None for source in sources) <= 3 * 2 + 1


def test_a_threads_error_reaches_the_caller_as_it_was():
    with pytest.raises(RuntimeError, match="must match the size of tensor b"), Copier(CPU, threads=2) as copying:
        copying.copy(torch.empty(SIDE, SIDE), torch.empty(SIDE, 5))


def test_a_copy_through_a_buffer_converts_as_a_direct_one_does():
    values = torch.randn(9, 20)[:, 3:10]
    target = torch.empty(9, 7, dtype=torch.bfloat16)
    copy_through(torch.empty(1000, dtype=torch.uint8), target, values)
    assert torch.equal(target, values.bfloat16())


def test_vllm_omnis_flags_set_the_threads():
    assert build_config().weight_load_threads == 4
    assert build_config(num_weight_load_threads="8").weight_load_threads == 8
    assert build_config(num_weight_load_threads=8, disable_multithread_weight_load=True).weight_load_threads == 1
