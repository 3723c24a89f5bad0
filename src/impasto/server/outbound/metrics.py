"""The metrics of the webhooks and the output store. One that is not in use has none."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.outbound.destinations import Destinations
from impasto.server.stored_jobs.outbox import OUTPUT_STORE


@dataclass(eq=False)
class OutboundMetrics(Collector):
    destinations: Destinations

    def collect(self) -> Iterator[Metric]:
        yield from self._of_output_store()
        yield from self._of_webhooks()

    def _of_output_store(self) -> Iterator[Metric]:
        store = self.destinations.store
        pictures = self.destinations.pictures
        if store is None or pictures is None:
            return
        yield GaugeMetricFamily("impasto:output_store_up", "Whether its last call worked", int(not store.trouble))
        yield GaugeMetricFamily("impasto:output_spool_bytes", "Of the pictures that wait", pictures.spooled_bytes)
        backlog = GaugeMetricFamily("impasto:output_store_backlog", "Results that wait for it", labels=["kind"])
        backlog.add_metric(["picture"], pictures.backlog)
        backlog.add_metric(["video"], self.destinations.backlog(OUTPUT_STORE))
        yield backlog

    def _of_webhooks(self) -> Iterator[Metric]:
        if not self.destinations.webhooks:
            return
        backlog = GaugeMetricFamily("impasto:webhook_backlog", "Events that are not yet taken", labels=["webhook"])
        tries = CounterMetricFamily("impasto:webhook_tries", "Tries to send an event", labels=["webhook", "outcome"])
        for webhook in self.destinations.webhooks:
            backlog.add_metric([str(webhook.number)], self.destinations.backlog(webhook.destination))
            for outcome, count in webhook.outcomes.items():
                tries.add_metric([str(webhook.number), outcome], count)
        yield backlog
        yield tries
