"""Sends each request's spans to an OpenTelemetry collector. It is slow to import, so only the flag does that."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from impasto.errors import ConfigError
from impasto.tracing.caller import Caller
from impasto.tracing.summary import Stretch, Summary
from impasto.tracing.tags import Tag
from impasto.tracing.trace import START_SPAN, OpenSpan

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 2.0  # that a collector may delay the shutdown
_SHORTEST_PAUSE = 0.05  # seconds; the engine's turn between two steps is shorter, and gets no span
_STANDARD_NAMES = {
    "method": "http.request.method",
    "path": "url.path",
    "route": "http.route",
    "status": "http.response.status_code",
}


@contextmanager
def sending_spans(endpoint: str) -> Iterator[None]:
    """Has every request that arrives meanwhile send its spans. They leave in batches, on a thread of the SDK's."""
    ours = Resource.create({SERVICE_NAME: "impasto", SERVICE_VERSION: version("impasto")})
    # Not the process's global provider, which would also switch on FastAPI's own spans.
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    token = START_SPAN.set(partial(_start, provider.get_tracer("impasto")))
    try:
        yield
    finally:
        START_SPAN.reset(token)
        flush = threading.Thread(target=provider.shutdown, daemon=True)  # which would wait 30 s for a collector
        flush.start()
        flush.join(_FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("The collector did not take the last spans within %g s, so they are lost", _FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    protocol = _setting("PROTOCOL") or "grpc"
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_address = bool(url.hostname) and url.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise ConfigError("--otlp-traces-endpoint must be HOST:PORT or a URL, such as grpc://localhost:4317")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # Plain text, as in vLLM, unless the operator speaks of TLS. The SDK always takes https:// for TLS.
        speaks_of_tls = _setting("INSECURE") or _setting("CERTIFICATE")
        return over_grpc.OTLPSpanExporter(endpoint, insecure=None if speaks_of_tls else True)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if url.scheme not in ("http", "https"):
            raise ConfigError("with http/protobuf, --otlp-traces-endpoint must begin with http:// or https://")
        return over_http.OTLPSpanExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
    raise ConfigError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf (got {protocol!r:.60})")


def _setting(name: str) -> str | None:
    """One of the exporter's standard variables: that for traces, or else that for all signals."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _start(tracer: Tracer, caller: Caller, is_http: bool) -> OpenSpan:
    propagator = TraceContextTextMapPropagator()
    began = time.time_ns()
    kind = SpanKind.SERVER if is_http else SpanKind.CONSUMER
    span = tracer.start_span("job", propagator.extract(caller), kind, start_time=began)
    parent_headers: Caller = {}
    propagator.inject(parent_headers, set_span_in_context(span))
    return OpenSpan(parent_headers, partial(_end, tracer, span, began))


def _end(tracer: Tracer, span: Span, began: int, tag: Tag, summary: Summary) -> None:
    """Ends a request's span, and gives it a child for each of its phases."""
    if not span.is_recording():
        return

    def nanoseconds(moment: float) -> int:
        return began + int((moment - summary.stretches[0].start) * 1e9)

    if http := summary.http:
        span.update_name(f"{http.method} {http.route}" if http.route else http.method)
    span.set_attributes(_attributes(tag, summary))
    is_our_fault = http is not None and (http.status or 0) >= 500
    if summary.outcome == "failed" or is_our_fault:  # by the conventions for HTTP, a server's 4xx is no error
        span.set_status(StatusCode.ERROR, summary.reason)
    if summary.work:
        parent = set_span_in_context(span)
        for phase, start, end in _joined(summary.stretches):
            tracer.start_span(phase, parent, start_time=nanoseconds(start)).end(nanoseconds(end))
    span.end(nanoseconds(summary.stretches[-1].end))


def _attributes(tag: Tag, summary: Summary) -> dict[str, Any]:
    fields = summary.fields()
    fields |= {f"seconds.{phase}": seconds for phase, seconds in fields.pop("phases").items()}
    if "seeds" in fields:  # a seed may not fit the protocol's signed 64 bits
        fields["seeds"] = [str(seed) for seed in fields["seeds"]]
    named = {_STANDARD_NAMES.get(name, f"impasto.{name}"): value for name, value in fields.items()}
    return named | {"gen_ai.request.id": tag.request_id, "impasto.id": tag.id}


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    """The stretches without their short pauses, so that steps in a row are one span."""
    joined: list[Stretch] = []
    for stretch in stretches:
        if stretch.phase == "paused" and stretch.end - stretch.start < _SHORTEST_PAUSE:
            continue
        if joined and joined[-1].phase == stretch.phase:
            joined[-1] = joined[-1]._replace(end=stretch.end)
        else:
            joined.append(stretch)
    return joined
