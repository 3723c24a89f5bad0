"""Devices as their makers' data sheets give them, and which one this machine has."""

import logging
import os
import re
import subprocess
from dataclasses import dataclass, replace

import psutil

from impasto.errors import ConfigError, nearest

logger = logging.getLogger(__name__)

GIB = 2**30


@dataclass(frozen=True)
class Device:
    name: str
    memory: float  # bytes
    flops: float  # dense, in bfloat16
    bandwidth: float  # of its memory, in bytes a second
    link: float  # to another device, one way
    host_link: float = 25e9
    link_delay: float = 20e-6  # seconds for one collective
    has_fp8: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


_PCIE_4, _PCIE_5 = 32e9, 64e9
_CARDS = (
    Device("b200", 179 * GIB, 2250e12, 8000e9, 900e9, 50e9, has_fp8=True),
    Device("h200", 140 * GIB, 989e12, 4800e9, 450e9, 50e9, has_fp8=True),
    Device("h100-pcie", 79 * GIB, 756e12, 2000e9, _PCIE_5, 50e9, has_fp8=True),
    Device("h100", 79 * GIB, 989e12, 3350e9, 450e9, 50e9, has_fp8=True),
    Device("h800", 79 * GIB, 989e12, 3350e9, 200e9, 50e9, has_fp8=True),
    Device("a100-pcie", 79 * GIB, 312e12, 1935e9, _PCIE_4),
    Device("a100", 79 * GIB, 312e12, 2039e9, 300e9),
    Device("a800", 79 * GIB, 312e12, 2039e9, 200e9),
    Device("l40s", 44 * GIB, 362e12, 864e9, _PCIE_4, has_fp8=True),
    Device("l4", 22 * GIB, 121e12, 300e9, _PCIE_4, has_fp8=True),
    Device("5090", 31 * GIB, 210e12, 1792e9, _PCIE_5, 50e9, has_fp8=True),
    Device("4090", 23.5 * GIB, 165e12, 1008e9, _PCIE_4, has_fp8=True),
    Device("3090", 23.5 * GIB, 71e12, 936e9, _PCIE_4),
)
NAMES = (*(card.name for card in _CARDS), "cpu")


def find_device(name: str | None, count: int) -> Device:
    """By its name here; with none, the kind that this machine has."""
    if name is None:
        return _detect(count)
    if (name := str(name).lower()) == "cpu":  # one core in float32, its rate set by our one-rank timing
        memory = psutil.virtual_memory().total / count
        return Device("cpu", memory, flops=158e9, bandwidth=20e9, link=4e9, link_delay=300e-6)
    if name not in NAMES:
        raise ConfigError(f"gpu {name!r:.60} is not one of {', '.join(NAMES)}{nearest(name, NAMES)}")
    return next(card for card in _CARDS if card.name == name)


def _detect(count: int) -> Device:
    if not (cards := _visible_cards()):
        logger.info("nvidia-smi shows no GPU, so the plan is for CPU cores; --gpu names a card")
        return find_device("cpu", count)
    if count > len(cards):
        raise ConfigError(f"{count} GPUs are asked for, but {len(cards)} are visible; --gpu plans for other machines")
    memory, name = min(cards[:count])
    words = set(re.split(r"[\s-]+", name.lower()))
    if (known := next((card for card in _CARDS if words.issuperset(card.name.split("-"))), None)) is None:
        logger.warning("The planner has no figures for %r, and takes an A100 over PCIe with its memory", name)
        known = replace(find_device("a100-pcie", count), name=name)
    return replace(known, memory=memory)


def _visible_cards() -> list[tuple[int, str]]:
    """The bytes and the name of each."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(\d+), (\S+), (\d+), (.+)$", listing, re.MULTILINE)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = re.findall(r"[^,\s]+", visible)
        rows = [row for word in wanted for row in rows if row[0] == word or row[1].startswith(word)]
    return [(int(mebibytes) * 2**20, name.strip()) for _, _, mebibytes, name in rows]
