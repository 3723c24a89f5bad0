"""`impasto batch --server`: against real servers, and against one that answers from a script."""

import asyncio
import base64
import json
import resource
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from impasto.batch.maker import StoppedError
from impasto.batch.remote import RemoteMaker
from impasto.batch.rows import Row
from impasto.cli.main import parse
from impasto.errors import ConfigError, GenerationError
from tests.batch.folders import files_in, manifest_of, write_rows
from tests.support.server import COMMAND, Server, impasto, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture

PNG = b"\x89PNG and so on"
PICTURE = (200, {}, {"data": [{"b64_json": base64.b64encode(PNG).decode(), "seed": 1}]})
HANG_UP = None
EXACT = ["--dtype=float32", "--enforce-eager"]


def refusal(status, retry_after=None, param=None):
    return status, {"Retry-After": retry_after} if retry_after else {}, {"error": {"message": "no", "param": param}}


@contextmanager
def scripted(answers, roots=("weights",)):
    """A server that gives these answers to generations in turn, and these roots for its model."""
    answers, roots = iter(answers), list(roots)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_card = self.path.startswith("/v1/models") and len(roots) > 1
            self.answer(200, {}, {"root": roots.pop(0) if is_card else roots[0]})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if answer := refusal(400) if "videos" in self.path else next(answers):
                self.answer(*answer)

        def answer(self, status, headers, body):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/"
        finally:
            server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    asked = []
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (seconds and asked.append(seconds)) or sleep(0))
    return asked


def make_one(url, retry_for=10):
    async def make():
        maker = RemoteMaker(url, "tiny", None, retry_for, print)
        await maker.connect()
        async with maker.running():
            return await maker.make(Row(1, "a", "a cat", 1, None, {}, {}))

    return asyncio.run(make())


def test_a_busy_or_absent_server_is_waited_for_as_long_as_it_asks(pauses):
    with scripted([refusal(429, "30"), refusal(429, "7"), refusal(503, "5"), HANG_UP, PICTURE]) as url:
        assert make_one(url).files == [(PNG, 1)]
    assert pauses == [30, 7, 5, 2]


@pytest.mark.parametrize(
    ("answers", "kind", "message"),
    [
        ([refusal(503, "5")] * 3, StoppedError, "still away after 10 s"),
        ([refusal(401)], StoppedError, "--api-key"),
        ([refusal(400, param="model")], StoppedError, "HTTP 400"),
        ([HANG_UP, PICTURE], StoppedError, "come back with another model"),
        ([refusal(400)], GenerationError, "HTTP 400"),
        ([refusal(500)], GenerationError, "HTTP 500"),
        ([(200, {}, "a login page")], GenerationError, "holds no PNG"),
    ],
)
def test_what_ends_the_run_and_what_fails_a_row(pauses, answers, kind, message):
    with scripted(answers, ["weights", "other weights"]) as url, pytest.raises(kind, match=message):
        make_one(url)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--server=http://127.0.0.1", "--usp=2", "--dtype=float32"], "--dtype, --ulysses-degree cannot apply"),
        (["--server=http://127.0.0.1", "--filter=a:b", "--embed-settings"], "--filter, --embed-settings cannot apply"),
        (["--api-key=secret"], "--api-key needs --server"),
        (["--concurrency=0"], "at least 1"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_name(flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.cli.batch.configure_logging", lambda level: None)  # which is for a whole process
    args = parse(["batch", "demo", "rows.csv", "-o", str(tmp_path), *flags])
    with pytest.raises(ConfigError, match=message):
        args.run(args)


@pytest.mark.slow
def test_a_server_with_a_key_and_a_short_queue_makes_stock_pictures(checkpoint, stock, tmp_path):
    Image.new("RGB", (48, 32), "red").save(tmp_path / "red.png")
    rows = [dict(id=index, prompt="a cat", seed=index) for index in range(5)]
    rows += [
        dict(id="two", prompt="a", n=2, image="red.png"),
        *(dict(prompt="a", **{name: 1}) for name in ("stream", "style")),
    ]
    source = write_rows(tmp_path / "rows.jsonl", *rows)
    flags = ["--served-model-name=org/tiny", "--max-queued-requests=2", *EXACT]
    with Server(checkpoint("qwen-image"), *flags, key="secret") as server:
        words = [source, "-o", tmp_path / "out", "--server", server.url, "--size=48x32", "--steps=2"]
        assert "pass --api-key" in impasto("batch", "org/tiny", *words, "--api-key=wrong").stderr
        assert "'other' is not served" in impasto("batch", "other", *words, "--api-key=secret").stderr
        result = impasto("batch", "org/tiny", *words, env={"IMPASTO_API_KEY": "secret", "OPENAI_API_KEY": "wrong"})
        assert (result.returncode, result.stdout) == (1, "6 made, 0 already done, 2 failed\n"), result.stderr
        assert "'stream' is not a supported setting" in result.stderr
        again = impasto("batch", "org/tiny", *words, env={"IMPASTO_API_KEY": "", "OPENAI_API_KEY": "secret"})
        assert again.stdout == "0 made, 6 already done, 2 failed\n"
    assert "cannot reach" in impasto("batch", "org/tiny", *words).stderr
    files = files_in(tmp_path / "out")
    expected = stock("qwen-image").pixels(prompt="a cat", seed=4, num_inference_steps=2, width=48, height=32)
    assert_same_picture(decode_picture(files["4.png"]), expected)
    assert {"two_0.png", "two_1.png"} <= files.keys()


@pytest.mark.slow
def test_clips_outlast_a_server_that_is_killed_and_started_again(checkpoint, stock, tmp_path):
    clip = dict(prompt="a cat", seed=3, height=32, width=48, num_frames=9, num_inference_steps=3)
    source = write_rows(tmp_path / "rows.jsonl", clip | {"n": 2}, clip)
    flags = [checkpoint("wan21"), "--served-model-name=wan", *EXACT]
    with Server(*flags) as first, first.paused():
        command = [*COMMAND, "batch", "wan", source, "-o", tmp_path / "out", "--server", first.url]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: first.open_requests() == 2)
        first.process.kill()
    second = subprocess.Popen([*COMMAND, "serve", *flags, f"--port={first.port}"])
    try:
        summary, said = process.communicate()
    finally:
        process.kill()
        second.terminate()
        second.wait()
    assert (process.returncode, summary) == (0, "2 made, 0 already done, 0 failed\n"), said
    assert "Waiting for the server" in said
    assert [item["seed"] for item in manifest_of(tmp_path / "out")] == [3, 4, 3]
    assert_same_clip(files_in(tmp_path / "out")["00001_1.mp4"], stock("wan21").pixels(**clip | {"seed": 4}), 16)


@pytest.mark.slow
def test_a_write_that_the_system_cuts_short_leaves_no_half_file(tmp_path):
    large = PNG + bytes(2**21)
    answer = (200, {}, {"data": [{"b64_json": base64.b64encode(large).decode(), "seed": 1}]})
    source = write_rows(tmp_path / "rows.jsonl", dict(prompt="a"), dict(prompt="b"))
    with scripted([PICTURE, answer, answer]) as url:
        words = ["batch", "tiny", source, "-o", tmp_path / "out", "--server", url, "--concurrency=1"]
        cut = impasto(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))
        assert (cut.returncode, cut.stdout) == (1, "1 made, 0 already done, 0 failed, 1 left\n")
        assert "cannot write to" in cut.stderr
        assert "00002.png" not in files_in(tmp_path / "out")
        assert impasto(*words).stdout == "1 made, 1 already done, 0 failed\n"
    assert files_in(tmp_path / "out")["00002.png"] == large
