"""The engines' metrics, with the requests that wait in front of them, and labelled by model where there are several."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from impasto.engine.engine import Engine
from impasto.server.fleet.deployment import Deployment
from impasto.server.fleet.member import Member

_WAITING = "vllm_omni:num_requests_waiting"


@dataclass(eq=False)
class QueueMetrics:
    deployment: Deployment

    def collect(self) -> Iterator[Metric]:
        return _metrics_of(self.deployment.engine, self.deployment, {})


@dataclass(eq=False)
class FleetMetrics:
    members: Callable[[], Iterable[Member]]

    def collect(self) -> Iterator[Metric]:
        awake = GaugeMetricFamily("impasto:model_awake", "1 while it has its devices", labels=["model"])
        wake_ups = CounterMetricFamily("impasto:model_wake_ups", "Returns to its devices", labels=["model"])
        merged: dict[str, Metric] = {}
        for member in self.members():
            awake.add_metric([member.name], member.is_awake)
            wake_ups.add_metric([member.name], member.wake_ups)
            for engine, version in member.versions.items():
                for metric in _metrics_of(engine, member, {"model": member.name, "version": str(version)}):
                    if (first := merged.setdefault(metric.name, metric)) is not metric:
                        first.samples += metric.samples
        yield from (*merged.values(), awake, wake_ups)


def _metrics_of(engine: Engine, deployment: Deployment, labels: dict[str, str]) -> Iterator[Metric]:
    for metric in engine.metrics.registry.collect():
        queued = deployment.waiting if metric.name == _WAITING and engine is deployment.engine else 0
        metric.samples = [
            each._replace(labels=labels | each.labels, value=each.value + queued) for each in metric.samples
        ]
        yield metric
