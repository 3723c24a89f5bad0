"""Names this machine and its software, and measures the rates of its first card."""

import importlib
import platform
import subprocess
import time
from collections.abc import Callable

import psutil
import torch
import torch.nn.functional as F

from benchmarks.gpu_report import ROOT
from benchmarks.gpu_report.results import Machine
from benchmarks.gpu_report.roofline import Rates

_ATTENTION_PACKAGES = ("flash_attn_interface", "fa3_fwd_interface", "sageattention")
_RATE_SECONDS = 0.5  # long enough for a card's clock to settle under load
_CALLS = 20  # between two waits for the device


def describe_machine(is_rehearsal: bool, commit: str | None) -> Machine:
    if is_rehearsal:
        card = f"CPU ({platform.machine()})"
        memory = psutil.virtual_memory().total
        rates = _measure_rates(torch.device("cpu"), torch.float32, side=256)
    else:
        card = torch.cuda.get_device_name(0)
        memory = torch.cuda.get_device_properties(0).total_memory
        rates = _measure_rates(torch.device("cuda", 0), torch.bfloat16, side=8192)
    return Machine(
        is_rehearsal=is_rehearsal,
        card=card,
        cards=torch.cuda.device_count(),
        memory_gib=memory / 2**30,
        driver=driver_version(),
        torch=str(torch.__version__),
        diffusers=_diffusers_version(),
        commit=commit or _first_line("git", "describe", "--always", "--dirty", "--exclude=*") or "unknown",
        attention_packages={name: _is_importable(name) for name in _ATTENTION_PACKAGES},
        rates=rates,
    )


def driver_version() -> str:
    return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") or "none found"


def _diffusers_version() -> str:
    return importlib.import_module("diffusers").__version__


def _first_line(*command: str) -> str | None:
    """Of the command's output; None if it is missing or fails."""
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().partition("\n")[0]


def _is_importable(name: str) -> bool:
    try:
        importlib.import_module(name)
    except Exception:  # an extension that was built for another torch may raise anything
        return False
    return True


def _measure_rates(device: torch.device, dtype: torch.dtype, side: int) -> Rates:
    """Of a large matrix product, of PyTorch's own attention, and of a copy that no cache holds."""
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    query, key, value = torch.randn(3, 1, 24, side // 2, 128, device=device, dtype=dtype)
    source, target = torch.randn(2, 4 * side * side, device=device, dtype=dtype)
    attention_flops = 4 * query.numel() * key.shape[-2]
    return Rates(
        linear_flops=2 * side**3 / _seconds_of(lambda: F.linear(left, right), device),
        attention_flops=attention_flops
        / _seconds_of(lambda: F.scaled_dot_product_attention(query, key, value), device),
        moved_bytes=2 * source.nbytes / _seconds_of(lambda: target.copy_(source), device),
    )


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The mean time of one call, after a warm-up."""

    def repeat() -> None:
        for _ in range(_CALLS):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    repeat()
    started = time.perf_counter()
    calls = 0
    while (elapsed := time.perf_counter() - started) < _RATE_SECONDS:
        repeat()
        calls += _CALLS
    return elapsed / calls
