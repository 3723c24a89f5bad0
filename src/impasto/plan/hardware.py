"""Finds the device to plan for: by its name, or the one that this machine has."""

import logging
import os
import re
import subprocess
from dataclasses import replace
from typing import NamedTuple

import psutil

from impasto.costs.devices import CARDS, CPU_CORE, Device, card_named
from impasto.errors import ConfigError, nearest

logger = logging.getLogger(__name__)

NAMES = (*(card.name for card in CARDS), "cpu")


class _Card(NamedTuple):
    memory: int  # bytes
    name: str
    has_bfloat16: bool


def find_device(name: str | None, count: int) -> Device:
    """The device that has this name in `NAMES`; with none, the kind that this machine has."""
    if name is None:
        return _detect(count)
    if (name := str(name).lower()) == "cpu":
        return replace(CPU_CORE, memory=psutil.virtual_memory().total / count)
    if name not in NAMES:
        raise ConfigError(f"gpu {name!r:.60} is not one of {', '.join(NAMES)}{nearest(name, NAMES)}")
    return next(card for card in CARDS if card.name == name)


def _detect(count: int) -> Device:
    if not (cards := _visible_cards()):
        logger.info("nvidia-smi shows no GPU, so the plan is for CPU cores; --gpu names a card")
        return find_device("cpu", count)
    if count > len(cards):
        raise ConfigError(f"{count} GPUs are asked for, but {len(cards)} are visible; --gpu plans for other machines")
    memory, name, has_bfloat16 = min(cards[:count])
    if (known := card_named(name)) is None:
        stand_in = "a100-pcie" if has_bfloat16 else "t4"
        logger.warning("The planner has no figures for %r, and takes those of --gpu %s with its memory", name, stand_in)
        known = replace(find_device(stand_in, count), name=name)
    return replace(known, memory=memory)


def _visible_cards() -> list[_Card]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name,compute_cap", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(\d+), (\S+), (\d+), ([^,\n]+)(?:, (\d+)\.)?", listing, re.MULTILINE)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = re.findall(r"[^,\s]+", visible)
        rows = [row for word in wanted for row in rows if row[0] == word or row[1].startswith(word)]
    return [
        _Card(int(mebibytes) * 2**20, name.strip(), has_bfloat16=not capability or int(capability) >= 8)
        for _, _, mebibytes, name, capability in rows
    ]
