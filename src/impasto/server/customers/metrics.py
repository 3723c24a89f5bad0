"""Each customer's requests and work, for Prometheus."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily, Metric

from impasto.server.customers.keys_file import KeysFile
from impasto.tracing.summary import Summary

LABEL = "customer"
_WORKING = ("text_encode", "denoise", "vae_decode")


class CustomerMetrics:
    def __init__(self, registry: CollectorRegistry, keys: KeysFile, open_requests: Callable[[], Mapping[str, int]]):
        self._keys = keys
        self._open_requests = open_requests
        self._requests = Counter("impasto:customer_requests", "That have ended", [LABEL, "outcome"], registry=registry)
        self._outputs = Counter("impasto:customer_outputs", "Pictures and clips made", [LABEL], registry=registry)
        self._seconds = Counter("impasto:customer_seconds", "Of requests at work", [LABEL], registry=registry)
        registry.register(self)

    def count(self, summary: Summary) -> None:
        """Counts a request that has ended. A poll or a download is none."""
        if summary.customer is None or summary.outcome == "answered":
            return
        self._requests.labels(summary.customer, summary.outcome).inc()
        self._seconds.labels(summary.customer).inc(sum(summary.phases.get(phase, 0) for phase in _WORKING))
        if summary.work and summary.outcome == "finished":
            self._outputs.labels(summary.customer).inc(summary.work.outputs)

    def collect(self) -> Iterator[Metric]:
        idle = {str(customer.name): 0 for customer in self._keys.customers.values()}
        opened = GaugeMetricFamily("impasto:customer_open_requests", "Requests and video jobs", labels=[LABEL])
        for name, count in {**idle, **self._open_requests()}.items():
            opened.add_metric([name], count)
        yield opened
        yield GaugeMetricFamily("impasto:keys_file_current", "0 while a change cannot be read", self._keys.is_current)
