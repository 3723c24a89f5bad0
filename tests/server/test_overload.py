"""One server with two replicas and small bounds: keys, overload, clients that stall or leave, kills and resizing."""

import asyncio
import base64
import json
import random
import re
import select
import socket
import time
from contextlib import ExitStack, suppress

import openai
import psutil
import pytest

from benchmarks.chaos_gauges import sample, still_growing
from impasto.server.bodies.uploads import take_uploads
from tests.support.requests import as_file, sample_picture
from tests.support.selection import slow
from tests.support.server import Server, impasto, is_gone, read_answer, wait_until
from tests.support.stock import assert_same_picture, decode_picture

MOST_REQUESTS, MOST_BYTES = 12, 2**23
SMALL = dict(size="32x32", num_inference_steps=2, max_sequence_length=32)
IMAGE = base64.b64encode(as_file(sample_picture())).decode()
ROUTES = {
    "/v1/images/generations": dict(SMALL, prompt="a cat"),
    "/v1/images/edits": dict(SMALL, prompt="a cat", image=IMAGE),
    "/v1/chat/completions": dict(SMALL, messages=[dict(role="user", content="a cat")]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The server's working directory, and its place for temporary files."""
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def shared_pair(checkpoint, folder):
    flags = ["--dtype=float32", "--enforce-eager", "--num-replicas=2", "--api-key=second"]
    flags += [
        f"--max-queued-requests={MOST_REQUESTS}",
        f"--max-queued-bytes={MOST_BYTES}",
        "--allowed-media-domains=127.0.0.1",
    ]
    environment = {"TMPDIR": str(folder), "IMPASTO_API_KEY": "beaten by the flags"}
    with Server(checkpoint("flux2-klein"), *flags, key="first", env=environment, cwd=folder) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def impatient(checkpoint):
    """A server of its own, so that its short timeout cuts off no other test's client."""
    with Server(checkpoint("flux2-klein"), "--dtype=float32", "--enforce-eager", "--client-timeout=3") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def clients():
    """Keeps sockets open until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def pair(shared_pair):
    """Each test finds it with both replicas ready, and with no request or upload."""
    yield shared_pair
    wait_until(lambda: shared_pair.open_requests() == 0)
    shared_pair.wait_for_replicas(2)
    wait_until(lambda: shared_pair.generate(prompt="a cat", **SMALL).status_code == 200)


def placed(server):
    """A request is open a moment before it has a replica."""
    return [each["waiting"] + each["running"] for each in server.readiness()["replicas"]]


def restarts(server):
    return sum(each["restarts"] for each in server.readiness()["replicas"])


def test_a_key_guards_every_route_but_health(pair):
    paths = pair.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{.*}", "x", path)) for path, methods in paths.items() for method in methods]
    routes.remove(("get", "/v1/images/files/x"))  # its address is its key
    assert ("post", "/admin/replicas") in routes
    for method, path in [*routes, ("get", "/docs/other"), ("get", "/openapi.json"), ("get", "/health/other")]:
        for wrong in ("", "Bearer", "Bearer firs", "Bearer first1", "Basic first", "Bearer beaten by the flags"):
            status = pair.http.request(method, path, headers={"Authorization": wrong}).status_code
            assert status == (200 if path in ("/health", "/health/live", "/health/ready") else 401)
    assert pair.openai.with_options(api_key="second").models.list().data
    with pytest.raises(openai.AuthenticationError, match="API key"):
        pair.openai.with_options(api_key="third").models.list()


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ([], {"VLLM_API_KEY": ""}, "an API key is empty"),
        slow(["--shutdown-timeout=nan"], {}, "--shutdown-timeout must"),
    ],
)
def test_a_bad_setting_stops_the_start(flags, environment, message):
    assert impasto("serve", "--port=0", *flags, env=environment, timeout=60).stderr.startswith(f"impasto: {message}")


def test_a_full_queue_refuses_every_route_before_its_body_and_loses_none_that_it_took(pair, clients):
    with pair.paused():
        taken = [clients(pair.begin(prompt="a cat", **SMALL)) for _ in range(MOST_REQUESTS)]
        wait_until(lambda: pair.open_requests() == MOST_REQUESTS)
        for path in ROUTES:
            status, headers, body = read_answer(clients(pair.connect(pair.head(path, 10**6))))
            assert (status, body["error"]["code"], int(headers["retry-after"]) > 0) == (429, 429, True)
        with pytest.raises(openai.RateLimitError):  # which sends all of its body before it reads
            pair.openai.images.edit(prompt="a cat", image=bytes(MOST_BYTES // 2))
        assert pair.health() == 200
    assert [read_answer(client)[0] for client in taken] == [200] * MOST_REQUESTS


@pytest.mark.parametrize("lengths", [[100] * MOST_REQUESTS, [MOST_BYTES - 10]], ids=["count", "bytes"])
def test_uploads_in_flight_count_against_the_bounds_and_hold_no_device(lengths, pair, clients):
    uploads = [clients(pair.begin_upload(length)) for length in lengths]
    assert pair.generate(prompt="a cat", **SMALL).status_code == 429
    assert pair.open_requests() == 0
    for upload in uploads:
        upload.close()
    wait_until(lambda: pair.generate(prompt="a cat", **SMALL).status_code == 200)


def test_a_body_that_could_never_fit_is_a_413_with_or_without_a_length(pair, clients):
    assert read_answer(clients(pair.connect(pair.head("/v1/images/edits", MOST_BYTES + 1))))[0] == 413
    assert pair.http.post("/v1/images/edits", content=iter([bytes(2**20)] * 9)).status_code == 413


def test_a_trickling_head_or_body_is_cut_off_and_a_steady_upload_is_not(impatient, clients):
    silent, head, body = map(clients, (impatient.connect(), impatient.connect(b"GET /"), impatient.begin_upload(10**6)))
    content = json.dumps(dict(SMALL, prompt="a cat")).encode()
    steady = clients(impatient.begin_upload(45 * 2**16 + len(content)))
    for _ in range(45):  # longer than the timeout
        steady.sendall(b" " * 2**16)
        for trickle in (head, body):
            if not select.select([trickle], [], [], 0)[0]:
                trickle.sendall(b"a")
        time.sleep(0.1)
    steady.sendall(content)
    assert read_answer(steady)[0] == 200
    assert read_answer(body)[0] == 408
    for client in (silent, head):
        with suppress(ConnectionResetError):
            assert client.recv(1) == b""


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_no_device_and_is_dropped(impatient, clients):
    client = clients(
        impatient.begin(
            **SMALL | dict(prompt="a cat", size="512x512", n=8, num_inference_steps=1), output_compression=100
        )
    )
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    assert client.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: impatient.open_requests() == 0)
    process = psutil.Process(impatient.process.pid)
    wait_until(lambda: client.getsockname() not in [each.raddr for each in process.net_connections()])


@pytest.mark.parametrize("path", ROUTES)
def test_a_disconnection_cancels_on_every_route(path, pair):
    with pair.paused():
        with pair.begin(path, **ROUTES[path]):
            wait_until(lambda: pair.open_requests() == 1)
        wait_until(lambda: pair.open_requests() == 0)


def test_a_disconnection_ends_the_fetch_of_an_input(pair):
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.settimeout(60)
        with pair.begin("/v1/images/edits", prompt="a cat", image=f"http://127.0.0.1:{host.getsockname()[1]}/a.png"):
            fetch, _ = host.accept()
        with fetch, fetch.makefile("rb") as stream:
            fetch.settimeout(20)  # less than the fetch's own limit
            assert stream.read()[:3] in (b"", b"GET")


@pytest.mark.slow
def test_300_abandoned_requests_leave_nothing_behind(pair, folder):
    samples = []
    for _ in range(30):
        with ExitStack() as stack:
            with pair.paused():  # so that none finishes before the last has come
                for _ in range(10):
                    body = dict(SMALL, prompt="a cat", user="x" * 200_000, num_inference_steps=200)
                    stack.enter_context(pair.begin(**body))
                wait_until(lambda: pair.open_requests() == 10)
            wait_until(lambda: pair.readiness()["running"])
        wait_until(lambda: pair.open_requests() == 0)
        samples.append(sample(pair.process.pid, folder))
    assert still_growing(samples) == []
    assert pair.http.get("/admin/replicas").json()["queued_bytes"] == 0


@pytest.mark.slow
def test_50_edits_leave_no_file(pair, folder):
    before = set(folder.rglob("*"))
    for _ in range(49):
        assert pair.http.post("/v1/images/edits", json=ROUTES["/v1/images/edits"]).status_code == 200
    large = as_file(sample_picture()) + bytes(2**21)  # the form parser spools this one to disk
    assert pair.openai.images.edit(prompt="a cat", image=large, extra_body=SMALL).data
    assert set(folder.rglob("*")) == before


def test_a_killed_replicas_requests_get_their_pictures_and_it_returns(pair, clients):
    bodies = [dict(SMALL, prompt="a cat", seed=seed) for seed in range(10)]
    expected = [decode_picture(pair.generate(**body).json()["data"][0]["b64_json"]) for body in bodies]
    before = restarts(pair)
    with pair.paused() as workers:
        waiting = [clients(pair.begin(**body)) for body in bodies]
        wait_until(lambda: sum(placed(pair)) == 10)
        assert all(placed(pair))
        workers[0].kill()
        wait_until(lambda: restarts(pair) > before)
        assert pair.health() == 200
    for client, picture in zip(waiting, expected, strict=True):
        assert_same_picture(decode_picture(read_answer(client)[2]["data"][0]["b64_json"]), picture)
    pair.wait_for_replicas(2)
    assert restarts(pair) == before + 1


def test_a_leaving_replica_finishes_its_requests_and_can_be_called_back(pair, clients):
    def resize(count):
        return pair.http.post("/admin/replicas", json={"num_replicas": count})

    assert [resize(count).status_code for count in (0, 3, True, "two")] == [400] * 4
    with pair.paused() as workers:
        waiting = [clients(pair.begin(prompt="a cat", **SMALL)) for _ in range(4)]
        wait_until(lambda: sum(placed(pair)) == 4)
        assert resize(1).status_code == 202
        wait_until(lambda: sorted(each["state"] for each in pair.readiness()["replicas"]) == ["draining", "ready"])
    assert [read_answer(client)[0] for client in waiting] == [200] * 4
    pair.wait_for_replicas(1)
    wait_until(lambda: sum(map(is_gone, workers)) == 1)
    assert resize("2").status_code == 202
    pair.wait_for_replicas(2)
    status = pair.http.get("/admin/replicas").json()
    assert {pid for each in status["replicas"] for pid in each["pids"]} == {each.pid for each in pair.workers()}


@pytest.mark.parametrize("size", [3 * 2**18, 3 * 2**18 + 1, 2**21])
def test_base64_is_the_same_across_the_pieces_that_spare_the_event_loop(size):
    data = random.Random(size).randbytes(size)
    texts = [
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    assert asyncio.run(take_uploads({"image": texts}, ())).pictures == [data, data]
