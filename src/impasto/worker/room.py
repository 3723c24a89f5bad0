"""Measures the memory that a warm worker has left for requests."""

import platform
import resource
from math import inf

import psutil
import torch

from impasto.config.engine import EngineConfig
from impasto.host import available_host_bytes
from impasto.messages import Room
from impasto.worker.device import free_device_bytes, return_freed_memory


def measure_room(config: EngineConfig, device: torch.device) -> Room:
    return_freed_memory()  # or what the warm-up has freed would count as taken
    host_bytes = available_host_bytes()
    if device.type == "cpu":
        return Room(platform.node(), host_bytes, own_bytes=_rlimit_room())
    return Room(platform.node(), host_bytes, own_bytes=free_device_bytes(config, device))


def _rlimit_room() -> float:
    """The bytes that this process may still map."""
    held = psutil.Process().memory_info()
    uses = {resource.RLIMIT_AS: held.vms, resource.RLIMIT_DATA: getattr(held, "data", 0)}
    room = inf
    for kind, used in uses.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            room = min(room, max(0, limit - used))
    return room
