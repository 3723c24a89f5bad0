"""A worker's defaults for the variables that its libraries read as they are imported."""

import os
import sys
from pathlib import Path


def set_environment() -> None:
    """Sets each variable that the operator has not."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "impasto"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "compiled"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a handful of kernels does not repay a pool of processes
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # Or NCCL allocates an algorithm's buffers when a message's size first selects it, after memory is measured.
        "NCCL_RUNTIME_CONNECT": "0",
        # OpenMP's threads spin for milliseconds at each barrier, which starves any that must share a core.
        **({} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "10000"}),
        "TOKENIZERS_PARALLELISM": "false",
        "DIFFUSERS_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
