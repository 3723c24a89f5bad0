"""One layout with what is predicted of it, and the ways to write it down."""

from dataclasses import dataclass
from math import floor, log10
from typing import Any

Settings = dict[str, Any]

POOLS = ("encoder_devices", "decoder_devices")
OFFLOADS = ("enable_cpu_offload", "enable_layerwise_offload")
UNTRIED_MARK = "*"

# The settings that make a layout, and the words for each. `{}` stands for the value.
_METHODS = dict(
    num_replicas="replicas {}",
    cfg_parallel_size="CFG {}",
    ulysses_degree="Ulysses {}",
    ring_degree="Ring {}",
    tensor_parallel_size="TP {}",
    text_encoder_tp_size="text TP {}",
    use_hsdp="HSDP",
    elastic="elastic",
    enable_expert_parallel="experts",
    quantization="quantization {}",
    enable_cpu_offload="offload",
    enable_layerwise_offload="layer offload",
    encoder_devices="encoder on {}",
    decoder_devices="decoder on {}",
    distributed_executor_backend="Ray",  # the only one that a plan names
)
# As docs/performance.md has it. Quantization has run only uncompiled, and a server compiles.
_HAVE_RUN_ON_A_GPU = OFFLOADS


@dataclass(frozen=True)
class Plan:
    """One layout, and what is predicted of it."""

    settings: Settings  # to add to the operator's own
    memory: float  # bytes on the fullest device
    room: float  # bytes that it may fill there
    latency: float  # seconds, for a request alone
    throughput: float  # requests a second, with every replica busy
    chosen_over: "Plan | None" = None  # the quicker plan that this one beats by needing less memory
    offloaded: float = 0  # bytes of weights in the host's memory, for one copy of the model

    @property
    def fits(self) -> bool:
        return self.memory <= self.room

    @property
    def flags(self) -> list[str]:
        return flags_of(self.settings)

    @property
    def adds_a_pool(self) -> bool:
        return any(name in self.settings for name in POOLS)

    @property
    def adds_offload(self) -> bool:
        return any(name in self.settings for name in OFFLOADS)

    @property
    def adds_quantization(self) -> bool:
        return "quantization" in self.settings

    @property
    def methods(self) -> set[str]:
        return self.settings.keys() & _METHODS.keys()


def flags_of(settings: Settings) -> list[str]:
    """The settings as the words of a command line."""
    words = []
    for name, value in settings.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(str(value))
    return words


def describe(settings: Settings, marks: bool = True) -> str:
    """A layout in a few words, with a mark on each part that has never run on GPUs: "replicas 7*, offload"."""
    parts = [
        words.format(_devices(settings[name]) if name in POOLS else settings[name])
        + (UNTRIED_MARK if marks and name not in _HAVE_RUN_ON_A_GPU else "")
        for name, words in _METHODS.items()
        if name in settings
    ]
    return ", ".join(parts) or "one device"


def _devices(ids: object) -> str:
    return f"devices {ids}" if "," in str(ids) else f"device {ids}"


def figure(number: float) -> str:
    """A positive number with at least three significant digits, and no exponent."""
    decimals = max(0, 2 - floor(log10(float(f"{number:.3g}"))))
    return f"{number:.{decimals}f}"


def with_replicas(replica: Settings, count: int) -> Settings:
    return replica if count == 1 else dict(num_replicas=count) | replica


def with_pools(layout: Settings, pools: tuple[str, ...], devices: range) -> Settings:
    return layout | dict.fromkeys(pools, ",".join(map(str, devices)))
