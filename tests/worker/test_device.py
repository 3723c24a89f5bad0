"""What a worker makes of its machine's cards, which are pretended here."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from impasto.config.build import build_config
from impasto.errors import ConfigError
from impasto.worker import cards, device
from impasto.worker.device import claim_assigned_device, claim_device, settle_memory
from impasto.worker.precision import choose_dtype, must_keep_16_bits

GIB = 2**30
CARD = torch.device("cuda", 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine on which a CUDA 13 build of torch finds no card. Its folder is both its PATH and its /dev."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cards, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(cards, "_KERNEL_MODULE", tmp_path / "version")
    monkeypatch.setattr(cards, "_has_driver_library", (tmp_path / "libcuda.so.1").exists)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for changes_this_process in ("_claim_cores", "keep_freed_memory"):
        monkeypatch.setattr(device, changes_this_process, Mock())
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23\n")
    return tmp_path


def install_smi(machine, says, status=0):
    (machine / "nvidia-smi").write_text(f"#!/bin/sh\necho '{says}'\nexit {status}")
    (machine / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("driver", "cuda", "remedy"),
    [
        ("550.54.15", "13.0", "needs 580 or later for CUDA 13.0; upgrade the driver"),
        ("470.256.02", "12.6", "needs 525 or later"),
        ("580.65.06", None, "built without CUDA; install a CUDA build"),
        ("580.65.06", "13.0", "finds no card through it; check nvidia-smi"),
    ],
)
def test_cards_that_torch_cannot_use_stop_the_start(driver, cuda, remedy, machine, monkeypatch):
    install_smi(machine, f"{driver}\n{driver}")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ConfigError, match=f"driver is {driver}.*{remedy}.*set CUDA_VISIBLE_DEVICES to an empty"):
        claim_device(build_config(), 0, 0)
    with pytest.raises(ConfigError, match=f"Ray assigned a GPU .*driver is {driver}.*{remedy}.*--num-gpus 0"):
        claim_assigned_device(0)


def test_cards_are_noticed_when_nvidia_smi_fails(machine):
    install_smi(machine, "Failed to initialize NVML: Driver/library version mismatch", status=18)
    (machine / "nvidia0").touch()
    (machine / "libcuda.so.1").touch()
    with pytest.raises(ConfigError, match=r"driver is 570\.86\.15"):
        claim_device(build_config(), 0, 0)


def test_a_card_for_which_torch_has_no_kernels_stops_the_start(machine, monkeypatch):
    install_smi(machine, "580.65.06")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", Mock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("CUDA error: no kernel image is available")))
    for claim in (lambda: claim_device(build_config(), 0, 0), lambda: claim_assigned_device(0)):
        with pytest.raises(ConfigError, match=r"580\.65\.06.*no kernels for the Tesla V100.*capability 7\.0"):
            claim()


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hiding_the_cards_asks_for_the_cpu(visible, machine, monkeypatch):
    install_smi(machine, "550.54.15")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert claim_device(build_config(), 0, 0).type == "cpu"


@pytest.mark.parametrize("files", [[], ["nvidiactl", "libcuda.so.1"], ["nvidia0"]], ids=["bare", "tools", "privileged"])
def test_a_container_that_is_given_no_cards_starts_on_the_cpu(files, machine):
    for name in files:
        (machine / name).touch()
    if "libcuda.so.1" in files:
        install_smi(machine, "No devices were found", status=6)
    assert claim_device(build_config(), 0, 0).type == "cpu"


@pytest.fixture
def t4_beside_a100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (7, 5)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=15 * GIB))


@pytest.mark.parametrize(
    ("card", "settings", "dtype", "keeps_16_bits"),
    [
        (0, {}, torch.bfloat16, False),
        (1, dict(devices="1"), torch.float32, True),
        (0, dict(ulysses_degree=2), torch.float32, True),  # as its other rank must
        (0, dict(ulysses_degree=2, distributed_executor_backend="ray"), torch.bfloat16, False),
        (1, dict(devices="1", dtype="float16"), torch.float16, False),
    ],
)
def test_bfloat16_is_chosen_only_if_every_card_has_it(card, settings, dtype, keeps_16_bits, t4_beside_a100):
    model = SimpleNamespace(has_family=True, parameters=10**10)
    place = build_config(**settings), torch.device("cuda", card), model
    assert (choose_dtype(*place), must_keep_16_bits(*place)) == (dtype, keeps_16_bits)


@pytest.mark.parametrize(("parameters", "dtype"), [(1e9, torch.float32), (3.5e9, torch.float16)])
def test_on_a_t4_a_stock_pipeline_takes_float32_if_that_fits(parameters, dtype, t4_beside_a100):
    model = SimpleNamespace(has_family=False, parameters=parameters)
    assert choose_dtype(build_config(devices="1"), torch.device("cuda", 1), model) == dtype


@pytest.mark.parametrize(
    ("free", "settings", "spare", "cache_limit"),
    [
        (28, {}, 22, 77.5),  # the worker's share decides
        (10, {}, 9.5, 59.5),  # another program has some of the card
        (10, dict(elastic=True, num_replicas=4), 8, 58),  # three communicators are yet to open
        (0.5, {}, 0.25, 50.25),
    ],
)
def test_the_libraries_keep_room_beside_torchs_cache(free, settings, spare, cache_limit, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", Mock())
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (int(free * GIB), 80 * GIB))
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda _: 50 * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", limit := Mock())
    assert settle_memory(build_config(gpu_memory_utilization=0.9, **settings), CARD) == spare * GIB
    limit.assert_called_once_with(cache_limit / 80, CARD)
