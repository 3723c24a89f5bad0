"""Tells a machine that has no cards from one whose NVIDIA cards PyTorch cannot use, and says what to do about it."""

import ctypes
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_DEVICE_FILES = Path("/dev")
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_VERSION = re.compile(r"\b\d{3,}(?:\.\d+)+\b")
_UNKNOWN = "of unknown version"


def driver_version() -> str | None:
    """The NVIDIA driver's version, if this process has been given a card.

    The kernel's module alone proves nothing, since a container without cards sees its host's.
    """
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        if version := _VERSION.search(listing):
            return version[0]
    # A container may lack nvidia-smi, and it fails between an upgrade of the driver and the next boot.
    if not any(_DEVICE_FILES.glob("nvidia[0-9]*")) or not _has_driver_library():
        return None
    with suppress(OSError):
        if version := _VERSION.search(_KERNEL_MODULE.read_text()):
            return version[0]
    return _UNKNOWN


def why_unusable(driver: str | None) -> str:
    """Why PyTorch finds no card under this driver, and the remedy."""
    build = f"PyTorch {torch.__version__}"
    if driver is None:
        return "no NVIDIA driver shows a card there; check it with nvidia-smi"
    if torch.version.cuda is None:
        return f"the NVIDIA driver is {driver}, but {build} was built without CUDA; install a CUDA build of it"
    oldest = _OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
    if driver != _UNKNOWN and int(driver.partition(".")[0]) < oldest:
        return (
            f"the NVIDIA driver is {driver}, and {build} needs {oldest} or later for CUDA {torch.version.cuda};"
            " upgrade the driver, or install a build of PyTorch for an older CUDA"
        )
    return (
        f"the NVIDIA driver is {driver}, and {build} finds no card through it; check nvidia-smi and"
        " CUDA_VISIBLE_DEVICES, and reboot if the driver has just been upgraded"
    )


def why_no_kernel_runs(device: torch.device) -> str | None:
    """The reason and the remedy, if PyTorch finds this card but was built without kernels for it."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"the NVIDIA driver is {driver_version() or _UNKNOWN}, but PyTorch {torch.__version__} has no kernels for"
            f" the {torch.cuda.get_device_name(device)}; install a build of it for compute capability {major}.{minor}"
        )
    return None


def _has_driver_library() -> bool:
    """A privileged container has all its host's device files, but the library only if it was given cards."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
