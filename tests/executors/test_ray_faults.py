"""The real command on a real Ray cluster that loses its head, or a part of a replica."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.executors.test_ray import ACTOR, WORKER, expected, picture, replicas, serve
from tests.support.faults import Faults
from tests.support.server import is_gone, suspended, wait_until
from tests.support.stock import assert_same_picture

pytestmark = pytest.mark.slow

PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"
JOINS_BY_ITSELF = """
import sys, ray
from impasto import Omni

ray.init(sys.argv[2], runtime_env={"env_vars": {"FROM_THE_SCRIPT": "yes"}})
with Omni(sys.argv[1], distributed_executor_backend="ray", enforce_eager=True) as omni:
    omni.generate("a cat", width=32, height=32, num_inference_steps=2)
    print("generated", flush=True)
    sys.stdin.readline()
print("nodes:", len(ray.nodes()))
"""


def blames_the_head(server):
    response = server.http.get("/health")
    return response.status_code == 503 and "Ray head" in response.json()["reason"]


def liveness(server):
    return server.http.get("/health/live").status_code


def bridges(pid):
    return [child for child in psutil.Process(pid).children() if "impasto.executors.ray_bridge" in child.cmdline()]


def large_picture(server):
    """Over 100 KB, so that it passes through the object store of the server's node."""
    return server.generate(prompt="a cat", width=256, height=256, num_inference_steps=2)


def test_a_stalled_head_fails_health_and_costs_no_worker_and_no_request(cluster, checkpoint, tmp_path):
    faults = Faults(tmp_path)
    cluster.add_node(env=faults.env)
    with serve(cluster, checkpoint("qwen-image"), env={PATIENCE: "3600"}) as server, ThreadPoolExecutor() as pool:
        (before,) = replicas(server)
        for stalled in (
            cluster.running("gcs_server", cluster.head)[:1],
            cluster.running("raylet/raylet", cluster.head),
        ):
            with suspended(stalled):
                wait_until(lambda: blames_the_head(server))
            server.wait_until_healthy()

        faults.arm("wait")
        answer = pool.submit(large_picture, server)
        wait_until(lambda: replicas(server)[0]["running"])
        with suspended(cluster.processes(cluster.head)):
            faults.clear()
            wait_until(lambda: blames_the_head(server))
            assert liveness(server) == 200
        assert answer.result().status_code == 200
        server.wait_until_healthy()
        (after,) = replicas(server)
        assert (after["pids"], after["restarts"]) == (before["pids"], 0)

        (bridge,) = bridges(server.process.pid)
        with suspended(cluster.processes(cluster.head)):
            server.process.terminate()
            assert server.process.wait(120) == 0 and is_gone(bridge)
        wait_until(lambda: not cluster.running(WORKER))
        assert "The Ray head answers again" in server.log and "Traceback" not in server.log


def test_a_killed_head_fails_health_every_request_is_answered_and_a_new_head_is_joined(
    cluster, checkpoint, stock, tmp_path
):
    faults = Faults(tmp_path)
    node = cluster.add_node(env=faults.env)
    with serve(cluster, checkpoint("qwen-image")) as server, ThreadPoolExecutor() as pool:
        faults.arm("wait")
        answers = [pool.submit(large_picture, server) for _ in range(3)]
        wait_until(lambda: server.open_requests() == 3)
        cluster.remove_node(cluster.head)
        wait_until(lambda: blames_the_head(server))
        for answer in answers:
            assert answer.result().status_code == 503 and "Ray head" in answer.result().text
        assert liveness(server) == 503 and "Every worker on Ray is lost" in server.log

        faults.clear()
        cluster.remove_node(node)
        cluster.start_head()
        cluster.add_node()
        server.wait_until_healthy()
        assert liveness(server) == 200
        assert_same_picture(picture(server, 1, steps=2), expected(stock, 1, steps=2))
        assert "Traceback" not in server.log


def test_a_head_that_stays_frozen_is_given_up_and_every_request_is_answered(cluster, checkpoint):
    cluster.add_node()
    with serve(cluster, checkpoint("qwen-image"), env={PATIENCE: "15"}) as server:
        (worker,) = cluster.running(WORKER)
        with suspended(cluster.processes(cluster.head)):
            answer = large_picture(server)
            assert answer.status_code == 503 and "Ray head" in answer.text
            assert blames_the_head(server) and liveness(server) == 503
        server.wait_until_healthy()
        assert is_gone(worker) and large_picture(server).status_code == 200


def test_a_lost_rank_is_not_mistaken_for_the_error_that_its_peer_raises(cluster, checkpoint, stock, tmp_path):
    faults = Faults(tmp_path)
    cluster.add_node()
    doomed = cluster.add_node(env=faults.env)
    with serve(cluster, checkpoint("qwen-image"), "--ring-degree", 2) as server, ThreadPoolExecutor() as pool:
        faults.arm("hang", times=1)  # so that the peer waits in a collective
        made = pool.submit(picture, server, 0, steps=2)
        wait_until(lambda: not faults.armed)
        (worker,) = cluster.running(WORKER, doomed)
        for process in cluster.processes(doomed):  # the node cannot tell Ray, but its sockets close
            process.suspend()
        worker.kill()
        error = wait_until(lambda: replicas(server)[0]["last_error"])
        assert "went silent" in error or "Ray lost" in error
        cluster.remove_node(doomed)
        cluster.add_node()
        assert_same_picture(made.result(), expected(stock, 0, steps=2))


def test_a_kill_by_rays_memory_monitor_is_a_lack_of_memory(cluster, checkpoint):
    cluster.add_node(env={"RAY_memory_monitor_refresh_ms": "3000", "RAY_memory_usage_threshold": "0.001"})
    script = (
        "import sys, impasto; impasto.Omni(sys.argv[1], distributed_executor_backend='ray', ray_address=sys.argv[2])"
    )
    command = [sys.executable, "-c", script, checkpoint("qwen-image"), cluster.address]
    result = subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True, timeout=300)
    assert "impasto.errors.OutOfMemoryError: Ray " in result.stderr, result.stderr


def test_a_script_that_has_joined_gives_its_cluster_and_environment_and_stays_joined(cluster, checkpoint):
    cluster.add_node()
    command = [sys.executable, "-c", JOINS_BY_ITSELF, checkpoint("qwen-image"), cluster.address]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, env=os.environ | cluster.env, **pipes) as script:
        assert "generated\n" in iter(script.stdout)
        (worker,) = cluster.running(WORKER)
        assert worker.environ()["FROM_THE_SCRIPT"] == "yes"
        output, _ = script.communicate("\n", timeout=120)
    assert script.returncode == 0 and "nodes: 2" in output
    wait_until(lambda: not cluster.running(WORKER) + cluster.running(ACTOR))
