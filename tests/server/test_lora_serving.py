"""Lists of adapters, their listing, and slow reads, on real servers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.held_reads import held_read
from tests.support.loras import random_lora, save_lora, stock_with
from tests.support.requests import as_file, plain_request
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture, levels_apart

SETTINGS = dict(seed=1, num_inference_steps=2, height=64, width=96)
REQUEST = dict(SETTINGS, prompt="a cat")
FLAGS = ["--dtype", "float32", "--enforce-eager"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, stock):
    root = tmp_path_factory.mktemp("loras")
    for seed, name in enumerate(["dir/ink", "dir/styles/oil", "chalk", "merged"]):
        save_lora(random_lora(stock("flux2-klein").pipe, seed=seed), root / f"{name}.safetensors")
    return root


@pytest.fixture(scope="module")
def server(checkpoint, root):
    chalk = json.dumps({"name": "chalk", "path": str(root / "chalk.safetensors"), "pinned": True})
    flags = ["--lora-dir", root / "dir", "--lora-modules", chalk, f"alias={root}/dir/ink.safetensors", "--enable-lora"]
    flags += ["--lora-path", root / "merged.safetensors", "--lora-scale", 0, "--max-cpu-loras", 4, "--max-lora-rank", 8]
    with Server(checkpoint("flux2-klein"), *FLAGS, *flags, key="secret") as running:
        yield running


def picture(answer):
    return decode_picture(answer.raise_for_status().json()["data"][0]["b64_json"])


def test_a_list_gives_stocks_picture_on_every_picture_route(server, checkpoint, root):
    folder = checkpoint("flux2-klein")
    files = [(root / f"{name}.safetensors", scale, {}) for name, scale in [("dir/ink", 1), ("dir/styles/oil", -0.5)]]
    files.append((root / "chalk.safetensors", 0.75, {}))
    loras = ["ink", {"name": "styles/oil", "scale": -0.5}, {"name": "chalk", "scale": 0.75}]
    expected = stock_with(folder, REQUEST, *files)
    assert_same_picture(picture(server.generate(**REQUEST, lora=loras)), expected)
    assert levels_apart(picture(server.generate(**REQUEST, lora=loras[:2])), expected) > 5
    wait_until(lambda: "adapter 'ink' at 1 and 'styles/oil' at -0.5 and 'chalk' at 0.75" in server.log)
    chat = {"messages": [{"role": "user", "content": "a cat"}], **SETTINGS, "lora": loras}
    (part,) = server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    assert_same_picture(decode_picture(part["image_url"]["url"]), expected)

    pictures = plain_request("flux2-klein")["pictures"][:1]
    edited = stock_with(folder, REQUEST | {"pictures": pictures}, *files)
    for form in (loras, json.dumps(loras)):
        made = server.openai.images.edit(
            prompt="a cat", image=as_file(pictures[0]), extra_body=SETTINGS | {"lora": form}
        )
        assert_same_picture(decode_picture(made.data[0].b64_json), edited)


def test_the_listing_names_every_adapter_and_no_path(server, root):
    server.generate(**REQUEST, lora="alias").raise_for_status()
    wait_until(lambda: server.http.get("/v1/loras").json()["data"][0]["loaded"])
    answer = server.http.get("/v1/loras")
    cards = {card["id"]: card for card in answer.json()["data"]}
    assert [(name, card["source"], card["pinned"]) for name, card in cards.items()] == [
        ("chalk", "named", True),
        ("alias", "named", False),
        ("ink", "directory", False),
        ("styles/oil", "directory", False),
        ("merged", "merged", True),
    ]
    assert cards["ink"]["loaded"]
    assert cards["merged"]["scale"] == 0
    assert root.name not in answer.text
    assert server.http.get("/v1/loras", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert server.http.get("/openapi.json").json()["paths"]["/v1/loras"]["get"]["security"]
    assert server.generate(**REQUEST, lora=str(root / "merged.safetensors")).status_code == 400


def assert_a_held_read_stalls_nobody(server, folder):
    """`folder` is the server's --lora-dir. The slow adapter is a copy of `ink`."""
    (folder / "slow").mkdir()
    slow = shutil.copy(folder / "ink.safetensors", folder / "slow/a.safetensors")
    shutil.copy(slow, folder / "fresh.safetensors")
    try:
        expected = picture(server.generate(**REQUEST, lora="ink"))
        with ThreadPoolExecutor() as threads, held_read(slow) as until_held:
            waiting = threads.submit(server.generate, **REQUEST, lora="slow/a")
            until_held()
            with server.begin(**REQUEST, lora="slow/a"):  # whose client gives up
                wait_until(lambda: server.open_requests() == 2)
            wait_until(lambda: server.open_requests() == 1)
            assert levels_apart(picture(server.generate(**REQUEST)), expected) > 5
            for name in ("ink", "fresh"):
                assert_same_picture(picture(server.generate(**REQUEST, lora=name)), expected)
            assert not waiting.done()
        assert_same_picture(picture(waiting.result()), expected)
        assert not any(replica["restarts"] for replica in server.readiness()["replicas"])
    finally:
        shutil.rmtree(folder / "slow")
        (folder / "fresh.safetensors").unlink()


def test_a_held_read_stalls_nobody(server, root):
    assert_a_held_read_stalls_nobody(server, root / "dir")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-parallel-size 2 --max-num-seqs 1",
        "--elastic --num-replicas 2",
        "--encoder-devices 1 --decoder-devices 1 --max-num-seqs 1",
    ],
)
def test_a_held_read_stalls_nobody_on_several_workers(flags, checkpoint, root):
    with Server(checkpoint("flux2-klein"), *FLAGS, "--lora-dir", root / "dir", *flags.split()) as several:
        assert_a_held_read_stalls_nobody(several, root / "dir")


@pytest.mark.slow
def test_a_video_job_keeps_its_list_over_a_restart(checkpoint, stock, tmp_path):
    folder, request = checkpoint("wan21"), plain_request("wan21", num_inference_steps=2)
    a, b = (save_lora(random_lora(stock("wan21").pipe, seed=n), tmp_path / f"dir/{n}.safetensors") for n in (0, 1))
    flags = [*FLAGS, "--lora-dir", a.parent, "--video-store", tmp_path / "store"]
    with Server(folder, *flags) as first:
        for worker in first.workers():
            worker.suspend()  # so that the job cannot end here
        flattened = {"lora[][name]": ["0", "1"], "lora[][scale]": [2, -1]}
        job = first.http.post("/v1/videos", data=request | flattened).json()
        first.process.kill()  # its workers end with it
    with Server(folder, *flags) as second:
        wait_until(lambda: second.http.get(f"/v1/videos/{job['id']}").json()["status"] in ("completed", "failed"))
        clip = second.http.get(f"/v1/videos/{job['id']}/content").content
    assert_same_clip(clip, stock_with(folder, request, (a, 2.0, {}), (b, -1.0, {})), 16)
