"""The engine's Prometheus metrics, and what it tells each request's trace."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from impasto.accel.fallbacks import Reason
from impasto.catalog.settings_kinds import ClipSettings
from impasto.engine.group_state import GroupState
from impasto.engine.ledger import Ticket
from impasto.engine.pending import Pending
from impasto.engine.set_aside_tally import SetAsideTally
from impasto.engine.status import Status
from impasto.errors import RequestError, one_line
from impasto.messages import Job, Step
from impasto.request import Result
from impasto.tracing.summary import Work

_SECONDS = tuple(step * 10.0**power for power in range(-2, 4) for step in (1, 2, 3, 5, 7.5))
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# vLLM-Omni's names, by the phase that they time.
_PHASES = {
    "queue": ("request_queue_wait_s", "before its first work"),
    "text_encode": ("diffusion_preprocess_s", "encoding its prompt and inputs"),
    "denoise": ("diffusion_exec_s", "in its steps"),
    "vae_decode": ("vae_decode_s", "decoding"),
}


class _StatusCollector:
    """The gauges that are read from the engine at each scrape, so that they cannot drift from the truth."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("vllm_omni:num_requests_waiting", "Accepted, and not under way", status["waiting"])
        yield GaugeMetricFamily("vllm_omni:num_requests_running", "Under way", status["running"])
        yield GaugeMetricFamily("impasto:queued_bytes", "Inputs of the open requests", status["queued_bytes"])
        yield GaugeMetricFamily("impasto:replicas_wanted", "The count aimed at", status["wanted_replicas"])
        ready = GaugeMetricFamily("impasto:replica_ready", "1 if it takes work", labels=["replica"])
        waiting = GaugeMetricFamily("vllm_omni:stage_waiting_requests", "In its queue", labels=["replica"])
        running = GaugeMetricFamily("impasto:replica_running_requests", "Under way on it", labels=["replica"])
        restarts = CounterMetricFamily("impasto:replica_restarts", "After a failure", labels=["replica"])
        for replica in status["replicas"]:
            label = [str(replica["index"])]
            ready.add_metric(label, replica["state"] == "ready")
            waiting.add_metric(label, replica["waiting"])
            running.add_metric(label, replica["running"])
            restarts.add_metric(label, replica["restarts"])
        yield from (ready, waiting, running, restarts)
        pool_ready = GaugeMetricFamily("impasto:pool_worker_ready", "1 if it takes work", labels=["device"])
        pool_restarts = CounterMetricFamily("impasto:pool_worker_restarts", "After a failure", labels=["device"])
        for worker in status["pool_workers"]:
            pool_ready.add_metric([str(worker["device"])], worker["state"] == "ready")
            pool_restarts.add_metric([str(worker["device"])], worker["restarts"])
        yield from (pool_ready, pool_restarts)


class Metrics:
    def __init__(self, status: Callable[[], Status], setting_names: Iterable[str] = ()) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_StatusCollector(status))
        self.set_aside = SetAsideTally(registry, setting_names)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, ["replica"], buckets=buckets, registry=registry)

        self._succeeded = Counter("vllm_omni:requests_success", "Answered with a result", registry=registry)
        self._failed = Counter("vllm_omni:requests_failed", "Accepted, then failed", registry=registry)
        self._cancelled = Counter("impasto:requests_cancelled", "Accepted, then given up", registry=registry)
        self._outputs = Counter("vllm_omni:image_count", "Pictures and clips made", registry=registry)
        self._busy = Counter("impasto:replica_busy_seconds", "With a command to do", ["replica"], registry=registry)
        self._pool_busy = Counter("impasto:pool_worker_busy_seconds", "With a command", ["device"], registry=registry)
        self._fallbacks = Counter("impasto:fallbacks", "From a fast path to a slower", ["reason"], registry=registry)
        for reason in get_args(Reason):  # from zero, or Prometheus would see no increase at the first
            self._fallbacks.labels(reason)
        self._memory = Gauge("vllm_omni:peak_memory_mb", "Of its fullest rank", ["replica"], registry=registry)
        self._latency = histogram("vllm_omni:e2e_request_latency_s", "From a request's acceptance to its result")
        self._phases = {
            phase: histogram(f"vllm_omni:{name}", f"A request's time {when}") for phase, (name, when) in _PHASES.items()
        }
        self._pixels = histogram("vllm_omni:image_pixels", "Of a picture or frame", tuple(4**n for n in range(6, 14)))
        self._steps = histogram("vllm_omni:num_inference_steps", "Of a request", _COUNTS)
        self._step_seconds = histogram("vllm_omni:denoise_step_latency_s", "One step of a batch")
        self._batch_size = histogram("impasto:batch_size", "Pictures in one step", _COUNTS)
        self._team_size = histogram("impasto:team_size", "Elastic replicas in one step", _COUNTS)

    def command_done(self, group: GroupState, pending: Pending, now: float) -> None:
        busy = self._busy.labels(group.index) if group.spec.is_replica else self._pool_busy.labels(*group.spec.devices)
        busy.inc(pending.busy_seconds)
        for reason, count in pending.fallbacks.items():
            self._fallbacks.labels(reason).inc(count)
        if pending.kind is Step:
            self._step_seconds.labels(group.index).observe(now - pending.sent)
            self._batch_size.labels(group.index).observe(len(pending.tasks))
            self._team_size.labels(group.index).observe(pending.degree)

    def request_accepted(self, ticket: Ticket, jobs: list[Job]) -> None:
        """Follows a request from now until its ticket is settled."""
        work = _work_of(jobs)
        ticket.trace.enter_engine(work)
        self.set_aside.note(jobs[0].set_aside)
        accepted = time.monotonic()
        ticket.add_done_callback(lambda _: self._request_done(ticket, work, time.monotonic() - accepted))

    def _request_done(self, ticket: Ticket, work: Work, seconds: float) -> None:
        replica = None
        if ticket.cancelled():
            self._cancelled.inc()
            ticket.trace.cancel()
        elif error := ticket.exception():
            self._failed.inc()
            ticket.trace.fail(one_line(error), error.param if isinstance(error, RequestError) else None)
        else:
            replica = ticket.result().replica
            self._count_result(ticket.result(), work, seconds)
        ticket.trace.leave_engine(replica)

    def _count_result(self, result: Result, work: Work, seconds: float) -> None:
        self._succeeded.inc()
        self._outputs.inc(work.outputs)
        self._memory.labels(result.replica).set(result.peak_memory_mb)
        self._latency.labels(result.replica).observe(seconds)
        self._pixels.labels(result.replica).observe(work.width * work.height)
        self._steps.labels(result.replica).observe(work.steps)
        for phase, histogram in self._phases.items():
            histogram.labels(result.replica).observe(result.stage_durations.get(phase, 0))


def _work_of(jobs: list[Job]) -> Work:
    settings = jobs[0].settings
    return Work(
        width=settings.width,
        height=settings.height,
        frames=settings.frames_made if isinstance(settings, ClipSettings) else None,
        steps=settings.num_inference_steps,
        outputs=len(jobs),
        seeds=[job.noise.seed for job in jobs if job.noise.seed is not None],
        adapter=settings.loras[0].name if settings.loras else None,
        adapter_scale=settings.loras[0].scale if settings.loras else None,
        adapters=[lora.name for lora in settings.loras] or None,
        adapter_scales=[lora.scale for lora in settings.loras] or None,
    )
