"""Stored jobs, errors and formats, with an engine in this process."""

import asyncio
import json
import logging
import re
import subprocess
import sys
from contextlib import closing

import httpx
import openai
import pytest

from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.errors import ContentFilteredError, RequestError
from impasto.request import Request
from impasto.server.app import build_app
from impasto.server.events import error_event
from impasto.server.guards.admission import AdmissionControl
from impasto.server.service import Service
from impasto.tracing.caller import read_caller
from impasto.tracing.formats import JsonFormatter, TextFormatter
from impasto.tracing.spans import sending_spans
from impasto.tracing.summary import Http, describe_times
from impasto.tracing.tags import CURRENT_TAGS, job_id, tag_of_job
from impasto.tracing.trace import Trace, current_caller, resumed
from tests.support.collector import attributes, collecting

CAT = Request("a cat", dict(height=32, width=32, num_inference_steps=2), seed=5)
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"


@pytest.fixture(scope="module")
def engine(checkpoint):
    with closing(Engine(build_config(model=str(checkpoint("qwen-image")), enforce_eager=True))) as running:
        running.started.result()
        yield running


@pytest.fixture
def text_log(caplog):
    caplog.set_level(logging.INFO, "impasto")
    caplog.handler.setFormatter(TextFormatter())
    return caplog


def test_a_stored_job_runs_under_the_request_that_made_it(engine, text_log, tmp_path, monkeypatch):
    async def post():
        trace = Trace("post", {"x-request-id": "mine", "traceparent": TRACEPARENT}, Http("POST", "/v1/videos"))
        trace.make_current()
        stored = json.dumps(current_caller())
        trace.end()
        return stored

    async def run(caller):
        with resumed("video_1", caller):
            ticket = engine.submit(await asyncio.to_thread(engine.prepare, CAT, "video_1"))
            await asyncio.wrap_future(ticket)
            return ticket

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with collecting(tmp_path, "http/protobuf") as collector:
        with sending_spans(f"http://{collector.address}"):
            stored = asyncio.run(post())
        with sending_spans(f"http://{collector.address}/v1/traces"):  # the next server
            ticket = asyncio.run(run(json.loads(stored)))
    spans = {span.name: span for span in collector.spans(TRACE_ID)}
    assert spans["job"].parent_span_id == spans["POST"].span_id
    assert spans["denoise"].parent_span_id == spans["job"].span_id
    assert attributes(spans["job"])["impasto.id"] == "video_1"
    times = r"prepare \S+, queue .*, encode \S+"
    line = (
        rf"INFO \[mine\] Request video_1 \(1 of 32x32, 2 steps\) took \S+ s on replica 0: {times}; seed 5, adapter none"
    )
    assert re.search(line, text_log.text)

    logging.getLogger("impasto").info("It is retried", extra=ticket.about)
    assert text_log.text.endswith(" INFO [mine] It is retried\n")


@pytest.mark.parametrize(
    ("error", "words"), [(OSError("no room"), "failed after"), (asyncio.CancelledError(), "was cancelled after")]
)
def test_a_stored_job_that_never_reaches_the_engine_has_its_line(error, words, text_log):
    async def run():
        with resumed("video_1", {}):
            raise error

    with pytest.raises(type(error)):
        asyncio.run(run())
    assert f" INFO Request video_1 {words}" in text_log.text
    assert str(error) in text_log.text


def test_two_submissions_in_one_request_get_two_ids(engine):
    async def run():
        with resumed("own", {"x-request-id": "same"}):
            return [engine.submit(CAT) for _ in range(2)]

    first, second = asyncio.run(run())
    assert first.id == "own" != second.id
    assert first.result().outputs[0].seed == second.result().outputs[0].seed == 5
    assert second.trace.tag.request_id == "same"


@pytest.fixture(scope="module")
def faulty_app(engine):
    app = build_app(Service(engine, AdmissionControl(engine), ["tiny"], frozenset(), None))

    @app.get("/v1/faulty")
    async def faulty():
        raise app.state.error

    return app


def raised_by_sdk(app, error):
    """What OpenAI's client raises when a route raises the error."""
    app.state.error = error

    async def ask():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False))
        async with openai.AsyncOpenAI(base_url="http://test/v1", api_key="k", http_client=http, max_retries=0) as sdk:
            await sdk.get("/faulty", cast_to=object, options={"headers": {"X-Request-Id": "mine"}})

    with pytest.raises(openai.APIStatusError) as raised:
        asyncio.run(ask())
    return raised.value


@pytest.mark.parametrize(
    ("error", "status", "code", "param"),
    [
        (RequestError("too wide", param="size"), 400, 400, "size"),
        (RequestError("unknown", param="\ud800" + "x" * 500), 400, 400, "?" + "x" * 79),
        (ContentFilteredError("withheld"), 400, "moderation_blocked", None),
        (KeyError("a bug"), 500, 500, None),
    ],
    ids=["param", "odd param", "filtered", "bug"],
)
def test_an_error_has_its_code_its_param_and_the_id(error, status, code, param, faulty_app, text_log):
    raised = raised_by_sdk(faulty_app, error)
    assert (raised.status_code, raised.body["code"], raised.param, raised.request_id) == (status, code, param, "mine")
    assert json.loads(error_event(error).partition(b"data: ")[2])["error"] == raised.body
    (line,) = text_log.text.splitlines()
    assert "[mine]" in line and line.endswith(raised.body["message"])


@pytest.mark.parametrize(
    "parents", [["nonsense"], [TRACEPARENT.upper()], [TRACEPARENT.replace(TRACE_ID, "0" * 32)], [TRACEPARENT] * 2]
)
def test_a_malformed_traceparent_is_left_out_with_its_state(parents):
    assert read_caller([(b"tracestate", b"a=b"), *((b"traceparent", each.encode()) for each in parents)]) == {}


def test_a_workers_line_is_about_the_jobs_that_it_names_or_else_its_whole_batch():
    async def lines():
        ids = []
        for own_id, given in (("5f0c", "a/b@c"), ("9a41", "two words")):
            Trace(own_id, {"x-request-id": given}).make_current()
            ids.append(job_id(own_id, 0))
        CURRENT_TAGS.set(tuple(map(tag_of_job, ids)))
        records = [logging.makeLogRecord({"msg": text}) for text in ("5f0c failed\nINFO forged", "A step failed")]
        return [TextFormatter().format(each).split(" ", 3)[3] for each in records], JsonFormatter().format(records[1])

    text, as_json = asyncio.run(lines())
    assert text == ["[a/b@c] 5f0c failed\\nINFO forged", '[a/b@c "two words"] A step failed']
    assert json.loads(as_json)["request_ids"] == ["a/b@c", "two words"]


def test_printed_times_add_up_to_the_printed_whole():
    assert describe_times(dict.fromkeys("abcde", 0.004)) == "a 0.00, b 0.01, c 0.00, d 0.01, e 0.00"


def test_all_that_python_writes_to_standard_error_is_json_and_spans_cost_no_import(tmp_path):
    script = """
import logging, pathlib, shutil, sys, warnings
from impasto.logs import configure_logging
folder = pathlib.Path(sys.argv[1])
configure_logging(folder / "log", form="json")
import impasto.server.serve
assert not [name for name in sys.modules if name.startswith(("opentelemetry.sdk", "grpc"))]
warnings.warn("a warning")
print("10%\\r100%", file=sys.stderr)
shutil.rmtree(folder)
logging.getLogger("impasto").info("the file is gone")
raise RuntimeError("the end")
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert [line["logger"] for line in lines[:3]] == ["py.warnings", "stderr", "impasto"]
    assert (lines[1]["message"], lines[-1]["message"]) == ("100%", "RuntimeError: the end")


@pytest.mark.parametrize(
    ("reason", "param"),
    [
        ("'my private dog' is not a supported setting", "my private dog"),
        ("a message may hold text and images, and one holds ['private']", "messages"),
    ],
)
def test_a_prompt_that_has_slipped_into_a_fields_name_stays_out_of_the_log(reason, param, caplog):
    caplog.set_level("INFO", "impasto")
    trace = Trace("id", {})
    trace.fail(reason, param)
    trace.end()
    (record,) = caplog.records
    assert "private" not in f"{record.getMessage()} {record.summary}"
