"""Real servers on a store that is old or damaged, and jobs that are there when a server goes down."""

import fcntl
import json
import os
import signal
import sqlite3
import sys
from contextlib import closing, contextmanager

import openai
import pytest

from tests.support.cached_model import cached_as
from tests.support.faults import Faults
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_clip, decode_picture
from tests.support.stored_jobs import VERSION_1, VERSION_1_MODEL, copy_of_version_1, sql

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

FAMILY = "wan22-5b"
CLIP = dict(height=64, width=96, num_frames=5, num_inference_steps=3)
FATAL, WITHHELD = CLIP | dict(num_frames=9), CLIP | dict(num_frames=13)
FATAL_CLIPS = [sys.executable, "-m", "tests.support.fatal_clips"]


def serve(model, store, *flags, **options):
    flags = ("--dtype=float32", "--enforce-eager", "--model-card=none", "--video-store", store, *flags)
    return Server(model, *flags, command=FATAL_CLIPS, **options)


def create(server, settings=CLIP, prompt="a cat", **fields):
    return server.openai.videos.create(prompt=prompt, extra_body=settings, **fields).id


def status(server, job_id):
    return server.openai.videos.retrieve(job_id).status


def finished(server, job_id):
    return server.openai.videos.poll(job_id, poll_interval_ms=20)


def content(server, job_id, variant="video"):
    return server.openai.videos.download_content(job_id, variant=variant).content


def wait_for_trouble(server):
    """The reason, which both routes of readiness give and which liveness ignores."""

    def reason():
        health, ready = (server.http.get(path) for path in ("/health", "/health/ready"))
        return health.status_code == ready.status_code == 503 and ready.json()["reason"]

    found = wait_until(reason)
    assert server.http.get("/health/live").status_code == 200
    return found


@contextmanager
def unmended(store):
    """Holds the lock that a repair needs, so that the trouble lasts however slow the test is."""
    descriptor = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("upgraded")


@pytest.fixture(scope="module")
def old_jobs(store):
    return {record["prompt"]: record for record in copy_of_version_1(store)}


@pytest.fixture(scope="module")
def wan(checkpoint, store, old_jobs, tmp_path_factory):
    environment = cached_as(VERSION_1_MODEL, checkpoint(FAMILY), tmp_path_factory.mktemp("hub"))
    with serve(VERSION_1_MODEL, store, "--enable-sleep-mode", env=environment) as running:
        for record in old_jobs.values():
            finished(running, record["id"])
        wait_until(lambda: sql(store, "SELECT count(clip_checksum) FROM jobs") == [(5,)])  # with no download
        yield running


def test_the_ended_jobs_of_version_1_are_answered_as_before(wan, old_jobs):
    ended = [record for record in old_jobs.values() if record["completed_at"]]
    assert [record["status"] for record in ended] == ["completed", "completed", "failed"]
    assert wan.http.get("/v1/videos", params=dict(order="asc", limit=3)).json()["data"] == ended
    for record in ended[:2]:
        assert content(wan, record["id"]) == (VERSION_1 / "store" / record["file_name"]).read_bytes()
        assert decode_picture(content(wan, record["id"], "thumbnail")).shape == (64, 96, 3)


@pytest.mark.parametrize(
    ("prompt", "was", "picture"),
    [
        ("in progress, from a picture", "in_progress", 3),
        ("queued", "queued", 0),
        ("queued, from a picture", "queued", 4),
    ],
)
def test_the_unfinished_jobs_of_version_1_make_the_right_clips(prompt, was, picture, wan, old_jobs, stock):
    old = old_jobs[prompt]
    job = finished(wan, old["id"])
    assert (old["status"], job.status, job.seed, job.created_at) == (was, "completed", old["seed"], old["created_at"])
    inputs = dict(pictures=[sample_picture(picture, (48, 32))]) if picture else {}
    assert_same_clip(content(wan, job.id), stock(FAMILY).pixels(prompt, job.seed, **inputs, **CLIP), 16)


@pytest.mark.slow
def test_a_job_keeps_its_announced_size_length_and_rate_when_the_defaults_have_changed(checkpoint, stock, tmp_path):
    def defaults(**settings):
        return "--default-sampling-params", json.dumps({"0": settings})

    with serve(checkpoint(FAMILY), tmp_path, *defaults(**CLIP)) as before, before.paused():
        announced = before.openai.videos.create(prompt="a cat")
        before.process.kill()
    with serve(checkpoint(FAMILY), tmp_path, *defaults(**CLIP | dict(width=32, num_frames=9, fps=8))) as after:
        job = finished(after, announced.id)
        assert (job.status, job.size, job.seconds) == ("completed", "96x64", announced.seconds)
        assert_same_clip(content(after, job.id), stock(FAMILY).pixels("a cat", job.seed, **CLIP), 16)


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_clip_is_an_error_that_says_so_until_it_is_put_back(version, wan, old_jobs, store):
    job_id = old_jobs["completed" if version == 1 else "queued"]["id"]
    if version == 1:  # as it was until the server had played it
        sql(store, "UPDATE jobs SET clip_checksum = NULL WHERE id = ?", job_id)
    clip = store / f"{job_id}.mp4"
    whole = clip.read_bytes()

    def assert_refused(code, message):
        for variant in ("video", "thumbnail"):
            with pytest.raises(openai.APIStatusError, match=message) as refusal:
                content(wan, job_id, variant)
            assert refusal.value.status_code == code

    try:
        for damaged in (b"", whole[: len(whole) // 2], whole[:-1], whole[:-6000] + bytes(4096) + whole[-1904:]):
            clip.write_bytes(damaged)
            assert_refused(410, "cut short or changed")
        clip.unlink()
        assert_refused(404, "missing from the store")
        clip.write_bytes(whole)
        assert content(wan, job_id) == whole
        clip.write_bytes(whole + b"\0")  # which still plays, but by now either version has a checksum
        assert_refused(410, "cut short or changed")
    finally:
        clip.write_bytes(whole)


def test_a_jobs_line_has_its_clients_id_and_the_time_of_its_encoding(wan):
    job_id = create(wan, extra_headers={"X-Request-Id": "clip-7"})
    finished(wan, job_id)
    (line,) = wait_until(lambda: [each for each in wan.log.splitlines() if job_id in each and " took " in each])
    assert "[clip-7]" in line
    assert ", encode " in line


def test_sleep_waits_for_a_job_that_has_not_reached_the_engine(wan):
    photo = as_file(sample_picture(1, (3000, 2000)))  # which is still being decoded when the sleep comes
    job_ids = [create(wan, input_reference=photo) for _ in range(2)]
    assert wan.http.post("/v1/omni/sleep").json()["acks"][0]["state"] == "asleep"
    statuses = [status(wan, job_id) for job_id in job_ids]
    wan.http.post("/v1/omni/wakeup").raise_for_status()
    assert statuses == ["completed", "completed"]


def test_a_withheld_clip_has_openais_code(wan):
    job = finished(wan, create(wan, WITHHELD))
    assert (job.status, job.error.code) == ("failed", "moderation_blocked")


def test_a_deleted_database_shows_in_health_with_no_request_and_no_job_is_lost(wan, store, stock):
    picture, ids = sample_picture(), [job.id for job in wan.openai.videos.list()]
    with wan.paused(), unmended(store):
        job_id = create(wan, input_reference=as_file(picture))
        wait_until(lambda: status(wan, job_id) == "in_progress")
        (store / "jobs.sqlite").unlink()
        assert wait_for_trouble(wan).startswith("the video store cannot be used: the ")
        assert "the job database has been deleted" in wan.log
        assert status(wan, job_id) == "in_progress"
    wan.wait_until_healthy()
    job = finished(wan, job_id)
    assert_same_clip(content(wan, job_id), stock(FAMILY).pixels("a cat", job.seed, pictures=[picture], **CLIP), 16)
    assert [job.id for job in wan.openai.videos.list()] == [job_id, *ids]


@pytest.mark.slow
def test_a_store_that_hangs_shows_in_health_and_refuses_requests(wan, store):
    with closing(sqlite3.connect(store / "jobs.sqlite", timeout=60)) as database:
        database.execute("BEGIN EXCLUSIVE")
        refused = wan.http.post("/v1/videos", json=dict(CLIP, prompt="never accepted"))
        assert (refused.status_code, "has not answered" in refused.text) == (507, True)
        assert "has not answered" in wait_for_trouble(wan)
    wan.wait_until_healthy()
    assert "never accepted" not in [job.prompt for job in wan.openai.videos.list()]


@pytest.mark.slow
def test_an_idle_server_finds_its_database_cut_short_and_keeps_its_clips(checkpoint, tmp_path):
    with serve(checkpoint(FAMILY), tmp_path) as server:
        job_id = finished(server, create(server)).id
        clip = content(server, job_id)
        with unmended(tmp_path):
            os.truncate(tmp_path / "jobs.sqlite", 5000)
            assert "the job database" in wait_for_trouble(server)
        server.wait_until_healthy()
        assert content(server, job_id) == clip
        assert finished(server, create(server)).status == "completed"
    assert len(list(tmp_path.glob("jobs.sqlite.damaged-*[0-9]"))) == 1


@pytest.mark.slow
def test_a_job_that_kills_the_server_fails_at_the_fifth_start_and_the_next_finishes(checkpoint, stock, tmp_path):
    with serve(checkpoint(FAMILY), tmp_path, "--max-num-seqs=1", "--scheduling-policy=fifo") as server:
        with server.paused():
            guilty, innocent = create(server, FATAL), create(server, CLIP)
        assert server.process.wait(180) == -signal.SIGKILL
    for _ in range(3):
        with serve(checkpoint(FAMILY), tmp_path, wait=False) as server:
            assert server.process.wait(180) == -signal.SIGKILL
    with serve(checkpoint(FAMILY), tmp_path) as server:
        failed, job = finished(server, guilty), finished(server, innocent)
        assert (failed.status, failed.error.code) == ("failed", "generation_failed")
        assert "the server went down 4 times while it worked on this job" in failed.error.message
        assert_same_clip(content(server, innocent), stock(FAMILY).pixels("a cat", job.seed, **CLIP), 16)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["SIGINT", "SIGTERM", "loading", "waiting"])
def test_an_end_that_a_job_had_no_part_in_leaves_no_mark_on_it(end, checkpoint, tmp_path):
    faults, store = Faults(tmp_path / "faults"), tmp_path / "store"
    flags = ("--shutdown-timeout=0.5", "--max-num-seqs=1", "--scheduling-policy=fifo")
    faults.arm("wait", at=2)
    with serve(checkpoint(FAMILY), store, *flags, env=faults.env) as server:
        if end == "waiting":
            with server.begin("/v1/videos/sync", prompt="ahead", **CLIP):
                wait_until(lambda: server.readiness()["running"])
                job_id = create(server)
                wait_until(lambda: server.open_requests() == 2 and not (store / "running" / job_id).exists())
                server.process.kill()
        else:
            job_id = create(server)
            wait_until(lambda: status(server, job_id) == "in_progress")
            server.process.send_signal(signal.SIGTERM if end == "SIGTERM" else signal.SIGINT)
        server.process.wait(120)
    if end == "loading":
        faults.arm("wait", at="start")
        with serve(checkpoint(FAMILY), store, env=faults.env, wait=False) as server:
            wait_until(server.health)
            assert status(server, job_id) == "queued"
            server.process.kill()
    with serve(checkpoint(FAMILY), store) as server:
        assert finished(server, job_id).status == "completed"
    assert sql(store, "SELECT json_extract(attempts, '$.crashes') FROM jobs") == [(0,)]
