import asyncio
import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from impasto.engine.metrics import Metrics
from impasto.messages import MAIN_LANE, Step
from tests.support.pretend import Bench
from tests.support.server import Server, wait_until

ROOT = Path(__file__).parents[2]
SMALL = dict(prompt="a private wish", size="32x48", num_inference_steps=3)


@pytest.fixture
def one_at_a_time(checkpoint, tmp_path):
    """A new server for each test, since counters never go back."""
    file = tmp_path / "log"
    flags = "--enforce-eager", "--max-num-seqs=1", "--log-stats", f"--log-file={file}"
    with Server(checkpoint("qwen-image"), *flags) as server:
        yield server
        assert sorted(file.read_text().splitlines()) == sorted(server.log.splitlines())  # two processes write each


def scrape(server):
    totals = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def test_a_request_is_counted_timed_and_logged_once_under_its_id(one_at_a_time):
    done, refused = one_at_a_time.generate(**SMALL, n=2), one_at_a_time.generate(**SMALL | dict(size="x"))
    totals = scrape(one_at_a_time)
    assert totals["vllm_omni:requests_success_total"] == totals["impasto:requests_refused_total"] == 1
    assert totals["vllm_omni:image_count_total"] == 2
    assert totals["impasto:batch_size_sum"] == totals["vllm_omni:denoise_step_latency_s_count"] == 6
    assert totals["vllm_omni:diffusion_exec_s_sum"] == done.json()["metrics"]["stage_durations"]["denoise"]
    for answer, words in ((done, "(2 of 32x48, 3 steps) took"), (refused, "refused with 400")):
        (line,) = [line for line in one_at_a_time.log.splitlines() if answer.headers["x-request-id"] in line]
        assert words in line
    assert "private" not in one_at_a_time.log


@pytest.mark.slow
def test_the_gauges_tell_waiting_from_running(one_at_a_time):
    def gauges():
        totals = scrape(one_at_a_time)
        return totals["vllm_omni:num_requests_running"], totals["vllm_omni:num_requests_waiting"]

    async def abandon_ten():
        async with httpx.AsyncClient(base_url=one_at_a_time.url, timeout=None) as client:
            body = SMALL | dict(size="1024x1024", num_inference_steps=200)
            calls = [asyncio.create_task(client.post("/v1/images/generations", json=body)) for _ in range(10)]
            await asyncio.to_thread(wait_until, lambda: gauges() == (1, 9))
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)

    asyncio.run(abandon_ten())
    wait_until(lambda: gauges() == (0, 0))
    assert scrape(one_at_a_time)["impasto:requests_cancelled_total"] == 10


def test_fallbacks_are_summed_over_ranks_and_restarts_and_each_is_counted_once():
    bench = Bench()
    metrics = Metrics(lambda: defaultdict(list, waiting=0, running=0, queued_bytes=0, wanted_replicas=1))
    bench.dispatcher.on_command_done = metrics.command_done

    def counted_after(*totals):
        bench.until(Step)
        first = bench.groups[0].execute(MAIN_LANE)
        bench.dispatcher.answered(0, [replace(first, fallbacks={"lora": total}) for total in totals])
        bench.poll()
        return metrics.registry.get_sample_value("impasto:fallbacks_total", {"reason": "lora"})

    bench.submit(steps=9)
    assert [counted_after(1, 2), counted_after(1, 2), counted_after(1, 1), counted_after(3, 2)] == [3, 3, 3, 5]
    bench.lose(0)
    assert counted_after(1, 1) == 7


@pytest.mark.slow
def test_a_broken_compiler_is_counted_for_each_rank(checkpoint, tmp_path):
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with Server(checkpoint("z-image"), "--dtype=float32", "--usp=2", env=environment, cold=True) as server:
        for _ in range(2):
            server.generate(**SMALL).raise_for_status()
            lines = server.http.get("/metrics").text.splitlines()
            assert 'impasto:fallbacks_total{reason="compile_error"} 2.0' in lines
            assert 'impasto:fallbacks_total{reason="cuda_graph"} 0.0' in lines


def test_the_dashboard_and_the_docs_name_the_metrics_that_exist(checkpoint):
    with Server(checkpoint("qwen-image"), "--enforce-eager", "--decoder-devices=1") as server:
        server.generate(**SMALL), server.generate()
        samples = {name for name in scrape(server) if not name.endswith("_created")}
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set(re.findall(r"\w+:\w+", queries)) <= samples
    documented = set(re.findall(r"`(\w+:\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert documented == {re.sub(r"_(bucket|sum|count)$", "", name) for name in samples}
