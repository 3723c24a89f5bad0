"""`/metrics`."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric

from impasto.server.customers.customer import Customer, customer_of
from impasto.server.customers.metrics import LABEL
from impasto.server.directory import Models

router = APIRouter()


@dataclass(frozen=True)
class _View:
    """A registry as one caller may see it."""

    registry: CollectorRegistry
    has_stats: bool  # those that vLLM-Omni ties to its `log_stats`
    customer: Customer

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            if not self.customer.is_admin:
                metric.samples = [
                    each for each in metric.samples if each.labels.get(LABEL) in (None, self.customer.name)
                ]
            if self.has_stats or not metric.name.startswith("vllm_omni:"):
                yield metric


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(http: Request, models: Models) -> Response:
    """In Prometheus's text format. A customer sees no other customer's series."""
    view = _View(models.registry, http.app.state.has_stats, customer_of(http.scope))
    return Response(generate_latest(view), media_type=CONTENT_TYPE_LATEST)
