"""What a process may take of its machine: how much memory, and whether any card."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil

# By version of cgroups: the file of the limit, the file of the use, and the statistics that count cached files.
_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")


def cards_are_hidden(environment: Mapping[str, str]) -> bool:
    """Whether CUDA_VISIBLE_DEVICES asks for no card: it is empty, or holds something like -1."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)


def available_host_bytes() -> float:
    return min(psutil.virtual_memory().available, cgroup_room())


def cgroup_room(memberships: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The bytes left under the tightest limit of this process's cgroup and of those above it."""
    try:
        lines = memberships.read_text().splitlines()
    except OSError:  # not Linux
        return inf
    rooms: list[float] = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            rooms += _rooms(root, name, *_V2)
        elif "memory" in controllers.split(","):
            rooms += _rooms(root / "memory", name, *_V1)
    return min(rooms, default=inf)


def _rooms(mount: Path, name: str, limit_file: str, use_file: str, caches: tuple[str, ...]) -> Iterator[int]:
    """The room at each level that has a limit. In a container the mount is its own cgroup, and the rest is missing."""
    own = Path(name.lstrip("/"))
    for level in (own, *own.parents):
        folder = mount / level
        with suppress(OSError, ValueError):  # no such level; or its limit is "max"
            limit = int((folder / limit_file).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(statistics.get(key, 0)) for key in caches)  # the kernel gives these up before it kills
            yield max(0, limit - int((folder / use_file).read_text()) + cached)
