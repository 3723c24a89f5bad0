"""The real command on a real Ray cluster, whose nodes share this machine's loopback."""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.support.faults import Faults
from tests.support.mock_hub import MockHub
from tests.support.server import Server, impasto, is_gone, wait_until
from tests.support.stock import assert_same_picture, decode_picture
from tests.support.traces import marks_of, read_trace

pytestmark = pytest.mark.slow

RAY = ("--distributed-executor-backend", "ray")
SETTINGS = dict(negative_prompt="blurry", true_cfg_scale=3.0, width=64, height=48)
WORKER, ACTOR = "impasto.worker", "RankActor"
LEAVES_MID_REQUEST = """
import sys, threading, time
from contextlib import suppress
from impasto import ImpastoError, Omni

def work():
    with suppress(ImpastoError):
        while True:
            omni.generate("a cat", width=64, height=64, num_inference_steps=200)

omni = Omni(sys.argv[1], distributed_executor_backend="ray", ray_address=sys.argv[2], enforce_eager=True)
print("Ray is imported:", "ray" in sys.modules)
omni.generate("a cat", width=32, height=32, num_inference_steps=2)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
"""


def serve(cluster, model, *flags, wait=True, env=None):
    flags = (*RAY, "--ray-address", cluster.address, "--enforce-eager", "--api-key", "key", *flags)
    server = Server(model, *flags, env=cluster.env | (env or {}), wait=wait)
    server.http.headers["Authorization"] = "Bearer key"
    return server


def picture(server, seed, steps):
    response = server.generate(prompt="a cat", seed=seed, num_inference_steps=steps, **SETTINGS)
    assert response.status_code == 200, response.text
    return decode_picture(response.json()["data"][0]["b64_json"])


def expected(stock, seed, steps):
    return stock("qwen-image").pixels("a cat", seed, num_inference_steps=steps, **SETTINGS)


def replicas(server):
    return server.http.get("/admin/replicas").json()["replicas"]


def test_a_replica_across_two_nodes_is_stock_and_ends_with_its_driver(cluster, checkpoint, stock, tmp_path):
    hub = MockHub({"acme/painter": {"main": checkpoint("qwen-image")}})
    nodes = [cluster.add_node(env=hub.environment(tmp_path / name)) for name in "ab"]
    flags = ("--ring-degree", 2, "--vae-patch-parallel-size", 2)
    with closing(hub), serve(cluster, "acme/painter", *flags, env=hub.environment(tmp_path / "head")) as server:
        assert all(any((tmp_path / name).rglob("*.safetensors")) for name in "ab")
        assert [len(cluster.running(WORKER, node)) for node in nodes] == [1, 1]
        assert_same_picture(picture(server, 1, steps=3), expected(stock, 1, steps=3))

        pids = {server.process.pid, *(process.pid for process in cluster.processes())}
        ends = [end for each in psutil.net_connections() if each.pid in pids for end in (each.laddr, each.raddr) if end]
        assert ends and all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends), ends

        ours = cluster.running(WORKER) + cluster.running(ACTOR)
        assert len(ours) == 4
        ours[0].suspend()  # so that it cannot end by itself
        server.process.kill()
        wait_until(lambda: all(map(is_gone, ours)))

    # Its room is free again, here for a script that never closes its engine.
    command = [sys.executable, "-c", LEAVES_MID_REQUEST, checkpoint("qwen-image"), cluster.address]
    script = subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True, timeout=300)
    assert script.returncode == 0 and "Traceback" not in script.stderr, script.stderr
    assert "Ray is imported: False" in script.stdout  # so Ray cannot abort the process as it ends
    wait_until(lambda: not cluster.running(WORKER) + cluster.running(ACTOR))


def test_a_lost_node_loses_no_request_and_its_replica_returns_on_a_new_one(cluster, checkpoint, stock):
    doomed, survivor = cluster.add_node(), cluster.add_node()
    flags = ("--num-replicas", 2, "--omni-lb-policy", "round-robin")
    with serve(cluster, checkpoint("qwen-image"), *flags) as server, ThreadPoolExecutor(8) as pool:
        wait_until(lambda: [each["state"] for each in replicas(server)] == ["ready"] * 2, 300)
        (lost,) = [each["index"] for each in replicas(server) if doomed[:8] in each["place"]]
        (worker,) = cluster.running(WORKER, doomed)
        pictures = [pool.submit(picture, server, seed % 2, steps=60) for seed in range(8)]
        wait_until(lambda: replicas(server)[lost]["running"])
        worker.suspend()  # so that it cannot finish before its node goes
        assert replicas(server)[lost]["running"]
        cluster.remove_node(doomed)

        references = [expected(stock, seed, steps=60) for seed in range(2)]
        for seed, made in enumerate(pictures):
            assert_same_picture(made.result(), references[seed % 2])
        wait_until(lambda: "waiting for room" in replicas(server)[lost]["place"], 120)
        assert server.health() == 200

        newcomer = cluster.add_node()
        wait_until(lambda: replicas(server)[lost]["state"] == "ready", 300)
        assert newcomer[:8] in replicas(server)[lost]["place"]
        cluster.remove_node(survivor)
        assert_same_picture(picture(server, 0, steps=60), references[0])

        (worker,) = cluster.running(WORKER)
        server.process.terminate()
        server.process.wait(60)
        assert is_gone(worker)
        assert "Traceback" not in server.log and "SIGTERM received" not in server.log


def test_tensor_parallelism_waits_for_one_node_and_a_node_without_the_model_is_named(cluster, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen-image"), tmp_path / "model")
    cluster.add_node(), cluster.add_node()
    with serve(cluster, model, "--tensor-parallel-size", 2, wait=False) as server:
        wait_until(lambda: "waiting for room on Ray: 2 CPU, 2 together on a node" in server.log, 120)
        assert not cluster.running(ACTOR)
        shutil.rmtree(model)
        cluster.add_node(cpus=2)
        assert server.process.wait(120) != 0
        assert f"the node 127.0.0.1 has no folder {model}" in server.log


def test_ranks_see_their_replicas_gpus_and_never_settle_for_the_cpu(cluster, checkpoint):
    cluster.add_node(cpus=2, gpus=2, env={"CUDA_VISIBLE_DEVICES": "98,99"})  # Ray believes in them; torch does not
    with serve(cluster, checkpoint("qwen-image"), "--cfg-parallel-size", 2, wait=False) as server:
        workers = wait_until(lambda: len(found := cluster.running(WORKER)) == 2 and found, 120)
        first, second = (worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers)
        assert first == second and sorted(first.split(",")) == ["98", "99"]
        assert server.process.wait(300) != 0
        assert "Ray assigned a GPU" in server.log and "--num-gpus 0" in server.log


def refusal(cluster, *flags, env=None):
    result = impasto("generate", "a cat", *RAY, *flags, env=cluster.env | (env or {}), timeout=120)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr


def test_a_node_fetches_a_replaced_component_into_its_own_cache(cluster, checkpoint, stock, tmp_path):
    hub = MockHub({"acme/parts": {"main": checkpoint("qwen-image")}})
    base = shutil.copytree(checkpoint("qwen-image"), tmp_path / "base", ignore=shutil.ignore_patterns("vae"))
    cluster.add_node(env=hub.environment(tmp_path / "node"))
    flags = ("--component-paths.vae", "acme/parts/vae")
    with closing(hub), serve(cluster, base, *flags, env=hub.environment(tmp_path / "head")) as server:
        assert [file.parent.name for file in (tmp_path / "node").rglob("*.safetensors")] == ["vae"]
        assert_same_picture(picture(server, 1, steps=2), expected(stock, 1, steps=2))


def test_each_node_writes_its_ranks_trace(cluster, checkpoint, tmp_path):
    for _ in range(2):
        cluster.add_node(1)
    flags = "--profiler-config.profiler=torch", f"--profiler-config.torch_profiler_dir={tmp_path}"
    with serve(cluster, checkpoint("qwen-image"), "--ring-degree=2", *flags) as server:
        server.http.post("/start_profile").raise_for_status()
        picture(server, 0, steps=2)
        traces = server.http.post("/stop_profile").json()["traces"]
    assert ["step 2/2" in marks_of(read_trace(path)) for path in traces] == [True, True]


def test_a_wrong_address_is_named(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Ray cluster answers at '{address}'" in refusal(cluster, "--ray-address", address)
    assert "must be auto or the head node's HOST:PORT" in refusal(cluster, "--ray-address", f"ray://{cluster.address}")


def test_devices_are_refused(cluster):
    assert "devices cannot apply on Ray" in refusal(cluster, "--ray-address", cluster.address, "--devices", 0)


def test_without_ray_the_extra_is_named(cluster, tmp_path):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError(\"No module named 'ray'\")")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert "impasto[ray]" in refusal(cluster, "--ray-address", cluster.address, env={"PYTHONPATH": path})


def test_pools_on_other_nodes_give_stocks_picture_and_are_restarted(cluster, checkpoint, stock, tmp_path):
    faults = Faults(tmp_path)
    for _ in range(3):
        cluster.add_node(1, env=faults.env)
    with serve(cluster, checkpoint("qwen-image"), "--encoder-devices=1", "--decoder-devices=2") as server:
        assert_same_picture(picture(server, 0, 3), expected(stock, 0, 3))
        state = server.http.get("/admin/replicas").json()
        assert len({each["place"] for each in state["replicas"] + state["pool_workers"]}) == 3
        faults.arm("exit", at="decode", times=1)
        assert_same_picture(picture(server, 1, 3), expected(stock, 1, 3))
        assert [each["restarts"] for each in server.readiness()["pool_workers"]] == [0, 1]
