"""`impasto bench`, against our server and against a mock of vLLM-Omni's other routes."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from impasto.bench.workload import _read
from impasto.errors import ConfigError
from tests.support.server import impasto
from tests.support.stock import decode_picture

KEYS = {
    *("duration", "completed_requests", "failed_requests", "throughput_qps", "model", "dataset", "task", "endpoint"),
    *(f"latency_{name}" for name in ("mean", "median", "p50", "p95", "p99")),
    *(f"peak_memory_mb_{name}" for name in ("max", "mean", "median")),
    *(f"stage_durations_{name}" for name in ("mean", "p50", "p99")),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, body, time.monotonic()))
        if self.command == "POST":
            self.server.barrier.wait(30)
        picture = base64.b64encode(b"picture").decode()
        answer = {
            "data": [{"id": "mock", "b64_json": picture}],
            "choices": [{"message": {"content": [{"image_url": {"url": f"data:image/png;base64,{picture}"}}]}}],
            "id": "job",
            "status": "queued" if self.command == "POST" else "completed",
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_DELETE = do_POST

    def log_message(self, *args):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def mock():
    with Mock(("127.0.0.1", 0), Handler) as server:
        server.seen, server.barrier = [], threading.Barrier(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def bench(port, tmp_path, *words):
    result = impasto("bench", "--base-url", f"http://127.0.0.1:{port}", "--output-file", tmp_path / "out.json", *words)
    assert "Traceback" not in result.stderr
    return result, json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize("backend", [[], ["--backend", "openai"]])
def test_the_guides_command(backend, server, tmp_path):
    guide = "--model tiny --task t2i --dataset random --num-prompts 8 --request-rate inf --num-inference-steps 2"
    more = ["--width", "64", "--height", "48", "--slo", "--slo-scale", "1e6", "--save-dir", tmp_path / "kept"]
    result, figures = bench(server.port, tmp_path, *guide.split(), *more, *backend)
    assert result.returncode == 0
    assert figures.keys() >= KEYS
    assert (figures["completed_requests"], figures["failed_requests"], figures["slo_attainment_rate"]) == (8, 0, 1.0)
    assert figures["throughput_qps"] == pytest.approx(8 / figures["duration"])
    assert 0 < figures["stage_durations_mean"]["denoise"] < figures["latency_mean"] <= figures["duration"]
    assert [decode_picture(path.read_bytes()).shape for path in (tmp_path / "kept").iterdir()] == [(48, 64, 3)] * 8


def test_failures_are_counted_and_shown(server, tmp_path):
    (tmp_path / "prompts").write_text('a cat\r\n\r\n{"prompt": "too small", "width": 8}\r\n', "utf-8-sig")
    words = ["--dataset=custom", "--dataset-path", tmp_path / "prompts", "--num-prompts=4", "--num-inference-steps=2"]
    result, figures = bench(server.port, tmp_path, *words, "--width=32", "--height=32")
    assert (result.returncode, figures["completed_requests"], figures["failed_requests"]) == (1, 2, 2)
    assert "width must be at least 16" in result.stderr


def test_an_infinite_rate_sends_everything_at_once(mock, tmp_path):
    mock.barrier = threading.Barrier(120)  # no request is answered until all have arrived
    _, figures = bench(mock.server_port, tmp_path, "--num-prompts=120", "--request-rate=inf", "--warmup-requests=0")
    assert (figures["completed_requests"], figures["model"]) == (120, "mock")


def test_a_trace_is_sent_on_its_schedule(mock, tmp_path):
    (tmp_path / "trace").write_text(
        '{"prompt": "a", "timestamp": 10}\n{"prompt": "b", "timestamp": 10.5, "slo_ms": 1e-6}'
    )
    words = ["--dataset=trace", "--dataset-path", tmp_path / "trace", "--slo", "--slo-scale=1e6"]
    _, figures = bench(mock.server_port, tmp_path, *words)
    assert figures["duration"] >= 0.5
    assert (figures["completed_requests"], figures["slo_met_success"]) == (2, 1)


def test_shapes_are_drawn_by_weight(mock, tmp_path):
    shapes = json.dumps([{"width": 32, "weight": 9}, {"width": 64, "num_inference_steps": 7, "weight": 1}])
    bench(mock.server_port, tmp_path, "--num-prompts=60", "--warmup-requests=0", "--random-request-config", shapes)
    sent = [json.loads(body)["extra_body"] for method, _, body, _ in mock.seen if method == "POST"]
    rare = sent.count({"width": 64, "num_inference_steps": 7})
    assert 0 < rare < 15
    assert sent.count({"width": 32, "num_inference_steps": 50}) == 60 - rare


@pytest.mark.parametrize(
    ("task", "calls", "sent"),
    [
        ("i2i", ["POST /v1/images/edits"], b'name="image"'),
        (
            "t2v",
            ["POST /v1/videos", "GET /v1/videos/job", "GET /v1/videos/job/content", "DELETE /v1/videos/job"],
            b"steps=50",
        ),
    ],
)
def test_edit_and_video_tasks_use_their_routes(task, calls, sent, mock, tmp_path):
    _, figures = bench(mock.server_port, tmp_path, "--task", task, "--num-prompts=1", "--warmup-requests=0")
    assert [f"{method} {path}" for method, path, *_ in mock.seen[1:]] == calls
    assert sent in mock.seen[1][2]
    assert figures["completed_requests"] == 1


def test_no_server_gets_one_line(mock):
    mock.shutdown()
    mock.server_close()
    result = impasto("bench", "--host=127.0.0.1", "--port", mock.server_port)
    assert result.stderr.startswith("impasto: no server answers at")


def test_a_dataset_is_read_as_what_it_is_or_refused(tmp_path):
    def prompts(name, text):
        (path := tmp_path / name).write_text(text)
        return [sample.prompt for sample in _read(path)]

    assert prompts("a.json", '[\n {"prompt": "a"},\n "b"\n]') == prompts("a.txt", "a\r\n\r\nb") == ["a", "b"]
    for name, text, message in [
        ("a.jsonl", '# note\n{"prompt": "a"}', "line 1"),
        ("a.jsonl", '{"prompt": "a", "timestamp": NaN}', "timestamp"),
        ("a.csv", "prompt\na", "is a table"),
    ]:
        with pytest.raises(ConfigError, match=message):
            prompts(name, text)
