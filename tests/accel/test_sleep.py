from concurrent.futures import ThreadPoolExecutor

import pytest

from impasto.messages import Sleep, Wake
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.server import Server, wait_until

REQUEST = plain_request("qwen-image")


def test_sleep_lets_open_requests_finish_and_a_lost_worker_restarts_at_the_wake_up(checkpoint):
    with Server(checkpoint("qwen-image"), "--enforce-eager", "--enable-sleep-mode") as server:
        picture = server.generate(**REQUEST).json()["data"]
        assert server.http.post("/v1/omni/wakeup", json={"stage_ids": [0]}).json()["status"] == "SKIPPED"
        assert server.http.post("/v1/omni/sleep", json={"stage_ids": [1]}).status_code == 400
        with ThreadPoolExecutor() as pool:
            with server.paused():
                slow = pool.submit(server.generate, **REQUEST | dict(num_inference_steps=100))
                wait_until(lambda: server.http.get("/health/ready").json()["running"])
            answer = server.http.post("/v1/omni/sleep", json={"stage_ids": [0], "level": 2}).json()
        assert answer == {"status": "SUCCESS", "acks": [{"stage_id": 0, "replica_id": 0, "state": "asleep"}]}
        assert slow.result().status_code == 200
        refused = server.generate(**REQUEST)
        assert (refused.status_code, server.health(), server.http.get("/health/live").status_code) == (503, 503, 200)
        assert "asleep" in refused.text

        def replica():
            return server.http.get("/health/live").json()["replicas"][0]

        server.workers()[0].kill()
        wait_until(lambda: replica()["state"] == "down", 200)
        assert server.http.post("/v1/omni/wakeup").json()["acks"][0]["state"] == "ready"
        assert replica()["restarts"] == 1
        assert server.generate(**REQUEST).json()["data"] == picture


def test_without_the_flag_sleep_is_refused(server):
    answer = server.http.post("/v1/omni/sleep")
    assert answer.status_code == 400
    assert "enable_sleep_mode" in answer.text


def around_a_sleep(folder, settings):
    rank = Rank(folder, enable_sleep_mode=True, **settings)
    before = rank.one(**REQUEST, decode=False)
    rank.runner.execute(Sleep())
    held = rank.runner.weight_bytes()
    rank.runner.execute(Wake())
    return held, before, rank.one(**REQUEST, decode=False)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu(2))])
@pytest.mark.parametrize(
    "settings",
    [
        dict(use_hsdp=True, hsdp_shard_size=2),
        dict(tensor_parallel_size=2, quantization="int8"),
        dict(ulysses_degree=2, enable_cpu_offload=True),
        dict(ring_degree=2, enable_layerwise_offload=True),
    ],
    ids=str,
)
def test_every_weight_leaves_and_comes_back(settings, backend, checkpoint, world):
    (held, before, after), (held_by_second, _, _) = world(2, backend).run(
        around_a_sleep, checkpoint("qwen-image"), settings
    )
    assert held == held_by_second == 0
    assert (before == after).all()
