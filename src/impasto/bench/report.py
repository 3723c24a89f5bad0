"""A benchmark's figures, under the keys of vLLM-Omni's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from impasto.bench.workload import Sample

_STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "max": np.max,
    **{f"p{percent}": partial(np.percentile, q=percent) for percent in (50, 95, 99)},
}


@dataclass(frozen=True)
class Outcome:
    sample: Sample
    latency: float = 0.0
    stage_durations: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float | None = None
    error: str | None = None


def _statistic(name: str, values: Sequence[float]) -> float:
    return float(_STATISTICS[name](values)) if values else 0.0


def summarise(outcomes: list[Outcome], duration: float) -> dict[str, Any]:
    completed = [outcome for outcome in outcomes if outcome.error is None]
    latencies = [outcome.latency for outcome in completed]
    memory = [outcome.peak_memory_mb for outcome in completed if outcome.peak_memory_mb]
    stages = defaultdict(list)
    for outcome in completed:
        for stage, seconds in outcome.stage_durations.items():
            stages[stage].append(seconds)
    return {
        "duration": duration,
        "completed_requests": len(completed),
        "failed_requests": len(outcomes) - len(completed),
        "throughput_qps": len(completed) / duration,
        **{f"latency_{name}": _statistic(name, latencies) for name in ("mean", "median", "p50", "p95", "p99")},
        **{f"peak_memory_mb_{name}": _statistic(name, memory) for name in ("max", "mean", "median")},
        **{
            f"stage_durations_{name}": {stage: _statistic(name, values) for stage, values in stages.items()}
            for name in ("mean", "p50", "p99")
        },
    }


def deadline_figures(outcomes: list[Outcome], warm_ups: list[Outcome], scale: float) -> dict[str, Any]:
    """A deadline is the warm-up's latency, scaled by area, frames and steps, times `scale`; or a sample's own."""
    seconds_per_work = _statistic("median", [each.latency / each.sample.work for each in warm_ups])

    def deadline(sample: Sample) -> float:
        return sample.slo_ms / 1000 if sample.slo_ms else scale * seconds_per_work * sample.work

    met = sum(each.error is None and each.latency <= deadline(each.sample) for each in outcomes)
    return {"slo_attainment_rate": met / len(outcomes), "slo_met_success": met, "slo_scale": scale}
