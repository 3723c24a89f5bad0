"""`impasto batch` with a model of its own, in real processes."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from tests.batch.folders import files_in, manifest_of, write_rows
from tests.support.fork_server import FORK_SERVER
from tests.support.loras import random_lora, save_lora
from tests.support.recipes import section
from tests.support.server import COMMAND, Server, impasto, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture

pytestmark = pytest.mark.slow

EXACT = ["--dtype=float32", "--enforce-eager"]


def test_the_pages_recipe_runs_as_written(tmp_path):
    page = section("recipes.md", "Run a file of prompts")
    for name, content in re.findall(r"`([\w.]+)`:\n\n```(?:csv|json)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content)
    commands = re.findall(r"^impasto (batch demo .*?) +# (.*)$", page, re.MULTILINE)
    assert len(commands) == 4
    with Server("demo") as server:
        for command, summary in commands:
            result = impasto(*shlex.split(command.replace("http://127.0.0.1:8000", server.url)), cwd=tmp_path)
            assert (result.returncode, result.stdout.strip()) == (0, summary), result.stderr
    listed = re.search(r"`out/manifest.csv`:\n\n```csv\n(.*?)```", page, re.DOTALL)[1]
    assert (tmp_path / "out/manifest.csv").read_text("utf-8-sig") == listed
    for item in manifest_of(tmp_path / "out"):
        own, served = (decode_picture((tmp_path / name / item["file"]).read_bytes()) for name in ("out", "served"))
        assert_same_picture(own, served)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_ended_and_taken_up_gives_the_files_of_a_whole_one(tmp_path, ending):
    (source := tmp_path / "rows.txt").write_text("".join(f"a red circle {index}\n" for index in range(40)))
    words = ["batch", "demo", source, "--steps=3", "--size=64x64", "--enforce-eager", "-o"]
    assert impasto(*words, tmp_path / "whole").returncode == 0
    out = tmp_path / "out"
    process = subprocess.Popen(FORK_SERVER.wrap([*COMMAND, *map(str, words), out]), stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: any(out.glob("*.png")))
        process.send_signal(signal.SIGSTOP)  # so that it is still at work however slow this machine is
        assert "another batch is writing" in impasto(*words, out).stderr
        process.send_signal(ending)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
    finally:
        process.kill()
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)
    kept = {path: path.stat().st_ino for path in out.glob("*.png")}
    if ending == signal.SIGINT:
        assert sum(item["status"] == "done" for item in manifest_of(out)) == len(kept)
    assert len(kept) < 40
    assert impasto(*words, out).stdout == f"{40 - len(kept)} made, {len(kept)} already done, 0 failed\n"
    assert files_in(out) == files_in(tmp_path / "whole")
    assert kept == {path: path.stat().st_ino for path in kept}


def test_rows_are_stock_pictures_and_bad_ones_stop_no_other(checkpoint, stock, tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (48, 32), "red").save(tmp_path / "in/red.png")
    (tmp_path / "in/broken.png").write_text("no picture")
    (tmp_path / "in/rows.csv").write_text(
        "id;prompt;seed;steps;n;image;cfg scale\n"
        "a;a cat;1;;2\nb;a dog;2;3\nc;a cat;;many\nd;a cat;;;;absent.png\ne;a cat;;;;broken.png\nf;a cat;;;;red.png;1,0"
    )
    words = ["batch", checkpoint("qwen-image"), "in/rows.csv", "-o", "out", "--size=48x32", "--steps=2", *EXACT]
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    command = FORK_SERVER.wrap([*COMMAND, *map(str, words)])
    with subprocess.Popen(command, cwd=tmp_path, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(reader, "rb", buffering=0) as screen, suppress(OSError):
            while piece := screen.read(4096):
                shown += piece
    assert process.returncode == 1
    assert b"4/4" in shown
    assert re.findall(rb"rows.csv, line (\d)", shown) == [b"4", b"5", b"6"]
    files = files_in(tmp_path / "out")
    assert sorted(files) == ["a_0.png", "a_1.png", "b.png", "f.png", "manifest.csv", "manifest.jsonl"]
    for name, prompt, seed, steps in [("a_1.png", "a cat", 2, 2), ("b.png", "a dog", 2, 3)]:
        expected = stock("qwen-image").pixels(prompt=prompt, seed=seed, num_inference_steps=steps, width=48, height=32)
        assert_same_picture(decode_picture(files[name]), expected)


def test_other_weights_flags_or_adapters_make_a_row_again_and_other_devices_do_not(checkpoint, stock, tmp_path):
    model = shutil.copytree(checkpoint("qwen-image"), tmp_path / "model")
    save_lora(random_lora(stock("qwen-image").pipe), tmp_path / "ink.safetensors")
    rows = [dict(id="plain", prompt="a cat"), dict(id="inked", prompt="a cat", lora="ink.safetensors:0.8")]
    source = write_rows(tmp_path / "rows.jsonl", *rows)

    def made(model, *flags):
        result = impasto("batch", model, source, "-o", tmp_path / "out", "--size=32x32", "--steps=2", *EXACT, *flags)
        assert result.returncode == 0, result.stderr
        return int(result.stdout.split()[0])

    assert made(model) == 2
    # No worker could start in this time, so none is.
    assert made(checkpoint("qwen-image"), "--num-replicas=2", "--startup-timeout=0.001") == 0
    save_lora(random_lora(stock("qwen-image").pipe, seed=1), tmp_path / "ink.safetensors")
    assert made(model) == 1
    with next((model / "transformer").glob("*.safetensors")).open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(bytes(4))
    assert made(model) == 2
    assert made(model, "--vae-use-tiling") == 2


def test_a_model_that_cannot_start_ends_the_run_and_fails_no_row(tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", dict(prompt="a"), dict(prompt="b"))
    result = impasto("batch", "demo", source, "-o", tmp_path / "out", "--startup-timeout=0.001")
    assert (result.returncode, result.stdout) == (1, "0 made, 0 already done, 0 failed, 2 left\n")
    assert "Traceback" not in result.stderr


def test_clips_and_layers(checkpoint, stock, tmp_path):
    clip = dict(prompt="a cat", seed=3, height=32, width=48, num_frames=9, num_inference_steps=3)
    source = write_rows(tmp_path / "clips.jsonl", clip)
    assert impasto("batch", checkpoint("wan21"), source, "-o", tmp_path / "clips", *EXACT).returncode == 0
    assert_same_clip((tmp_path / "clips/00001.mp4").read_bytes(), stock("wan21").pixels(**clip), 16)

    Image.new("RGBA", (32, 32), "red").save(tmp_path / "red.png")
    source = write_rows(tmp_path / "layers.jsonl", dict(id="a", prompt="a", image="red.png", layers=2, size="32x32"))
    words = ["batch", checkpoint("qwen-layered"), source, "-o", tmp_path / "layers", "--steps=2", *EXACT]
    assert [impasto(*words).stdout[:6] for _ in range(2)] == ["1 made", "0 made"]
    assert [item["file"] for item in manifest_of(tmp_path / "layers")] == ["a_0.png", "a_1.png"]


def test_filters_see_each_row_and_a_file_holds_its_settings(tmp_path):
    (tmp_path / "house.py").write_text(
        "from dataclasses import replace\n"
        "from impasto.errors import RefusedError\n"
        "from impasto.filters import Picture, Prompt\n"
        "def rules(item):\n"
        "    if isinstance(item, Prompt) and 'dog' in item.texts['prompt']:\n"
        "        raise RefusedError('no dogs')\n"
        "    if isinstance(item, Picture):\n"
        "        return replace(item, pixels=item.pixels * 0)\n"
    )
    (tmp_path / "rows.txt").write_text("a dog\na tabby cat\n")
    words = ["batch", "demo", "rows.txt", "-o", "out", "--steps=2", "--filter=house:rules", "--enforce-eager"]
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = impasto(*words, cwd=tmp_path, env={"PYTHONPATH": search_path})
    assert "rows.txt, line 1: no dogs" in result.stderr
    file = (tmp_path / "out/00002.png").read_bytes()
    assert b"a tabby cat" in file
    assert not np.any(decode_picture(file))
