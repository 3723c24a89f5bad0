"""A real server whose one worker is stopped, killed or held, and what its clients and its health routes see."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faults import Faults
from tests.support.server import Server, is_gone, wait_until

REQUEST = dict(prompt="a cat", size="48x48", num_inference_steps=3, seed=1)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared_server(checkpoint, faults):
    flags = ("--enforce-eager", "--enable-sleep-mode", "--probe-timeout=2")
    with Server(checkpoint("z-image"), *flags, env=faults.env) as server:
        server.picture = server.generate(**REQUEST).json()["data"]
        yield server


@pytest.fixture
def server(shared_server, faults):
    yield shared_server
    faults.clear()
    shared_server.wait_until_healthy()


def replica(server):
    return server.readiness()["replicas"][0]


def test_a_stopped_idle_worker_fails_health_and_is_replaced(server):
    (worker,) = server.workers()
    worker.suspend()
    wait_until(lambda: server.health() == 503)
    assert server.generate(**REQUEST).json()["data"] == server.picture
    assert is_gone(worker)


def test_a_worker_that_is_stopped_at_work_is_replaced_before_the_watchdog_would_act(server, faults):
    faults.arm("stop", at=2, times=1)
    assert server.generate(**REQUEST).json()["data"] == server.picture
    assert "has been stopped by a signal" in server.log


def test_a_lone_request_outlives_three_kills_from_outside(server, faults):
    restarts = replica(server)["restarts"]
    faults.arm("kill", at=2, times=3)
    assert server.generate(**REQUEST).json()["data"] == server.picture
    assert replica(server)["restarts"] == restarts + 3


def test_a_request_that_crashes_its_worker_twice_fails(server, faults):
    faults.arm("exit", "poison")
    answer = server.generate(**REQUEST | dict(prompt="poison"))
    assert answer.status_code == 500
    assert "failed twice: the worker for rank 0 of replica 0 exited with status 3" in answer.text


@pytest.mark.slow
def test_an_endless_step_whose_client_has_left_does_not_hold_the_next_request(server, faults):
    faults.arm("hang", at=1, times=1)
    with server.begin(**REQUEST):
        wait_until(lambda: not faults.armed)
    assert server.generate(**REQUEST).json()["data"] == server.picture
    assert "whose request had been given up" in server.log


def test_a_sleep_that_a_wake_up_overtakes_is_a_conflict(server, faults):
    faults.arm("wait", at=2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.generate, **REQUEST)
        wait_until(lambda: server.readiness()["running"])
        sleep = pool.submit(server.http.post, "/v1/omni/sleep")
        wait_until(lambda: server.health() == 503 or time.sleep(0.05))
        assert server.http.post("/v1/omni/wakeup").json()["acks"][0]["state"] == "ready"
        assert sleep.result().status_code == 409
        faults.clear()
    assert running.result().json()["data"] == server.picture
