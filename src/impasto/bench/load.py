"""Sends a workload on schedule, and times the answers."""

import asyncio
import os
import random
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console
from rich.progress import Progress

from impasto.bench.endpoints import EDITS, Endpoint, FailedError, choose_route
from impasto.bench.report import Outcome, deadline_figures, summarise
from impasto.bench.workload import Sample, build_samples
from impasto.errors import ConfigError, ImpastoError, one_line


def plan_load(args: Namespace) -> tuple[list[Sample], str]:
    """The requests and their route. It needs no server."""
    samples = build_samples(args)
    route = choose_route(args.endpoint, args.task)
    if args.slo and args.warmup_requests < 1 and not all(sample.slo_ms for sample in samples):
        raise ConfigError("--slo needs a warm-up request to scale from, or slo_ms on every line of the dataset")
    return samples, route


async def run_benchmark(args: Namespace) -> tuple[dict[str, Any], list[str]]:
    """The figures, and the error of each request that failed."""
    samples, route = plan_load(args)
    _make_folder(args.save_dir)
    async with _client(args) as client:
        model = await _find_model(client, args.model)
        endpoint = Endpoint(client, route, model, args)

        async def send_all(
            batch: list[Sample], delays: list[float], limit: int | None, tick: Callable[[], None], folder: Path | None
        ) -> list[Outcome]:
            slots = asyncio.Semaphore(limit or len(batch))

            async def send(index: int) -> Outcome:
                await asyncio.sleep(delays[index])
                async with slots:
                    outcome = await _time(
                        endpoint, batch[index], args.video_job_timeout, folder and folder / f"{index:05}"
                    )
                tick()
                return outcome

            return await asyncio.gather(*map(send, range(len(batch))))

        warm_ups = [
            samples[index % len(samples)].model_copy(
                update={"prompt": f"warm-up {index}", "num_inference_steps": args.warmup_num_inference_steps}
            )
            for index in range(args.warmup_requests)
        ]
        warmed = await send_all(warm_ups, [0.0] * len(warm_ups), args.warmup_concurrency, lambda: None, None)
        if errors := [outcome.error for outcome in warmed if outcome.error]:
            raise ImpastoError(f"the warm-up request failed: {errors[0]}")

        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=args.disable_tqdm or not console.is_terminal) as bar:
            task = bar.add_task("Requests", total=len(samples))
            started = time.perf_counter()
            outcomes = await send_all(
                samples,
                _delays(samples, args.request_rate),
                args.max_concurrency,
                lambda: bar.advance(task),
                args.save_dir,
            )
            duration = time.perf_counter() - started

    figures = {"model": model, "dataset": args.dataset, "task": args.task, "endpoint": route, "backend": route}
    figures |= {"bot_task": args.bot_task} if route == EDITS else {}
    figures |= summarise(outcomes, duration)
    if args.slo or args.deadline is not None:
        figures |= deadline_figures(outcomes, warmed, args.slo_scale)
    return figures, [outcome.error for outcome in outcomes if outcome.error]


def _client(args: Namespace) -> httpx.AsyncClient:
    address = (args.base_url or f"{args.host}:{args.port}").rstrip("/").removesuffix("/v1")
    try:
        return httpx.AsyncClient(
            base_url=address if "://" in address else f"http://{address}",
            headers={b"Authorization": b"Bearer " + os.fsencode((args.api_key or "EMPTY").strip())},
            trust_env=not address.startswith("http://127.0.0.1:"),  # a proxy's loopback is not ours
            limits=httpx.Limits(max_connections=None),  # the default pool would hold requests back
            timeout=None,
        )
    except httpx.InvalidURL as error:
        raise ConfigError(f"{address!r} is not an address: {error}") from None


async def _find_model(client: httpx.AsyncClient, name: str) -> str:
    try:
        response = await client.get("/v1/models", timeout=10)
    except httpx.TransportError as error:
        raise ImpastoError(f"no server answers at {client.base_url} ({one_line(error)}); see --base-url") from None
    try:
        return response.json()["data"][0]["id"] if name == "default" else name
    except (ValueError, LookupError, TypeError):
        return name


def _make_folder(folder: Path | None) -> None:
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from None


def _delays(samples: list[Sample], rate: float) -> list[float]:
    """When each request is sent: as its trace says, or in a Poisson stream."""
    times = [sample.timestamp for sample in samples if sample.timestamp is not None]
    if len(times) == len(samples) and rate == float("inf"):
        first = min(times)
        return [moment - first for moment in times]
    rng = random.Random(0)
    return list(accumulate((rng.expovariate(rate) for _ in samples[1:]), initial=0.0))


async def _time(endpoint: Endpoint, sample: Sample, timeout: float, stem: Path | None) -> Outcome:
    started = time.perf_counter()
    try:
        async with asyncio.timeout(timeout):
            answer = await endpoint.send(sample)
    except FailedError as error:
        return Outcome(sample, error=str(error))
    except (httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError) as error:
        return Outcome(sample, error=one_line(error))
    outcome = Outcome(
        sample,
        time.perf_counter() - started,
        answer.metrics.get("stage_durations") or {},
        answer.metrics.get("peak_memory_mb"),
    )
    for index, file in enumerate(answer.files):
        if stem:
            await asyncio.to_thread(stem.with_name(f"{stem.name}_{index}{answer.suffix}").write_bytes, file)
    return outcome
