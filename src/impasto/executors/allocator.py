"""The setting of glibc's allocator that a CPU worker needs, and that can only be made before its process starts."""

from collections.abc import Mapping
from pathlib import Path

from impasto.host import cards_are_hidden

_ACCELERATOR_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))  # NVIDIA's, AMD's and WSL's


def allocator_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to a worker's environment.

    Aligning a tensor leaves splinters beside it, which glibc's thread cache keeps. A freed tensor then cannot merge
    with its neighbours, its place is too small for the next of its size, and the heap can grow to twice its need.
    An accelerator's worker keeps the cache: its tensors are not on the heap, and it saves a tenth of each dispatch.
    """
    if not cards_are_hidden(environment) and any(file.exists() for file in _ACCELERATOR_FILES):
        return {}
    tunables = ["glibc.malloc.tcache_count=0", environment.get("GLIBC_TUNABLES")]  # the later one wins
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}
