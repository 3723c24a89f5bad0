"""Video over two ranks: bounds, a blocked encoder, lack of memory, and what a SIGKILL leaves."""

import sys
from pathlib import Path

import psutil
import pytest

from tests.support.faults import Faults
from tests.support.server import Server, is_gone, wait_until

CLIP = dict(prompt="a cat", height=64, width=96, num_frames=5, num_inference_steps=3, seed=1)
LONG = CLIP | dict(height=256, width=256, num_frames=33, num_inference_steps=200)
TWO_RANKS = ["--dtype=float32", "--enforce-eager", "--usp=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("video-faults")


@pytest.fixture(scope="module")
def faults(folder):
    return Faults(folder / "faults")


@pytest.fixture(scope="module")
def shared_wan(checkpoint, folder, faults):
    flags = [*TWO_RANKS, "--max-num-seqs=1", "--max-queued-requests=2", "--video-store", folder / "store"]
    flags.append("--vae-patch-parallel-size=2")  # so that the second rank takes part in decoding
    environment = faults.env | {"HOLD_ENCODER": str(folder / "hold")}
    command = [sys.executable, "-m", "tests.support.held_encoder"]
    with Server(checkpoint("wan22-5b"), *flags, env=environment, command=command) as running:
        yield running


@pytest.fixture
def wan(shared_wan, faults):
    """Each test finds it ready, with no job and no fault."""
    yield shared_wan
    faults.clear()
    for record in shared_wan.http.get("/v1/videos").json()["data"]:
        shared_wan.http.delete(f"/v1/videos/{record['id']}").raise_for_status()
    wait_until(lambda: shared_wan.open_requests() == 0)
    shared_wan.wait_for_replicas(1)


def create(server, body):
    return server.http.post("/v1/videos", json=body).raise_for_status().json()["id"]


def job(server, job_id):
    return server.http.get(f"/v1/videos/{job_id}").json()


def ended(server, job_id):
    return wait_until(lambda: (record := job(server, job_id))["completed_at"] and record, 200)


@pytest.mark.slow
def test_a_job_outlives_workers_that_cannot_be_started(wan, faults):
    faults.arm("exit", at="start")
    faults.arm("kill", at=2, times=1)
    job_id = create(wan, CLIP)
    wait_until(lambda: wan.http.get("/health/live").status_code == 503, 200)
    faults.clear()
    assert ended(wan, job_id)["status"] == "completed"


def test_with_no_key_the_admin_routes_say_that_they_need_one(wan):
    for method in ("GET", "POST"):
        response = wan.http.request(method, "/admin/replicas", json={"num_replicas": 1})
        assert (response.status_code, "--api-key" in response.text) == (403, True)


def test_jobs_count_against_the_bound_and_deleting_one_frees_every_rank(wan, folder):
    first, second = create(wan, LONG), create(wan, LONG)
    for path in ("/v1/videos", "/v1/videos/sync"):
        response = wan.http.post(path, json=CLIP)
        assert (response.status_code, "retry-after" in response.headers) == (429, True)
    wait_until(lambda: job(wan, first)["progress"])
    assert job(wan, second)["status"] == "queued"
    wan.http.delete(f"/v1/videos/{first}").raise_for_status()
    wait_until(lambda: job(wan, second)["progress"])  # which takes both ranks
    wan.http.delete(f"/v1/videos/{second}").raise_for_status()
    wait_until(lambda: wan.open_requests() == 0)
    assert not list((folder / "store").glob("*.mp4"))


def test_a_disconnection_cancels_a_waiting_call(wan):
    with wan.paused():
        with wan.begin("/v1/videos/sync", **CLIP):
            wait_until(lambda: wan.open_requests() == 1)
        wait_until(lambda: wan.open_requests() == 0)


@pytest.mark.parametrize("path", ["/v1/videos", "/v1/videos/sync"])
def test_every_route_answers_while_the_encoder_is_blocked(path, wan, folder):
    (folder / "hold").touch()
    with wan.begin(path, **CLIP) as client:
        try:
            wait_until((folder / "hold.reached").exists)
            for route in ("/health", "/health/live", "/health/ready", "/v1/videos"):
                assert wan.http.get(route).status_code == 200
        finally:
            (folder / "hold").unlink()
        assert client.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: {each["status"] for each in wan.http.get("/v1/videos").json()["data"]} <= {"completed"})
    (folder / "hold.reached").unlink()


@pytest.mark.slow
def test_out_of_memory_on_one_rank_fails_that_job_and_no_later_one(wan, faults):
    fresh = wan.http.post("/v1/videos/sync", json=CLIP).raise_for_status().content
    for at in (2, "decode"):  # the second strikes the retry
        faults.arm("oom", "too large", rank=1, at=at, times=1)
    failed = ended(wan, create(wan, CLIP | dict(prompt="too large")))
    assert faults.armed == 0
    assert (failed["status"], failed["error"]["code"]) == ("failed", "generation_failed")
    assert "out of memory" in failed["error"]["message"]
    assert wan.http.post("/v1/videos/sync", json=CLIP).content == fresh


@pytest.fixture
def doomed(checkpoint, tmp_path):
    (tmp_path / "tmp").mkdir()
    flags = [*TWO_RANKS, "--video-store", tmp_path / "store"]
    with Server(checkpoint("wan22-5b"), *flags, env={"TMPDIR": str(tmp_path / "tmp")}, cold=True) as running:
        yield running


@pytest.mark.slow
def test_a_sigkill_leaves_no_worker_socket_folder_or_shared_memory(doomed, tmp_path):
    def sockets(connections):
        return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}

    running = create(doomed, LONG)
    wait_until(lambda: job(doomed, running)["progress"])
    server = psutil.Process(doomed.process.pid)
    family = [server, *server.children(recursive=True)]
    listening = sockets(each for process in family for each in process.net_connections())
    shared = {each.path for process in family for each in process.memory_maps() if each.path.startswith("/dev/shm/")}
    assert len(family) >= 3
    assert list((tmp_path / "tmp").iterdir())
    doomed.process.kill()
    wait_until(lambda: all(map(is_gone, family)) and not listening & sockets(psutil.net_connections()))
    assert not [path for path in shared if Path(path).exists()]
    assert not list((tmp_path / "tmp").iterdir())
