"""The command, and the life of its processes."""

import os
import pty
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.faults import Faults
from tests.support.fork_server import FORK_SERVER
from tests.support.selection import slow
from tests.support.server import COMMAND, Server, impasto, is_gone, wait_until
from tests.support.stage_files import FOUR_SINGLES
from tests.support.stock import assert_same_picture, decode_picture


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert all(command in result.stdout for command in ("serve", "generate", "models", "bench"))
    assert "impasto.cli.main" in imported
    assert not imported & {"torch", "diffusers", "transformers", "fastapi", "huggingface_hub", "numpy"}


def test_models_lists_the_cards():
    rows = [line.split() for line in impasto("models").stdout.splitlines()]
    assert ["Tongyi-MAI/Z-Image-Turbo", "Z-Image", "1024x1024", "8", "off"] in rows
    assert rows[1][:2] == ["demo", "Qwen-Image"]
    assert ["Sana", "NVIDIA", "SanaPipeline"] in rows


def test_generate_shows_progress_and_writes_stock_pictures(checkpoint, stock, tmp_path):
    terminal, child = pty.openpty()
    words = [
        checkpoint("qwen-image"),
        "--steps",
        "3",
        "a cat",
        "--size=64x48",
        "--seed=2",
        "-n",
        "2",
        "-o",
        tmp_path / "cat.png",
    ]
    flags = ["--negative_prompt", "a_dog", "--cfg-scale=2", "--dtype=float32", "--enforce_eager"]
    process = subprocess.Popen(
        FORK_SERVER.wrap([*COMMAND, "generate", *words, *flags]),
        stdout=child,
        stderr=child,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(child)
    shown = b""
    with suppress(OSError):  # how a terminal says that it has closed
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    assert process.wait() == 0
    assert b"6/6" in shown
    assert b"cat_1.png  64x48  seed 3" in shown
    expected = stock("qwen-image").pixels(
        "a cat", 3, negative_prompt="a_dog", true_cfg_scale=2, num_inference_steps=3, width=64, height=48
    )
    assert_same_picture(decode_picture((tmp_path / "cat_1.png").read_bytes()), expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve", "--num-replica", "2"], "--num-replica is not a supported flag (did you mean '--num-replicas'?)"),
        slow(["serve", "--usp", "two"], "ulysses_degree: Input should be a valid integer"),
        slow(["serve", "--dtype", "int4"], "dtype"),
        slow(["serve", "--revision", "main", "--port=0"], "revision applies to a hub id"),
        slow(["serve", "--port=0", "--default-sampling-params", '{"0": {"steps": 3}}'], "default_sampling_params"),
        slow(["generate", "a cat", "--size", "8x8"], "must be at least 16"),
        (["generate", "a cat", "-o", "cat.txt"], "must end in .png or"),
        slow(["generate", "a cat", "-o", "absent/cat.png"], "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(words, message, tmp_path):
    result = impasto(*words, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_the_guides_four_replicas_serve_and_die_with_the_server(checkpoint, stock, tmp_path):
    (tmp_path / "stages.yaml").write_text(FOUR_SINGLES)
    flags = ["--omni", "--stage-configs-path", tmp_path / "stages.yaml", "--dtype=float32", "--enforce-eager"]
    defaults = '{"0": {"num_inference_steps": 2, "height": 32, "width": 48, "seed": 6}}'
    scratch = {"TMPDIR": tempfile.mkdtemp(dir=tmp_path)}
    faults = Faults(tmp_path / "faults")
    faults.arm("wait", at="start")
    with Server(
        checkpoint("z-image"), *flags, "--default-sampling-params", defaults, env=scratch | faults.env, wait=False
    ) as server:
        assert wait_until(server.health) == 503
        assert server.generate(prompt="too early").status_code == 503
        faults.clear()
        server.wait_until_healthy()
        expected = stock("z-image").pixels("a cat", 6, num_inference_steps=2, height=32, width=48)
        for _ in range(4):
            assert_same_picture(
                decode_picture(server.openai.images.generate(prompt="a cat").data[0].b64_json), expected
            )
        assert "must be a multiple of 16, such as 48 or 64" in server.generate(prompt="a", size="50x48").text
        workers = server.workers()
        assert len(workers) == 4
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)))
    wait_until(lambda: not list(Path(scratch["TMPDIR"]).glob("impasto-*")))


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 503), (signal.SIGTERM, 200)])
def test_stopping_the_server_answers_what_is_open(stop, status, tmp_path):
    faults = Faults(tmp_path)
    faults.arm("wait", at=2)
    with Server(env=faults.env) as server, ThreadPoolExecutor() as pool:
        (worker,) = server.workers()
        response = pool.submit(server.generate, prompt="a red circle", num_inference_steps=4)
        wait_until(lambda: server.readiness()["running"])
        server.process.send_signal(stop)
        if stop == signal.SIGTERM:  # which waits for the request
            wait_until(lambda: server.health() == 503)
            faults.clear()
        assert response.result().status_code == status
        assert server.process.wait(120) == 0
        assert is_gone(worker)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_with_no_compiler_the_server_warns_and_runs_eagerly(checkpoint, stock, tmp_path):
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with Server(checkpoint("z-image"), "--dtype=float32", env=environment, cold=True) as server:
        assert server.log.count("Cannot compile, so running eagerly") == 1
        assert "float32, eager" in server.log
        answer = server.generate(prompt="a cat", size="32x32", num_inference_steps=2, seed=1).json()["data"][0]
    expected = stock("z-image").pixels("a cat", 1, num_inference_steps=2, height=32, width=32)
    assert_same_picture(decode_picture(answer["b64_json"]), expected)


@pytest.mark.parametrize("model", ["demo", "Qwen/Qwen-Image"])
def test_a_model_is_not_taken_for_a_forgotten_prompt(model, tmp_path):
    assert "the prompt is missing" in impasto("generate", model, cwd=tmp_path).stderr
