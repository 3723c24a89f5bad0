"""This worker's device and its memory: an accelerator, or else a share of the CPU's cores."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError
from impasto.host import cards_are_hidden
from impasto.worker.cards import driver_version, why_no_kernel_runs, why_unusable

# Bytes that torch's cache leaves free on a card. Both are estimates.
_LIBRARY_HEADROOM = 512 * 2**20  # for the kernels and plans that cuDNN and cuBLAS load as they meet new shapes
_COMMUNICATOR_HEADROOM = 512 * 2**20  # for each that an elastic team opens while serving

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def claim_device(config: EngineConfig, group: int, rank: int) -> torch.device:
    ids = [device for spec in config.groups for device in spec.devices]
    position = sum(len(spec.devices) for spec in config.groups[:group]) + rank
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # which has no float64 and no collectives
        if not cards_are_hidden(os.environ) and (driver := driver_version()):
            raise _unusable_cards(why_unusable(driver))
        _claim_cores(position, len(ids))
        keep_freed_memory()
        return torch.device("cpu")
    if max(ids) >= (count := torch.accelerator.device_count()):
        raise ConfigError(f"the layout uses device {max(ids)}, but only {count} {accelerator.type} devices are visible")
    device = torch.device(accelerator.type, ids[position])
    torch.accelerator.set_device_index(device)
    if reason := why_no_kernel_runs(device):
        raise _unusable_cards(reason)
    torch.set_num_threads(max(1, torch.get_num_threads() // len(ids)))
    return device


def claim_assigned_device(index: int | None) -> torch.device:
    """This worker's device on a cluster, where Ray shares out the GPUs and sets the number of threads."""
    if index is None:
        keep_freed_memory()
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or index >= torch.accelerator.device_count():
        raise _unusable_assignment(why_unusable(driver_version()))
    device = torch.device(accelerator.type, index)
    torch.accelerator.set_device_index(device)
    if reason := why_no_kernel_runs(device):
        raise _unusable_assignment(reason)
    return device


def _unusable_cards(reason: str) -> ConfigError:
    return ConfigError(
        f"PyTorch cannot use this machine's GPUs: {reason}. To run on the CPU, set CUDA_VISIBLE_DEVICES to an empty"
        " string"
    )


def _unusable_assignment(reason: str) -> ConfigError:
    return ConfigError(
        f"Ray assigned a GPU on {platform.node()} that PyTorch cannot use there: {reason}. To run on CPUs, start every"
        " node with --num-gpus 0"
    )


def peak_memory_mb(device: torch.device) -> float:
    """The most memory that the worker has held."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def peak_bytes_of(device: torch.device) -> Iterator[Peak]:
    """Measures the most that the work inside adds to an accelerator's memory. On a CPU it stays zero."""
    peak = Peak()
    if device.type == "cpu":
        yield peak
        return
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    yield peak
    peak.bytes = torch.accelerator.max_memory_allocated(device) - before


def synchronize(device: torch.device) -> None:
    """Waits for all of an accelerator's streams."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def settle_memory(config: EngineConfig, device: torch.device) -> int:
    """Sets aside what the libraries will allocate later, and returns what is then free within this worker's share."""
    free = free_device_bytes(config, device)
    _, total = torch.accelerator.get_memory_info(device)
    reserved = torch.accelerator.memory_reserved(device)
    if device.type == "cuda":
        # The cache grows until the card is full, and gives memory back only when torch itself runs out.
        torch.cuda.set_per_process_memory_fraction((reserved + free) / total, device)
    return min(free, int(config.gpu_memory_utilization * total) - reserved)


def free_device_bytes(config: EngineConfig, device: torch.device) -> int:
    """What an accelerator has free, less what the libraries will allocate later."""
    torch.accelerator.empty_cache()
    free, _ = torch.accelerator.get_memory_info(device)
    return free - min(_headroom(config), free // 2)


def _headroom(config: EngineConfig) -> int:
    if not config.elastic:
        return _LIBRARY_HEADROOM
    team_sizes = config.most_replicas.bit_length() - 1
    communicators = 2 * team_sizes - 1  # each team's own, and from four members on one across its halves
    return _LIBRARY_HEADROOM + communicators * _COMMUNICATOR_HEADROOM


def _claim_cores(position: int, workers: int) -> None:
    can_pin = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))
    each = len(cores) // workers
    if can_pin and each and workers > 1:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores[position * each :][:each])
            # Otherwise gloo's socket thread preempts the thread whose lock it needs, and spins for a time slice.
            with suppress(OSError):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(max(1, min(each, torch.get_num_threads())))


def keep_freed_memory() -> None:
    """Stops glibc from handing each large tensor back to the kernel, after which the next faults in every page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_ARENA_MAX, 1)  # a lane's own arena would still map and unmap its large tensors


def return_freed_memory() -> None:
    """Hands back what `keep_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
