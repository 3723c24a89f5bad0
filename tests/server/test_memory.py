"""A real server with small budgets: what could never fit, what does not fit now, and which field is to blame."""

import base64
import json
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks import front_memory
from tests.support import heavy_files as heavy
from tests.support.selection import slow
from tests.support.server import Server, read_answer, wait_until

MIB = 2**20
QUEUED, WORKING, OUTPUT = 24 * MIB, 208 * MIB, 3 * MIB
SMALL = dict(prompt="a cat", size="32x32", num_inference_steps=1, max_sequence_length=32)
GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support" / "no_collector.py")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def shared_tight(checkpoint):
    flags = ["--dtype=float32", "--enforce-eager", "--allowed-media-domains=127.0.0.1"]
    flags += [f"--max-queued-bytes={QUEUED}", f"--max-working-bytes={WORKING}", f"--max-output-bytes={OUTPUT}"]
    with Server(checkpoint("flux2-klein"), *flags, command=COMMAND) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def tight(shared_tight):
    """Each test gives back what it took."""
    yield shared_tight
    wait_until(lambda: shared_tight.open_requests() == 0)
    wait_until(lambda: shared_tight.generate(**SMALL).status_code == 200)


def text_of(file):
    return base64.b64encode(file).decode()


def cut_short(file):
    """Its header is whole, so only decoding finds the fault."""
    return file[: len(file) // 2]


NEVER_FIT = {
    "a large picture": (EDITS, dict(image=text_of(cut_short(heavy.flat(4096, "L")))), 400, "--max-working-bytes"),
    "many scaled inputs": (EDITS, dict(image=[text_of(cut_short(heavy.flat(1024)))] * 4), 413, "--max-queued-bytes"),
    "a large output": (GENERATIONS, dict(size="1024x1024"), 400, "--max-output-bytes"),
    "many outputs": (GENERATIONS, dict(size="256x256", n=10), 400, "--max-output-bytes"),
    "previews": (GENERATIONS, dict(size="384x384", stream=True, partial_images=3), 400, "--max-output-bytes"),
    "many lists": (GENERATIONS, dict(user=[[]] * 10**5), 413, "--max-queued-bytes"),
    "a wide text": (GENERATIONS, dict(user="\N{CAT}" + "a" * 6 * MIB), 413, "--max-queued-bytes"),
    "a long text": (GENERATIONS, dict(user="a" * 8 * MIB), 400, "--max-working-bytes"),
}


@pytest.mark.parametrize(("path", "fields", "status", "flag"), NEVER_FIT.values(), ids=NEVER_FIT)
def test_what_could_never_fit_is_refused_undecoded_with_the_figure_and_the_flag(path, fields, status, flag, tight):
    answer = tight.http.post(path, json=SMALL | fields)
    message = answer.json()["error"]["message"]
    assert (answer.status_code, flag in message, " MiB" in message) == (status, True, True), message


def test_outputs_that_do_not_fit_now_get_429_and_a_small_neighbour_gets_in(tight):
    large = SMALL | dict(size="128x128", n=10)  # over half of the budget
    with tight.paused():
        first = tight.begin(**large)
        wait_until(lambda: tight.open_requests() == 1)
        refused = tight.generate(**large)
        assert (refused.status_code, "--max-output-bytes" in refused.text) == (429, True)
        assert int(refused.headers["retry-after"]) > 0
        neighbour = tight.begin(**SMALL)
        wait_until(lambda: tight.open_requests() == 2)
    with first, neighbour:
        assert [read_answer(client)[0] for client in (first, neighbour)] == [200, 200]
    assert tight.generate(**large).status_code == 200


def test_a_fetched_file_is_counted_as_it_comes(tight):
    def serve(host):
        connection, _ = host.accept()
        with connection:
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(QUEUED))
            connection.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as host:
        threading.Thread(target=serve, args=[host], daemon=True).start()
        answer = tight.http.post(EDITS, json=SMALL | dict(image=f"http://127.0.0.1:{host.getsockname()[1]}/"))
    assert (answer.status_code, "--max-queued-bytes" in answer.text) == (413, True)


def test_of_two_bodies_that_outgrow_the_queue_together_one_is_served(tight):
    content = json.dumps(SMALL).encode().ljust(6 * MIB)
    start = b"%x\r\n" % len(content) + content[:-1]
    with tight.begin_upload(QUEUED - 9 * MIB), ExitStack() as stack:
        clients = [stack.enter_context(tight.connect(tight.head(GENERATIONS, None))) for _ in range(2)]
        for offset in range(0, len(start), 2**16):
            for client in clients:
                client.sendall(start[offset : offset + 2**16])
        for client in clients:
            client.sendall(b" \r\n0\r\n\r\n")
        assert 200 in [read_answer(client)[0] for client in clients]


def test_a_route_that_is_never_queued_takes_only_a_small_body(tight):
    with tight.connect(tight.head("/v1/omni/wakeup", MIB)) as client:
        assert read_answer(client)[0] == 413


@on_linux
@pytest.mark.parametrize("end", ["damaged", "cut off", *map(slow, ["served", "refused", "left"])])
def test_a_request_leaves_nothing_behind_however_it_ends(end, tight):
    file = heavy.flat(64).ljust(4 * MIB, b"\0")
    changes = {"refused": dict(n=0), "damaged": dict(image=text_of(file[1:]))}.get(end, {})
    content = json.dumps(SMALL | dict(image=text_of(file)) | changes).encode()
    request = tight.head(EDITS, len(content)) + content

    def send():
        with tight.connect(request[:-1]) as client:
            if end == "left":
                with tight.paused():
                    client.sendall(request[-1:])
                    wait_until(lambda: tight.open_requests() == 1)
                    client.close()
                    wait_until(lambda: tight.open_requests() == 0)
            elif end == "cut off":
                client.shutdown(socket.SHUT_WR)
                client.recv(1)
            else:
                client.sendall(request[-1:])
                assert read_answer(client)[0] == (200 if end == "served" else 400)

    send()
    before = tight.memory("VmRSS")
    for _ in range(16):
        send()
    assert tight.memory("VmRSS") - before < 8 * len(file)


IMAGE = text_of(heavy.flat(64))
BLAMED = [
    (GENERATIONS, dict(prompt=None), "prompt"),
    (GENERATIONS, dict(size="large"), "size"),
    (GENERATIONS, dict(n=11), "n"),
    (GENERATIONS, dict(num_outputs_per_prompt=11), "num_outputs_per_prompt"),
    (GENERATIONS, dict(extra_body=dict(cfg_scale=99)), "cfg_scale"),
    (GENERATIONS, dict(num_inference_steps=None, sigmas=[0.5] * 201), "sigmas"),
    (GENERATIONS, dict(sigmas=["x"] * 10**4), "sigmas"),
    (GENERATIONS, dict(extra_params=3), "extra_params"),
    (GENERATIONS, dict(model="other"), "model"),
    (GENERATIONS, dict(partial_images=1), "partial_images"),
    (GENERATIONS, dict(output_format="bmp"), "output_format"),
    (EDITS, {}, "image"),
    (EDITS, dict(image=IMAGE, reference_image=text_of(b"no picture")), "reference_image"),
    (EDITS, dict(images=[text_of(cut_short(heavy.flat(256)))]), "images"),
    (EDITS, dict(image=IMAGE, mask_image="?"), "mask_image"),
    (CHAT, dict(messages=[dict(role="system", content="hi")]), "messages"),
    (CHAT, dict(messages=[dict(role="user", content=[dict(image=text_of(b"no picture"))])]), "messages"),
    (CHAT, dict(messages=[0] * 1000), "messages"),
    (CHAT, dict(messages=[dict(role="user", content="hi")], mask="a", extra_body=dict(mask="b")), "mask"),
]


@pytest.mark.parametrize(("path", "fields", "param"), BLAMED, ids=[param for *_, param in BLAMED])
def test_a_refusal_names_the_field_as_the_client_did(path, fields, param, tight):
    error = tight.http.post(path, json=SMALL | fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param), error


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "load", "clients"),
    [("inputs", "ten flat", 2), ("outputs", "4K, read late", 8), ("clips", "stored jobs of", 20)],
)
def test_the_benchmark_finds_no_breach(server, load, clients, monkeypatch):
    monkeypatch.setattr(front_memory, "HEALTH_SECONDS", float("inf"))
    assert front_memory.main([f"--clients={clients}", "--only", server, "--load", load]) == 0
