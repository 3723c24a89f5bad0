"""SIGTERM and Ctrl-C, at every stage of a server's life."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from impasto.server.job_store import JobStore
from tests.support.faults import Faults
from tests.support.selection import slow
from tests.support.server import COMMAND, Server, is_gone, read_answer, wait_until

CLIP = dict(prompt="a cat", height=64, width=96, num_frames=5, num_inference_steps=2)


def serve(checkpoint, store, *flags, **options):
    return Server(
        checkpoint("wan22-5b"), "--dtype=float32", "--enforce-eager", "--video-store", store, *flags, **options
    )


def probes(server):
    return [server.http.get(path).status_code for path in ("/health", "/health/ready", "/health/live")]


def test_health_from_loading_to_a_drain_that_finishes_all_that_was_accepted(checkpoint, tmp_path):
    faults = Faults(tmp_path / "faults")
    faults.arm("wait", at="start")
    with serve(checkpoint, tmp_path, env=faults.env | {"IMPASTO_API_KEY": "key"}, wait=False) as server:
        wait_until(server.health)
        assert (probes(server), server.readiness()["reason"]) == ([503, 503, 200], "the model is loading")
        assert [each["state"] for each in server.readiness()["replicas"]] == ["starting"]
        faults.clear()
        server.wait_until_healthy()
        assert server.http.get("/v1/models").status_code == 401
        server.headers["Authorization"] = server.http.headers["Authorization"] = "Bearer key"
        content = json.dumps(CLIP).encode()
        with server.paused() as workers:
            waiting = server.begin("/v1/videos/sync", **CLIP)
            uploading = server.begin_upload(len(content), "/v1/videos/sync")
            job = server.http.post("/v1/videos", json=CLIP).json()["id"]
            wait_until(lambda: server.open_requests() == 2)
            server.process.terminate()
            wait_until(lambda: probes(server) == [503, 503, 200])
            refused = server.http.post("/v1/videos", json=CLIP)
            assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
            assert server.http.get(f"/v1/videos/{job}").status_code == 200
            uploading.sendall(content)
        with waiting, uploading:
            assert [waiting.recv(12), uploading.recv(12)] == [b"HTTP/1.1 200"] * 2
        assert server.process.wait(120) == 0
        assert all(map(is_gone, workers))
        assert "Traceback" not in server.log
    assert JobStore(tmp_path, str(server.model), "reader").get(job)["status"] == "completed"


@pytest.mark.slow
def test_the_request_timeout_ends_what_hangs(checkpoint, tmp_path):
    with serve(checkpoint, tmp_path, "--request-timeout=0.5") as server, server.paused():
        late = server.http.post("/v1/videos", json=CLIP).json()["id"]
        assert server.http.post("/v1/videos/sync", json=CLIP).status_code == 504
        assert wait_until(lambda: server.http.get(f"/v1/videos/{late}").json()["error"])["code"] == "timeout"
        wait_until(lambda: server.open_requests() == 0)
    assert JobStore(tmp_path, str(server.model), "heir").unfinished() == []


@pytest.mark.slow
def test_the_shutdown_timeout_ends_what_hangs_and_keeps_its_jobs(checkpoint, tmp_path):
    with serve(checkpoint, tmp_path, "--shutdown-timeout=0.5") as server, server.paused() as workers:
        with server.begin_upload(100, "/v1/videos") as uploading, server.begin("/v1/videos/sync", **CLIP) as waiting:
            kept = server.http.post("/v1/videos", json=CLIP).json()["id"]
            wait_until(lambda: server.open_requests() == 2)
            server.process.terminate()
            for status, headers, _ in map(read_answer, (uploading, waiting)):
                assert (status, "retry-after" in headers) == (503, True)
        assert server.process.wait(120) == 0
        assert all(map(is_gone, workers))
        assert "Traceback" not in server.log
    assert [record["id"] for record, _ in JobStore(tmp_path, str(server.model), "heir").unfinished()] == [kept]


def is_importing(process):
    return any("pydantic_core" in each.path for each in process.memory_maps())


def is_loading(process):
    return any("libtorch" in each.path for child in process.children() for each in child.memory_maps())


@pytest.mark.parametrize("stage", [is_importing, is_loading])
@pytest.mark.parametrize("words", [["serve", "--port=0"], slow(["generate", "a cat"])], ids=["serve", "generate"])
def test_ctrl_c_during_start_up_waits_for_no_worker_and_is_quiet(words, stage, tmp_path):
    options = dict(cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True)
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job's is ignored
    with psutil.Popen([*COMMAND, *words], start_new_session=True, **options) as process:
        try:
            wait_until(lambda: stage(process))
            workers = process.children()
            for worker in workers if stage is is_loading else ():
                worker.suspend()  # so a command that waited for the load would never end
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            _, errors = process.communicate(timeout=120)
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode in (0, 130)
    assert [line for line in errors.splitlines() if line and " INFO " not in line] == []
    wait_until(lambda: all(map(is_gone, workers)))
    assert not list(tmp_path.iterdir())
