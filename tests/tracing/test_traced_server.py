"""Ids, JSON logs and spans, through a real server, its workers and a collector."""

import json
import secrets
import socket
import time
from itertools import pairwise

import openai
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.collector import attributes, collecting
from tests.support.faults import Faults
from tests.support.loras import random_lora, save_lora
from tests.support.server import Server, impasto, read_answer, wait_until

PROMPT = "a private wish"
KEY = "a-private-key"
SMALL = dict(prompt=PROMPT, size="32x48", num_inference_steps=3, seed=7)
GENERATE = "/v1/images/generations"
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with collecting(tmp_path_factory.mktemp("spans"), "grpc") as running:
        yield running


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def traced(checkpoint, stock, collector, faults, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    save_lora(random_lora(stock("qwen-image").pipe), adapters / "ink.safetensors")
    flags = ["--enforce-eager", f"--lora-dir={adapters}", "--log-format=json", "--uvicorn-log-level=info"]
    flags += [f"--otlp-traces-endpoint=grpc://{collector.address}", "--enable-request-id-headers"]
    env = faults.env | {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_SERVICE_NAME": "painter"}
    with Server(checkpoint("qwen-image"), *flags, key=KEY, env=env) as server:
        yield server
        assert "private" not in server.log
        assert all(b"private" not in batch.SerializeToString() for batch in collector.batches())


class Call:
    """One request's id and trace, and what the server has said of it."""

    def __init__(self, server, collector):
        self.id = f"trace-{secrets.token_hex(4)}"
        self.trace_id = secrets.token_hex(16)
        self.headers = {"X-Request-Id": self.id, "traceparent": f"00-{self.trace_id}-{PARENT}-01"}
        self._server = server
        self._collector = collector

    def post(self, path=GENERATE, **body):
        return self._server.http.post(path, json=body, headers=self.headers)

    def lines(self):
        return [line for line in records(self._server) if line.get("request_id") == self.id]

    def summary(self):
        (line,) = wait_until(lambda: [line for line in self.lines() if "outcome" in line])
        assert sum(line["phases"].values()) == pytest.approx(line["seconds"])
        return line

    def spans(self):
        """The request's span, which is sent last, and its children in order."""

        def roots():
            return [span for span in self._collector.spans(self.trace_id) if span.parent_span_id.hex() == PARENT]

        (root,) = wait_until(roots)
        children = [span for span in self._collector.spans(self.trace_id) if span.parent_span_id == root.span_id]
        return root, sorted(children, key=lambda span: span.start_time_unix_nano)


@pytest.fixture
def call(traced, collector):
    return Call(traced, collector)


def records(server):
    """Fails unless each whole line is JSON."""
    return [json.loads(line) for line in server.log.split("\n")[:-1]]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", GENERATE, SMALL, 200),
        ("POST", GENERATE, SMALL | {"stream": True}, 200),
        (
            "POST",
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": PROMPT}], "size": "32x32", "num_inference_steps": 1},
            200,
        ),
        ("POST", GENERATE, {}, 400),
        ("GET", "/v1/models", None, 200),
        ("GET", "/health", None, 200),
        ("GET", "/absent", None, 404),
        ("GET", "/v1/models", None, 401),
    ],
)
def test_every_answer_has_the_clients_id_and_so_does_uvicorns_line(method, path, body, status, traced, call):
    headers = call.headers | ({"Authorization": "Bearer private-and-wrong"} if status == 401 else {})
    answer = traced.http.request(method, path, json=body, headers=headers)
    assert (answer.status_code, answer.headers.get_list("x-request-id")) == (status, [call.id])
    (access,) = [line for line in call.lines() if line["logger"] == "uvicorn.access"]
    assert access["message"].endswith(f'"{method} {path} HTTP/1.1" {status}')


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ([b'%s %(x)d {0} "a" \\n'], '%s %(x)d {0} "a" \\n'),
        (["naïve".encode() + b"\x1b\xff"], "na%C3%AFve%1B%FF"),
        ([b"", b"first", b"second"], "first"),
        ([b"x" * 199 + b" " + b"y" * 9000], "x" * 199),
    ],
    ids=["formats", "not ASCII", "repeated", "long"],
)
def test_an_odd_id_is_the_same_text_in_the_answer_and_the_log(sent, kept, traced):
    headers = b"".join(b"X-Request-Id: %s\r\n" % each for each in sent)
    with traced.connect(b"GET /v1/models HTTP/1.1\r\nHost: test\r\n%s\r\n" % headers) as client:
        status, answered, _ = read_answer(client)
    assert (status, answered.get_all("x-request-id")) == (401, [kept])
    assert [line["status"] for line in records(traced) if line.get("request_id") == kept and "status" in line] == [401]


def test_with_no_id_or_an_empty_one_the_servers_own_comes_back(traced):
    answer = traced.http.post(GENERATE, json=SMALL, headers={"X-Request-Id": "", "traceparent": "nonsense"})
    (line,) = [line for line in records(traced) if line.get("id") == answer.headers["x-request-id"] and "seeds" in line]
    assert line["request_id"] == line["id"]


def test_a_finished_request_has_its_line_and_its_spans(call, collector):
    before = time.time_ns()
    answer = call.post(**SMALL, n=2, lora={"name": "ink.safetensors", "scale": 0.5}).raise_for_status()
    line = call.summary()
    facts = dict(outcome="finished", seeds=[7, 8], width=32, height=48, adapter="ink.safetensors", adapter_scale=0.5)
    assert line.items() >= (facts | dict(status=200, replica=0, trace_id=call.trace_id)).items()
    assert line["phases"]["denoise"] == pytest.approx(answer.json()["metrics"]["stage_durations"]["denoise"])

    root, children = call.spans()
    assert (root.name, root.kind, root.status.code) == (f"POST {GENERATE}", Span.SPAN_KIND_SERVER, 0)
    expected = {"gen_ai.request.id": call.id, "impasto.seeds": ["7", "8"], "http.response.status_code": 200}
    assert attributes(root).items() >= (expected | {"impasto.adapters": ["ink.safetensors"]}).items()
    phases = list(dict.fromkeys(child.name for child in children if child.name != "paused"))
    assert phases == ["read", "prepare", "queue", "text_encode", "denoise", "vae_decode", "encode", "send"]
    assert before < root.start_time_unix_nano == children[0].start_time_unix_nano
    assert children[-1].end_time_unix_nano == root.end_time_unix_nano < time.time_ns()
    assert all(one.end_time_unix_nano <= following.start_time_unix_nano for one, following in pairwise(children))
    assert attributes(collector.batches()[0].resource)["service.name"] == "painter"


def test_time_is_booked_to_the_phase_that_took_it(traced, call, faults):
    content = json.dumps(SMALL).encode()
    held = faults.arm("wait", at=2)
    with traced.connect(traced.head(GENERATE, len(content), Expect="100-continue", **call.headers)) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 100")
        uploading = time.time_ns()
        client.sendall(content)
        wait_until(lambda: traced.readiness()["running"])
        released = time.time_ns()
        held.unlink()
        assert read_answer(client)[0] == 200
    _, children = call.spans()
    spans = {child.name: child for child in children}
    assert spans["read"].start_time_unix_nano < uploading < spans["read"].end_time_unix_nano
    assert spans["queue"].start_time_unix_nano < released < spans["denoise"].end_time_unix_nano


def test_a_warning_and_a_workers_traceback_have_the_id_and_a_failure_is_an_error_span(call, faults):
    faults.arm("raise", at="decode", times=2)
    assert call.post(**SMALL, true_cfg_scale=1, negative_prompt="private blur").status_code == 500
    line = call.summary()
    assert (line["outcome"], line["seeds"], "denoise" in line["phases"]) == ("failed", [7], True)
    assert "an injected fault" in line["reason"]
    by_logger = {each["logger"]: each for each in call.lines()}
    assert by_logger["impasto.engine.engine"]["level"] == "WARNING"
    from_worker = by_logger["impasto.worker.failures"]
    assert (from_worker["id"], "an injected fault" in from_worker["exception"]) == (line["id"], True)
    assert from_worker["pid"] != line["pid"]
    root, _ = call.spans()
    assert (root.status.code, root.status.message) == (Status.STATUS_CODE_ERROR, line["reason"])


def test_a_line_about_a_replica_has_no_id_of_a_request_that_came_before(traced, call, faults):
    faults.arm("exit", times=1)
    call.post(**SMALL).raise_for_status()
    lines = [line for line in records(traced) if line["message"].startswith("Replica 0 is")]
    assert len(lines) >= 3
    assert not any("request_id" in line for line in lines)


def test_a_stream_that_fails_after_its_200_is_logged_as_failed(traced, call, faults):
    faults.arm("nan", times=1)
    settings = {name: SMALL[name] for name in ("size", "num_inference_steps")}
    with pytest.raises(openai.APIError) as raised:
        list(traced.openai.images.generate(prompt=PROMPT, stream=True, extra_body=settings, extra_headers=call.headers))
    assert call.summary().items() >= dict(outcome="failed", status=200, reason=raised.value.message).items()


def test_a_request_whose_client_leaves_is_logged_as_cancelled(traced, call):
    content = json.dumps(SMALL).encode()
    with traced.paused():
        with traced.connect(traced.head(GENERATE, len(content), **call.headers) + content):
            wait_until(traced.open_requests)
        line = call.summary()
    assert (line["outcome"], line["reason"], line["seeds"]) == ("cancelled", "the client disconnected", [7])


def test_a_refusal_has_its_reason_and_its_field(call):
    error = call.post("/v1/omni/sleep", level=3).json()["error"]
    assert (error["param"], error["code"]) == ("level", 400)
    assert call.summary().items() >= dict(outcome="refused", reason=error["message"], param="level").items()
    root, children = call.spans()
    assert (attributes(root)["impasto.reason"], root.status.code, children) == (error["message"], 0, [])


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"prompt": [PROMPT]}),
        json.dumps(SMALL | {"negative_prompt": "private", "extra_body": {"negative_prompt": "private too"}}),
        '{"prompt": "a private\nprivate wish"}',
    ],
)
def test_a_refusal_that_quotes_the_prompt_is_logged_without_it(content, traced, call):
    answer = traced.http.post(GENERATE, content=content, headers=call.headers | {"Content-Type": "application/json"})
    assert "private" in answer.json()["error"]["message"]
    assert "private" not in call.summary()["reason"]


def test_a_pictures_address_and_a_query_reach_no_line(traced, call):
    url = traced.generate(**SMALL, response_format="url").json()["data"][0]["url"]
    assert traced.http.get(f"{url}?key=private").status_code == 200
    assert traced.http.get(url.replace("/v1/", "/v1/v1/"), headers=call.headers).status_code == 404
    assert call.summary()["reason"].startswith("there is no route")
    assert url.rpartition("/")[2][:12] not in traced.log


def test_a_trace_that_the_caller_does_not_sample_is_not_sent(traced, collector, call):
    unsampled = Call(traced, collector)
    unsampled.headers["traceparent"] = unsampled.headers["traceparent"].removesuffix("01") + "00"
    for each in (unsampled, call):
        each.post()
    call.spans()
    assert (collector.spans(unsampled.trace_id), unsampled.summary()["trace_id"]) == ([], unsampled.trace_id)


def test_start_up_logs_its_phases(traced):
    lines = [line for line in records(traced) if line["logger"] == "impasto.startup"]
    assert [line["phase"] for line in lines if "phase" in line][:3] == ["importing", "loading", "warm-up"]
    (whole,) = [line for line in lines if line["message"].startswith("Start-up took")]
    assert list(whole["phases"]) == ["setup", "find_model", "start_workers"]
    assert sum(line["seconds"] for line in lines[1:4]) < whole["seconds"]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.slow
def test_a_drain_is_logged_and_a_silent_collector_holds_up_nothing(protocol, checkpoint, tmp_path):
    """The exporter would wait for an hour, which no limit of this test allows."""
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    env |= {"OTEL_BSP_SCHEDULE_DELAY": "1", "VLLM_LOGGING_LEVEL": "DEBUG"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ["--enforce-eager", "--shutdown-timeout=0", "--disable-log-stats", f"--log-file={tmp_path}/log"]
        flags += ["--uvicorn-log-level=info", "--disable-uvicorn-access-log"]
        flags += [f"--otlp-traces-endpoint=http://127.0.0.1:{silent.getsockname()[1]}"]
        with Server(checkpoint("qwen-image"), *flags, env=env) as server:
            server.http.get("/v1/models", headers={"X-Request-Id": "a b"})
            with silent.accept()[0]:
                assert server.generate(**SMALL).status_code == 200
                metrics = server.http.get("/metrics").text
                content = json.dumps(SMALL).encode()
                head = server.head(GENERATE, len(content), **{"X-Request-Id": "cut"})
                with server.paused(), server.connect(head + content) as client:
                    wait_until(server.open_requests)
                    server.process.terminate()
                    assert read_answer(client)[0] == 503
                    assert server.process.wait(15) == 0
    log = (tmp_path / "log").read_text()
    assert ("impasto:batch_size" in metrics, "vllm_omni:" in metrics) == (True, False)
    assert ("Application startup complete" in log, "HTTP/1.1" in log) == (True, False)
    expected = ["loading took", ' DEBUG ["a b"] Request', "Draining: 1 open", "Cutting off 1", " INFO [cut] Request"]
    expected += ["before the request finished", "did not take the last spans", "Stopped, "]
    places = [log.index(words) for words in expected]
    assert places == sorted(places)


@pytest.mark.slow
def test_the_log_level_holds_for_workers_too(checkpoint):
    with Server(checkpoint("qwen-image"), "--enforce-eager", "--log-level=WARNING") as server:
        server.generate(**SMALL, true_cfg_scale=1, negative_prompt="blur").raise_for_status()
        assert [line.split()[1] for line in server.log.splitlines()] == ["WARNING"]


@pytest.mark.slow
def test_a_start_that_fails_says_so_in_json():
    result = impasto("serve", "--port=0", "--otlp-traces-endpoint=:", env={"IMPASTO_LOG_FORMAT": "json"})
    line = json.loads(result.stderr)
    assert (result.returncode, line["level"]) == (1, "CRITICAL")
    assert "must be HOST:PORT or a URL" in line["message"]
