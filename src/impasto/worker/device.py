"""Claims this worker's device: an accelerator, or else a share of the CPU's cores."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend

from impasto import torch_private
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError

_ATTENTION_KERNELS = {
    "CUDNN_ATTN": SDPBackend.CUDNN_ATTENTION,
    "FLASH_ATTN": SDPBackend.FLASH_ATTENTION,
    "EFFICIENT_ATTN": SDPBackend.EFFICIENT_ATTENTION,
}
_FALLBACK_KERNELS = (*_ATTENTION_KERNELS.values(), SDPBackend.MATH, SDPBackend.OVERRIDEABLE)

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def claim_device(config: EngineConfig, group: int, rank: int) -> torch.device:
    ids = [device for spec in config.groups for device in spec.devices]
    position = sum(len(spec.devices) for spec in config.groups[:group]) + rank
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # which has no float64 and no collectives
        _claim_cores(position, len(ids))
        keep_freed_memory()
        return torch.device("cpu")
    if max(ids) >= (count := torch.accelerator.device_count()):
        raise ConfigError(f"the layout uses device {max(ids)}, but only {count} {accelerator.type} devices are visible")
    torch.accelerator.set_device_index(ids[position])
    torch.set_num_threads(max(1, torch.get_num_threads() // len(ids)))
    if kernel := _ATTENTION_KERNELS.get(config.diffusion_attention_backend):
        # The others stay, for what this one cannot do, such as a VAE's one wide head.
        torch_private.set_attention_priority(dict.fromkeys([kernel, *_FALLBACK_KERNELS]))
    return torch.device(accelerator.type, ids[position])


def claim_assigned_device(index: int | None) -> torch.device:
    """This worker's device on a cluster, where Ray shares out the GPUs and sets the number of threads."""
    if index is None:
        keep_freed_memory()
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or index >= torch.accelerator.device_count():
        raise ConfigError(f"Ray assigned a GPU on {platform.node()} that PyTorch cannot use there")
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def choose_dtype(config: EngineConfig, device: torch.device, model: Model) -> torch.dtype:
    """The type that the model computes in. It depends on nothing that changes, so that all ranks choose alike."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type != "cpu" or torch_private.cpu_has_amx():
        return torch.bfloat16
    if _fits_in_host(config, 4 * model.parameters):
        return torch.float32
    # Without instructions for bfloat16, widening each weight as it is used is many times faster.
    can_keep_16_bits = model.has_family and _fits_in_host(config, model.stored_bytes)
    return torch.float32 if can_keep_16_bits and not torch_private.cpu_has_avx512_bf16() else torch.bfloat16


def must_keep_16_bits(config: EngineConfig, device: torch.device, model: Model) -> bool:
    """Whether a CPU lacks the memory for float32 weights, so that each is widened only while it is used."""
    return device.type == "cpu" and not _fits_in_host(config, 4 * model.parameters)


def _fits_in_host(config: EngineConfig, model_bytes: int) -> bool:
    layout = config.parallel_config
    shards = layout.hsdp_shard_size if layout.use_hsdp else layout.tensor_parallel_size
    shards = layout.world_size if layout.enable_expert_parallel else shards  # experts are nearly all of such a model
    copies = max(config.most_replicas * layout.world_size / shards, len(config.encoder_devices))
    return model_bytes * copies < 0.8 * psutil.virtual_memory().total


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


def spare_bytes(device: torch.device, utilization: float) -> int:
    """What is free within this worker's share of the accelerator."""
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(device)
    return min(free, int(utilization * total) - torch.accelerator.memory_reserved(device))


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
