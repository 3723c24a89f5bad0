"""The short form of the chaos benchmark, and proof that it sees what it looks for."""

import base64
import json
import math

import numpy as np
import pytest

from benchmarks import chaos
from benchmarks.chaos_clients import Clients, Variant
from benchmarks.chaos_gauges import Sample, still_growing
from tests.support.fork_server import FORK_SERVER
from tests.support.requests import as_file, sample_picture


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "kinds"), [([], ["kill", "stop"]), (["--pools"], ["kill@encode", "kill@decode"])])
def test_a_short_chaos_run_loses_nothing(flags, kinds, checkpoint, monkeypatch):
    monkeypatch.setattr(FORK_SERVER, "enabled", False)  # it looks for its victims among the server's children
    options = chaos.parse(["--requests=160", "--faults=2", "--seed=15", *flags, "--kinds", *kinds])
    report = chaos.run(checkpoint(chaos.FAMILY), options)
    report.samples.clear()  # too few to have levelled off
    assert report.problems(health_limit=math.inf) == [], report.errors  # the benchmark holds health to its time
    assert report.outcomes.total() == 160
    assert report.outcomes["right"] > 120
    assert report.outcomes["disconnected"] > 0
    assert report.faults == dict.fromkeys(kinds, 1)
    assert report.restarts >= 2


def test_each_kind_of_bad_answer_is_told_apart():
    def answer(request_id, seed=0):
        body = json.dumps({"data": [{"b64_json": base64.b64encode(as_file(sample_picture(seed))).decode()}]})
        return f"HTTP/1.1 200 OK\r\nx-request-id: {request_id}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

    clients, variant = Clients(None), Variant("/", {}, [np.asarray(sample_picture())])
    error = b'HTTP/1.1 500 Error\r\ncontent-length: 26\r\n\r\n{"error":{"message":"no"}}'
    answers = [answer("a"), answer("a"), answer("b") * 2, answer("c", seed=1), answer("d")[:-1], b"", error]
    verdicts = ["right", "answered twice", "answered twice", "wrong picture", "lost", "lost", "failed"]
    assert [clients.judge(variant, each) for each in answers] == verdicts


def test_a_leak_is_told_from_a_cache_that_fills():
    samples = [Sample(min(100 + 20 * index, 200), 800, 20 + index, 2, 8) for index in range(24)]
    assert still_growing(samples) == ["descriptors"]
