"""Times `impasto serve` through HTTP, by its public flags and routes alone."""

import base64
import io
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gpu_report.context import Context
from benchmarks.gpu_report.pictures import compare, keep_reference
from benchmarks.gpu_report.timing import Answer, Timer
from tests.support.server import Server

_FALLBACKS = "impasto:fallbacks_total"


def fallbacks_in(metrics: str) -> Counter[str]:
    """The fall-backs by reason, in the text of `/metrics`. Without the counter there are none."""
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name == _FALLBACKS and sample.value:
                counts[sample.labels["reason"]] += int(sample.value)
    return counts


class Client:
    """The client of a server that is ready."""

    def __init__(self, http: httpx.Client, ready_seconds: float) -> None:
        self._http = http
        self.ready_seconds = ready_seconds

    def post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        response = self._http.post(path, json=body, timeout=None)  # the run's own limit guards against a hang
        if response.is_error:
            raise RuntimeError(f"{path} answered {response.status_code}: {response.text}")
        return response

    def generate(self, prompt: str, seed: int, **body: Any) -> Answer:
        started = time.perf_counter()
        response = self.post("/v1/images/generations", dict(body, prompt=prompt, seed=seed))
        seconds = time.perf_counter() - started
        answer = response.json()
        file = base64.b64decode(answer["data"][0]["b64_json"])
        return Answer(seconds, np.asarray(Image.open(io.BytesIO(file))), answer["metrics"]["peak_memory_mb"] / 2**10)

    def fallbacks(self) -> Counter[str]:
        return fallbacks_in(self._http.get("/metrics").raise_for_status().text)


@contextmanager
def serve(context: Context, *more_flags: str) -> Iterator[Client]:
    flags = [
        "--diffusion-load-format=dummy",
        f"--dtype={context.machine.dtype}",
        "--model-card=none",  # what a request leaves out is then as in the stock pipeline
        f"--video-store={context.scratch / 'videos'}",  # or it would take up the user's unfinished jobs
        *context.run.flags,
        *more_flags,
    ]
    print("impasto serve", context.subject.folder, *flags)
    started = time.perf_counter()
    with Server(context.subject.folder, *flags, key=secrets.token_hex(), log=context.log, wait=False) as server:
        while not _is_ready(server):
            time.sleep(0.25)
        yield Client(server.http, time.perf_counter() - started)


def _is_ready(server: Server) -> bool:
    if server.process.poll() is not None:
        last_words = server.log.strip().rpartition("\n")[2]
        raise RuntimeError(f"the server did not start: {last_words}")
    try:
        return server.http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def time_client(context: Context, client: Client) -> tuple[np.ndarray, np.ndarray]:
    """Returns the picture that is compared, and one of another prompt and seed."""
    timing = context.new_timing(context.run.name, client.ready_seconds)
    timer = Timer(client.generate, context.workload, timing, context.save)
    another = timer.at_new_lengths()
    picture = timer.at_seen_length()
    if context.is_first:
        keep_reference(context, picture, another)
    else:
        compare(context, timing, picture)
    timer.with_few_steps()
    timing.fallbacks = dict(client.fallbacks())
    context.save()
    return picture, another


def time_server(context: Context) -> None:
    with serve(context) as client:
        time_client(context, client)
