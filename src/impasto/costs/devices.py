"""Devices as their makers' data sheets give them."""

import re
from dataclasses import dataclass
from math import inf

GIB = 2**30


@dataclass(frozen=True)
class Device:
    """A card, or one core of a CPU."""

    name: str
    memory: float  # bytes
    flops: float  # dense, in the type that `--dtype auto` computes in
    bandwidth: float  # of its memory, in bytes a second
    link: float  # to another device, one way
    host_link: float = 25e9
    link_delay: float = 20e-6  # seconds for one collective
    has_fp8: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


_PCIE_3 = 16e9
_PCIE_4 = 32e9
_PCIE_5 = 64e9
CARDS = (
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
    # These have no bfloat16. They keep 16-bit weights, and compute in float32 without their tensor cores.
    Device("v100", 15.7 * GIB, 14e12, 900e9, _PCIE_3, 12e9),
    Device("t4", 14.5 * GIB, 8.1e12, 320e9, _PCIE_3, 12e9),
)
# In float32. Its rate is set by our timing of one rank.
CPU_CORE = Device("cpu", inf, flops=149e9, bandwidth=20e9, link=4e9, link_delay=300e-6)

# Both are slow, since too short a guess is the harmful one for the watchdog.
_MODEST_CPU = Device("cpu", inf, flops=86e9, bandwidth=5e9, link=2e9, link_delay=300e-6)
_MODEST_CARD = Device("unknown", inf, flops=86e12, bandwidth=300e9, link=_PCIE_4)


def card_named(product: str) -> Device | None:
    """The card that its driver calls `product`, such as "NVIDIA H100 80GB HBM3", if its figures are known."""
    words = set(re.split(r"[\s-]+", product.lower()))
    return next((card for card in CARDS if words.issuperset(card.name.split("-"))), None)


def modest_device(device_type: str) -> Device:
    """The stand-in for a device of which only torch's type is known."""
    return _MODEST_CPU if device_type == "cpu" else _MODEST_CARD
