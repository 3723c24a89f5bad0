"""Claims this worker's device: an accelerator, or else a share of the CPU's cores."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError

_ATTENTION_KERNELS = {
    "CUDNN_ATTN": SDPBackend.CUDNN_ATTENTION,
    "FLASH_ATTN": SDPBackend.FLASH_ATTENTION,
    "EFFICIENT_ATTN": SDPBackend.EFFICIENT_ATTENTION,
}
_FALLBACK_KERNELS = (*_ATTENTION_KERNELS.values(), SDPBackend.MATH, SDPBackend.OVERRIDEABLE)


def claim_device(config: EngineConfig, replica: int, rank: int) -> torch.device:
    ids = [device for devices in config.replica_devices for device in devices]
    position = replica * config.parallel_config.world_size + rank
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
        torch._C._set_sdp_priority_order([each.value for each in dict.fromkeys([kernel, *_FALLBACK_KERNELS])])
    return torch.device(accelerator.type, ids[position])


def claim_assigned_device(index: int | None) -> torch.device:
    """On a cluster, where Ray shares out the GPUs and sets the number of threads."""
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
    if device.type != "cpu" or torch.cpu._is_amx_tile_supported():
        return torch.bfloat16
    if _fits_in_host(config, 4 * model.parameters):
        return torch.float32
    # Without instructions for bfloat16, widening each weight as it is used is many times faster.
    can_keep_16_bits = model.has_family and _fits_in_host(config, model.stored_bytes)
    return torch.float32 if can_keep_16_bits and not torch.cpu._is_avx512_bf16_supported() else torch.bfloat16


def must_keep_16_bits(config: EngineConfig, device: torch.device, model: Model) -> bool:
    """Whether a CPU lacks the memory for float32 weights, so that each is widened only while it is used."""
    return device.type == "cpu" and not _fits_in_host(config, 4 * model.parameters)


def _fits_in_host(config: EngineConfig, model_bytes: int) -> bool:
    layout = config.parallel_config
    shards = layout.hsdp_shard_size if layout.use_hsdp else layout.tensor_parallel_size
    shards = layout.world_size if layout.enable_expert_parallel else shards  # experts are nearly all of such a model
    return model_bytes * config.most_replicas * layout.world_size // shards < 0.8 * psutil.virtual_memory().total


def peak_memory_mb(device: torch.device) -> float:
    """Since the worker started."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def peak_bytes_of(work: Callable[[], None], device: torch.device) -> int:
    """The most that the work adds to an accelerator's memory; on a CPU, zero."""
    if device.type == "cpu":
        work()
        return 0
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    work()
    return torch.accelerator.max_memory_allocated(device) - before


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
    """By default glibc hands each large tensor back to the kernel, and the next one then faults in every page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**30)


def return_freed_memory() -> None:
    """Hands back what `keep_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
