"""Encoders and decoders in processes of their own, behind a real server."""

from contextlib import closing

import psutil
import pytest

from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.request import Request
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.faults import Faults
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_picture, decode_picture

SETTINGS = dict(negative_prompt="blurry", true_cfg_scale=3.0, width=64, height=48, num_inference_steps=3)
STAGE_FILE = """
stages:
  - stage_id: 0
    devices: "0"
    encoder_devices: "1"
    decoder_devices: "2"
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def pooled(checkpoint, faults, tmp_path_factory):
    stage_file = tmp_path_factory.mktemp("stages") / "pools.yaml"
    stage_file.write_text(STAGE_FILE)
    flags = ("--dtype=float32", "--enforce-eager", f"--stage-configs-path={stage_file}")
    with Server(checkpoint("qwen-image"), *flags, env=faults.env, key="key") as server:
        yield server


def pool_worker(server, stage):
    (worker,) = [each for each in server.http.get("/admin/replicas").json()["pool_workers"] if stage in each["stages"]]
    return worker


def assert_is_stock(server, stock, seed):
    response = server.generate(prompt="a cat", seed=seed, **SETTINGS)
    assert response.status_code == 200, response.text
    expected = stock("qwen-image").pixels("a cat", seed, **SETTINGS)
    assert_same_picture(decode_picture(response.json()["data"][0]["b64_json"]), expected)


def test_a_stage_file_places_three_processes_that_give_stocks_picture(pooled, stock):
    assert_is_stock(pooled, stock, seed=0)
    assert len(pooled.workers()) == 3
    described = [(each["device"], each["stages"], each["state"]) for each in pooled.readiness()["pool_workers"]]
    assert described == [(1, ["encode"], "ready"), (2, ["decode"], "ready")]


@pytest.mark.parametrize("stage", ["encode", "decode"])
def test_a_worker_that_dies_at_its_work_is_restarted_and_the_request_answered(stage, pooled, faults, stock):
    before = pool_worker(pooled, stage)
    replicas = pooled.readiness()["replicas"]
    faults.arm("exit", at=stage, times=1)
    assert_is_stock(pooled, stock, seed=1)
    assert not faults.armed
    assert pool_worker(pooled, stage)["restarts"] == before["restarts"] + 1
    assert pooled.readiness()["replicas"][0]["restarts"] == replicas[0]["restarts"]


def test_a_restarted_replica_warms_up_without_an_encoder_of_its_own(pooled, stock):
    (before,) = pooled.http.get("/admin/replicas").json()["replicas"]
    psutil.Process(*before["pids"]).kill()
    wait_until(lambda: pooled.readiness()["replicas"][0]["restarts"] > before["restarts"])
    assert_is_stock(pooled, stock, seed=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", MATRIX | NATIVE)
def test_every_family_gives_the_same_through_a_pool_of_both_stages(family, checkpoint):
    settings = plain_request(family)
    (expected,) = Rank(checkpoint(family)).outputs([settings])
    inputs = {name: settings.pop(name) for name in ("prompt", "seed", "pictures", "mask", "voices") if name in settings}
    flags = dict(dtype="float32", enforce_eager=True, encoder_devices="1", decoder_devices="1")
    with closing(Engine(build_config(model=checkpoint(family), **flags))) as engine:
        engine.started.result()
        previews = []
        request = Request(settings=settings, previews=1, **inputs)
        (output,) = engine.submit(request, on_preview=lambda *each: previews.append(each)).result(180).outputs
    assert_same_picture(output.data, expected.data)
    assert output.revised_prompt == expected.revised_prompt
    assert (output.sound is None) == (expected.sound is None)
    assert len(previews) == 1
