"""The report's parts, most valuable first, and the targets that they measure."""

from dataclasses import dataclass
from typing import Literal

RUN_LIMIT = 300  # seconds, so that a run that hangs leaves some of its part's time to the others
PART_LIMIT = 465
TOTAL_LIMIT = 25 * 60  # of the parts for one card


@dataclass(frozen=True)
class Run:
    """One process, which has the cards to itself."""

    name: str
    kind: Literal["server", "lora-and-sleep", "diffusers", "tests"]
    flags: tuple[str, ...] = ()  # of `impasto serve`
    cards: int = 1

    @property
    def skips_steps(self) -> bool:
        return _STEP_CACHE in self.flags

    @property
    def is_lossy(self) -> bool:
        return self.skips_steps or _FP8 in self.flags


@dataclass(frozen=True)
class Part:
    """Runs that need nothing from any other part. The first makes the picture that the others are compared with."""

    name: str
    family: str | None
    minutes: float  # an estimate, for an H100 with an empty compile cache
    runs: tuple[Run, ...]

    @property
    def cards(self) -> int:
        return max(run.cards for run in self.runs)


def _layout(name: str, cards: int, *flags: str) -> Run:
    return Run(f"Impasto, {name}", "server", flags, cards)


_FP8 = "--quantization=fp8"
_STEP_CACHE = "--cache-backend=step_cache"

EXACT = Run("Impasto", "server")
DIFFUSERS = Run("diffusers", "diffusers")
_LOSSY = Run("Impasto, fp8 and step cache", "server", (_FP8, _STEP_CACHE))
_ONLY_FP8 = Run("Impasto, fp8", "server", (_FP8,))
_LORA_AND_SLEEP = Run("Impasto, LoRA and sleep enabled", "lora-and-sleep", ("--enable-sleep-mode",))
_CFG_2 = _layout("CFG parallel 2", 2, "--cfg-parallel-size=2")
_ULYSSES_2 = _layout("Ulysses 2", 2, "--ulysses-degree=2")
_RING_2 = _layout("Ring 2", 2, "--ring-degree=2")
_TENSOR_2 = _layout("tensor parallel 2", 2, "--tensor-parallel-size=2")
_ULYSSES_4 = _layout("Ulysses 4", 4, "--ulysses-degree=4")
_HYBRID_4 = _layout("Ulysses 2 x Ring 2", 4, "--ulysses-degree=2", "--ring-degree=2")

_PARTS = (
    Part("z-image", "z-image", 3, (EXACT, DIFFUSERS)),
    Part("tests", None, 3.5, (Run("GPU tests", "tests"),)),
    Part("flux1", "flux1", 5.5, (EXACT, _LOSSY, DIFFUSERS)),
    Part("qwen-image", "qwen-image", 6.5, (EXACT, _LOSSY, DIFFUSERS)),
    Part("features", "z-image", 3.5, (_LORA_AND_SLEEP, _ONLY_FP8)),
    Part("four-cards", "flux1", 5, (EXACT, _ULYSSES_4, _HYBRID_4)),
    Part("cfg-parallel", "qwen-image", 4.5, (EXACT, _CFG_2)),
    Part("two-cards", "flux1", 6.5, (EXACT, _ULYSSES_2, _RING_2, _TENSOR_2)),
    Part("nccl-tests", None, 5, (Run("NCCL tests", "tests", cards=2),)),
)
PARTS = {part.name: part for part in _PARTS}


@dataclass(frozen=True)
class Target:
    """What one run should reach on an H100, at prompt lengths that are new to the server."""

    title: str
    part: str
    run: Run
    measure: Literal["request", "step", "gain"]  # seconds; those over its steps; times as fast as the exact run
    value: float


TARGETS = (
    Target("Z-Image, 9 steps", "z-image", EXACT, "request", 0.92),
    Target("Qwen-Image, for each of 50 guided steps", "qwen-image", EXACT, "step", 0.225),
    Target("FLUX.1-dev, 28 steps", "flux1", EXACT, "request", 3.6),
    Target("FLUX.1-dev on four cards", "four-cards", _ULYSSES_4, "request", 1.1),
    Target("Qwen-Image with fp8 and the step cache", "qwen-image", _LOSSY, "gain", 2),
    Target("FLUX.1-dev with fp8 and the step cache", "flux1", _LOSSY, "gain", 2),
)
