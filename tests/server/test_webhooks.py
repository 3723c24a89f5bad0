"""Webhooks, to real receivers that verify them with OpenAI's SDK."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import pytest

from impasto.errors import ConfigError
from impasto.server.outbound.webhooks import make_webhooks, next_try
from impasto.server.stored_jobs.outbox import Delivery
from tests.server.test_video_jobs import CLIP, FAMILY, content, create, finished, serve
from tests.support.faults import Faults
from tests.support.receiver import SECRET, Receiver
from tests.support.recipes import blocks, section, served_by
from tests.support.s3 import free_ports, refusing_endpoint
from tests.support.server import Server, wait_until
from tests.support.stored_jobs import sql

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

HOURS_72 = 72 * 3600


def deliver(url, age=0):
    (webhook,) = make_webhooks([url], SECRET)
    return asyncio.run(webhook.deliver(Delivery(1, "video_gen_1", "failed", int(time.time()) - age, 0)))


@pytest.mark.parametrize(
    ("urls", "secret", "message"),
    [
        (["http://127.0.0.1/hush"], None, "needs --webhook-secret"),
        ([], SECRET, "needs --webhook-url"),
        *[(["http://127.0.0.1"], each, "must be whsec_") for each in ("", "whsec_hush", "whsec_hush!é", SECRET[6:])],
        *[([each], SECRET, "number 1 is not") for each in ("hush", "ftp://a/hush", "http:///hush", "http://a:hush")],
        (["http://127.0.0.1/hush"] * 2, SECRET, "twice"),
    ],
)
def test_wrong_flags_are_refused_without_being_quoted(urls, secret, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        make_webhooks(urls, secret)
    assert "hush" not in str(refusal.value)


def test_the_sdk_verifies_an_event_that_is_hours_old():
    with Receiver() as receiver:
        assert deliver(receiver.url, age=7200) is None
    (seen,) = receiver.tries
    assert (seen.event.object, seen.event.id[:4]) == ("event", "evt_")
    assert receiver.taken() == [("video.failed", "video_gen_1")]
    assert int(seen.headers["webhook-timestamp"]) - seen.event.created_at >= 7200


def test_a_redirect_is_a_failure_and_is_not_followed(caplog):
    with Receiver() as elsewhere, Receiver(307, location=elsewhere.url) as receiver:
        assert deliver(receiver.url) is not None
    assert (len(receiver.tries), elsewhere.tries) == (1, [])
    assert "it answered 307" in caplog.text


def test_the_pauses_double_up_to_an_hour_and_end_after_72_hours(caplog):
    times = [0]
    while when := next_try(Delivery(1, "a", "failed", 0, len(times) - 1), times[-1]):
        times.append(when)
    assert (times[:5], times[-2] - times[-3], times[-1]) == ([0, 1, 3, 7, 15], 3600, HOURS_72)
    with refusing_endpoint() as url:
        assert deliver(f"{url}/hush", age=HOURS_72) is None
    assert "the last: it cannot be reached" in caplog.text
    assert "hush" not in caplog.text


@pytest.mark.slow
def test_events_reach_each_receiver_past_a_dead_one_and_over_a_kill(checkpoint, tmp_path):
    faults = Faults(tmp_path / "faults")
    faults.arm("nan", "fails")
    store = tmp_path / "videos"

    def start(*urls):
        flags = [f"--webhook-url={url}" for url in urls]
        environment = faults.env | {"IMPASTO_WEBHOOK_SECRET": SECRET}
        return serve(checkpoint, store, "--log-level=debug", *flags, env=environment)

    def fetch(event):
        return httpx.get(f"{server.url}/v1/videos/{event.data.id}/content").status_code

    with ExitStack() as stack:
        receivers = Receiver(None), Receiver(500), Receiver(on_event=fetch), Receiver()
        silent, failing, good, uninvited = map(stack.enter_context, receivers)
        secret_url = failing.url.replace("//", "//user:hush@") + "/hush?token=hush"
        with start(silent.url, secret_url, good.url) as server:
            named = server.http.post("/v1/videos", json=CLIP | dict(prompt="a cat", webhook_url=uninvited.url))
            assert named.status_code == 400
            done = finished(server, create(server))
            failed = finished(server, server.openai.videos.create(prompt="fails", extra_body=CLIP))
            expected = {("video.completed", done.id), ("video.failed", failed.id)}
            wait_until(lambda: set(good.taken()) == expected and len(failing.tries) >= 4)
            assert {each.event.type: each.found for each in good.tries} == {"video.completed": 200, "video.failed": 422}
            wait_until(lambda: 'impasto:webhook_backlog{webhook="3"} 0.0' in server.http.get("/metrics").text)
            assert 'impasto:webhook_backlog{webhook="2"} 2.0' in server.http.get("/metrics").text
            server.process.kill()
            server.process.wait()
            log = server.log
        assert "Webhook 2 did not take" in log
        assert "hush" not in log and SECRET[6:] not in log
        assert b"hush" not in (store / "jobs.sqlite").read_bytes()

        failing.status = silent.status = 200
        with start(secret_url, good.url) as server:
            wait_until(lambda: sql(store, "SELECT * FROM outbox") == [])
            assert "Dropped 2 events" in server.log
        assert (set(failing.taken()), len(good.tries), silent.taken(), uninvited.tries) == (expected, 2, [], [])
        tries = [each for each in failing.tries if each.event.data.id == done.id]
        assert len({(each.event.id, each.headers["webhook-id"], each.path) for each in tries}) == 1
        assert len({each.headers["webhook-timestamp"] for each in tries}) == len(tries) > 1


@pytest.mark.slow
def test_a_drain_does_not_wait_for_a_silent_receiver_and_keeps_its_event(checkpoint, tmp_path):
    with Receiver(None) as silent:
        with serve(checkpoint, tmp_path, "--webhook-url", silent.url, "--webhook-secret", SECRET) as server:
            create(server)
            wait_until(lambda: silent.tries)
            server.process.terminate()
            assert server.process.wait(120) == 0
        assert sql(tmp_path, "SELECT status, tries FROM outbox") == [("completed", 0)]  # the try was not waited out


@pytest.mark.slow
def test_the_recipe(checkpoint, tmp_path):
    (port,) = free_ports(1)
    ours = {"Wan-AI/Wan2.2-TI2V-5B-Diffusers": checkpoint(FAMILY), "localhost:9000": f"127.0.0.1:{port}"}
    recipe = section("recipes.md", "Be told when a video is done", ours)
    words, variables = served_by(blocks(recipe, "sh")[0])
    with Server(*words, "--enforce-eager", "--video-store", tmp_path / "videos", env=variables) as server:
        (tmp_path / "receiver.py").write_text(blocks(recipe, "python")[0].replace("http://localhost:8000", server.url))
        command = [sys.executable, "-m", "uvicorn", "receiver:app", "--port", str(port)]
        with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables) as receiver:
            try:
                job = finished(server, create(server))
                wait_until(lambda: 'outcome="delivered",webhook="1"} 1.0' in server.http.get("/metrics").text)
                assert (tmp_path / f"{job.id}.mp4").read_bytes() == content(server, job)
                assert httpx.post(f"http://127.0.0.1:{port}/events", json={}).status_code == 400
            finally:
                receiver.kill()
