"""`impasto bench`, against our server and against a mock of vLLM-Omni's other routes."""

import base64
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from PIL import Image

from impasto.bench.sweep import plan_point
from impasto.bench.sweep_report import table
from impasto.bench.workload import _read
from impasto.cli.engine_flags import engine_settings
from impasto.cli.layout_words import read_layout
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support.selection import slow
from tests.support.server import COMMAND, impasto, is_gone, wait_until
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


@pytest.mark.parametrize("backend", [[], slow(["--backend", "openai"])])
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


@pytest.mark.slow
def test_a_trace_is_sent_on_its_schedule(mock, tmp_path):
    (tmp_path / "trace").write_text(
        '{"prompt": "a", "timestamp": 10}\n{"prompt": "b", "timestamp": 10.5, "slo_ms": 1e-6}'
    )
    words = ["--dataset=trace", "--dataset-path", tmp_path / "trace", "--slo", "--slo-scale=1e6"]
    _, figures = bench(mock.server_port, tmp_path, *words)
    assert figures["duration"] >= 0.5
    assert (figures["completed_requests"], figures["slo_met_success"]) == (2, 1)


@pytest.mark.parametrize(("flags", "urgency"), [([], {"slo_ms": 9e5, "priority": -1}), (["--no-send-urgency"], {})])
@pytest.mark.slow
def test_a_traces_urgency_reaches_the_server_unless_it_is_withheld(flags, urgency, mock, tmp_path):
    (tmp_path / "trace").write_text('{"prompt": "a", "slo_ms": 9e5, "priority": -1}')
    words = ["--dataset=trace", "--dataset-path", tmp_path / "trace", "--slo", "--warmup-requests=0", *flags]
    _, figures = bench(mock.server_port, tmp_path, *words)
    (sent,) = [json.loads(body)["extra_body"] for method, _, body, _ in mock.seen if method == "POST"]
    assert (sent, figures["slo_met_success"]) == ({"num_inference_steps": 50} | urgency, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "met"), [(900, 2), (1e-9, 0)])
def test_a_deadline_is_sent_and_counted_against(seconds, met, mock, tmp_path):
    _, figures = bench(mock.server_port, tmp_path, f"--deadline={seconds}", "--num-prompts=2", "--warmup-requests=0")
    sent = [json.loads(body)["extra_body"]["slo_ms"] for method, _, body, _ in mock.seen if method == "POST"]
    assert (sent, figures["slo_met_success"]) == ([1000 * seconds] * 2, met)


def test_a_sweep_sends_no_urgency_to_a_server_that_would_refuse_it():
    points = [plan_point("base", {"scheduling_policy": policy}) for policy in (None, "fifo", "fcfs")]
    assert [point.takes_urgency for point in points] == [True, False, False]


def test_a_sweeps_table_shows_the_deadlines_met_when_they_were_counted():
    lost = dict(layout="tp=2", num_replicas=1, num_devices=2)
    ran = lost | dict.fromkeys(KEYS, 1)
    lines = table([ran | {"slo_attainment_rate": 0.75}, lost]).splitlines()
    assert [line.split()[-1] for line in lines] == ["met", "75%", "-"]
    assert "SLO" not in table([ran, lost])


@pytest.mark.slow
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
@pytest.mark.slow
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


@pytest.mark.slow
def test_a_sweep_measures_each_layout_and_outlives_one_that_fails(tmp_path):
    layouts = ["--layout=base", "--layout=tp=64", "--layout=num_replicas=2"]
    load = ["--num-prompts=8", "--num-inference-steps=2", "--output-file=rows.json"]
    result = impasto("bench", "sweep", *layouts, *load, "--enforce-eager", env={"IMPASTO_API_KEY": "k"}, cwd=tmp_path)
    one, failed, two = json.loads((tmp_path / "rows.json").read_text())
    assert result.stderr.endswith("impasto: 1 of 3 runs had failures\n")
    assert "attention heads" in failed["error"]
    assert [(row["num_replicas"], row["completed_requests"]) for row in (one, two)] == [(1, 8), (2, 8)]
    speed = two["throughput_qps"]
    expected = ["num_replicas=2", "2", "2", f"{speed:.3f}", f"{speed / one['throughput_qps']:.2f}x"]
    assert result.stdout.splitlines()[3].split()[:5] == expected
    with Image.open(tmp_path / "sweep.png") as plot:
        assert (200, 72, 43, 255) in [colour for _, colour in plot.getcolors(2**16)]  # of the bars


@pytest.mark.slow
def test_a_terminated_sweep_stops_its_server(tmp_path):
    with subprocess.Popen([*COMMAND, "bench", "sweep", "--replicas=1,2"], cwd=tmp_path) as sweep:

        def started():
            children = psutil.Process(sweep.pid).children(recursive=True)
            return len(children) > 1 and children

        try:
            processes = wait_until(started, 200)
        finally:
            sweep.terminate()
    wait_until(lambda: all(map(is_gone, processes)))


def test_a_point_takes_the_devices_that_it_needs_from_the_guides_file(tmp_path):
    (path := tmp_path / "stages.yaml").write_text(
        "stages: [{stage_id: 0, stage_type: diffusion, runtime: {devices: '7,6,5,4,3,2,1,0', num_replicas: 4},"
        " engine_args: {model: demo, parallel_config: {world_size: 2}}}]"
    )
    point = plan_point("base", {"stage_configs_path": path, "num_replicas": "2"})
    assert (point.replicas, point.devices, point.words[-1]) == (2, 4, "--devices=7,6,5,4")
    with pytest.raises(ConfigError, match="devices lists 8"):
        plan_point("base", {"stage_configs_path": path, "num_replicas": "5"})


def test_a_point_keeps_its_lists_and_leaves_a_pool_its_devices():
    layout = read_layout("encoder-devices=0,1,tp=2")
    point = plan_point("pooled", layout | dict(devices="0,1,2,3,4", lora_path=["a b", "c"]))
    config = build_config(**engine_settings(parse(["serve", *point.words])))
    assert (point.devices, config.devices, config.encoder_devices) == (4, (2, 3), (0, 1))
    assert [Path(path).name for path in config.lora_path] == ["a b", "c"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "say what to sweep"),
        slow(["--replicas=1,0"], "--replicas must be counts"),
        (["--layout=base", "--layout=ulysses_degre=2"], "did you mean 'ulysses-degree'"),
        slow(["--layout=base", "--layout=tp=two"], "tp=two: tensor_parallel_size"),
        slow(["--replicas=1", "--plot=plot.txt"], "--plot must end in"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_server_starts(words, message):
    (line,) = impasto("bench", "sweep", *words).stderr.splitlines()
    assert message in line
