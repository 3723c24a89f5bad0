"""A production mix of sizes, arriving in bursts. A request's deadline is three times its time alone on one device."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

Size = tuple[int, int]  # a side in pixels, and steps
MIX: dict[Size, float] = {(512, 20): 0.15, (768, 20): 0.25, (1024, 25): 0.45, (1536, 35): 0.15}
SMALL_MIX = {(side * 3 // 16, steps // 5): share for (side, steps), share in MIX.items()}
SLACK, TARGET = 3, 0.95
_BURSTINESS = 2  # the gaps' coefficient of variation; Poisson arrivals have 1


@dataclass(frozen=True)
class Arrival:
    time: float
    size: Size
    slo_seconds: float


def arrivals(
    mix: dict[Size, float], alone: Callable[[Size], float], busy: float, count: int, seed: int = 0
) -> list[Arrival]:
    """Enough work to keep `busy` devices busy. A seed gives the same requests at every load, only closer together."""
    rng, seconds = random.Random(seed), {size: alone(size) for size in mix}
    sizes = [size for size, share in mix.items() for _ in range(round(share * count))]
    rng.shuffle(sizes)
    gaps = [rng.gammavariate(_BURSTINESS**-2, 1) for _ in sizes]
    scale = sum(seconds[size] for size in sizes) / busy / sum(gaps)
    return [
        Arrival(scale * time, size, SLACK * seconds[size]) for time, size in zip(accumulate(gaps), sizes, strict=True)
    ]


def attainment(trace: Sequence[Arrival], latencies: Sequence[float]) -> float:
    return sum(latency <= each.slo_seconds for each, latency in zip(trace, latencies, strict=True)) / len(trace)


def load_served(curve: dict[float, float]) -> float:
    """Where attainment first falls below the target, along straight lines from full attainment at no load."""
    for (low, before), (high, after) in pairwise([(0.0, 1.0), *sorted(curve.items())]):
        if after < TARGET:
            return low + (high - low) * (before - TARGET) / (before - after)
    return max(curve)
