"""`/metrics`."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric

from impasto.server.service import Served

router = APIRouter()


@dataclass(frozen=True)
class _WithoutStats:
    """A registry less the statistics that vLLM-Omni ties to its `log_stats`."""

    registry: CollectorRegistry

    def collect(self) -> Iterator[Metric]:
        return (metric for metric in self.registry.collect() if not metric.name.startswith("vllm_omni:"))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(http: Request, service: Served) -> Response:
    """In Prometheus's text format."""
    registry = service.engine.metrics.registry
    text = generate_latest(registry if http.app.state.has_stats else _WithoutStats(registry))
    return Response(text, media_type=CONTENT_TYPE_LATEST)
