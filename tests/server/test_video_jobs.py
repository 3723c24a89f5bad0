"""`/v1/videos` through the OpenAI SDK, across kills, and with several servers on one store."""

import asyncio
import resource
import sqlite3
from contextlib import closing

import numpy as np
import openai
import psutil
import pytest

from impasto.errors import ConfigError
from impasto.media.videos import encode_video
from impasto.request import Sound
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.job import StoredJob
from impasto.server.video_jobs import VideoJobs
from tests.support.rank import Rank
from tests.support.requests import as_file, mixed_requests, plain_request, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_clip, decode_clip, decode_picture, decode_sound

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

FAMILY = "wan22-5b"  # which takes a picture, or none
CLIP = dict(height=64, width=96, num_frames=5, num_inference_steps=2)
LONG = dict(height=256, width=256, num_frames=33, num_inference_steps=200)
IN_TURN = "--max-num-seqs=1", "--scheduling-policy=fifo"  # so that a short job waits behind a long one


def serve(checkpoint, store, *flags, family=FAMILY, **options):
    flags = ("--dtype=float32", "--enforce-eager", "--model-card=none", "--video-store", store, *flags)
    return Server(checkpoint(family), *flags, **options)


def create(server, settings=CLIP, **fields):
    return server.openai.videos.create(prompt="a cat", extra_body=settings, **fields)


def finished(server, job):
    return server.openai.videos.poll(job.id, poll_interval_ms=20)


def content(server, job):
    return server.openai.videos.download_content(job.id).content


def listed(server, **query):
    return [job.id for job in server.openai.videos.list(**query)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def wan(checkpoint, store):
    with serve(checkpoint, store, *IN_TURN) as running:
        yield running


def test_a_job_from_creation_to_deletion(wan, stock, store):
    job = create(wan, dict(num_inference_steps=2, seed=3, fps=8), size="96x64", seconds="1")
    assert (job.status, job.progress, job.size, job.seconds, job.object) == ("queued", 0, "96x64", "1", "video")
    done = finished(wan, job)
    assert (done.status, done.progress, done.num_frames, done.error) == ("completed", 100, 9, None)
    assert done.expires_at - done.completed_at in (86400, 86401, 86402)
    assert_same_clip(content(wan, job), stock(FAMILY).pixels("a cat", 3, **CLIP | dict(num_frames=9)), 8)
    thumbnail = wan.openai.videos.download_content(job.id, variant="thumbnail").content
    assert decode_picture(thumbnail).shape == (64, 96, 3)
    assert wan.http.get(f"/v1/videos/{job.id}/content", headers={"Range": "bytes=0-9"}).status_code == 206
    assert wan.openai.videos.delete(job.id).deleted
    assert not list(store.glob(f"{job.id}*"))
    for call in (wan.openai.videos.retrieve, wan.openai.videos.delete, wan.openai.videos.download_content):
        with pytest.raises(openai.NotFoundError):
            call(job.id)


def test_a_picture_starts_the_clip_and_gives_its_shape(wan, stock):
    picture = sample_picture()
    job = finished(wan, create(wan, input_reference=as_file(picture)))
    assert_same_clip(content(wan, job), stock(FAMILY).pixels("a cat", job.seed, pictures=[picture], **CLIP), 16)
    tall = create(wan, dict(num_inference_steps=200), input_reference=as_file(sample_picture(size=(100, 400))))
    assert tall.size == "320x1248"
    wan.openai.videos.delete(tall.id)


def test_progress_is_true_and_deleting_stops_the_work(wan, store):
    first, second = create(wan, LONG), create(wan)
    seen = set()
    wait_until(lambda: seen.add(wan.openai.videos.retrieve(first.id).progress) or len(seen) > 2)
    assert max(seen) < 50
    assert [wan.openai.videos.retrieve(job.id).status for job in (first, second)] == ["in_progress", "queued"]
    with pytest.raises(openai.NotFoundError, match="not ready"):
        content(wan, first)
    wan.openai.videos.delete(first.id)
    assert finished(wan, second).status == "completed"
    assert not list(store.glob(f"{first.id}*"))


def test_the_list_has_pages_in_either_order(wan):
    earlier = listed(wan, order="asc")
    ids = [finished(wan, create(wan)).id for _ in range(3)]
    assert listed(wan, order="asc", limit=2) == earlier + ids == listed(wan, limit=1)[::-1]
    page = wan.http.get("/v1/videos", params=dict(limit=1, after=ids[2])).json()
    assert (page["first_id"], page["last_id"], page["has_more"]) == (ids[1], ids[1], True)
    assert listed(wan, after="unknown") == []
    for job in wan.openai.videos.list(limit=1):
        wan.openai.videos.delete(job.id)
    assert listed(wan) == []


@pytest.mark.parametrize(("method", "arguments"), [("get", ["a"]), ("listed", [])])
def test_a_job_that_was_seen_completed_stays_so_while_its_end_is_saved(method, arguments, tmp_path, monkeypatch):
    store = JobStore(tmp_path, "wan", "127.0.0.1:1")
    jobs, read = VideoJobs(None, None, store, "wan", 60), getattr(store, method)
    ended = dict(id="a", status="completed", expires_at=2**33)
    jobs._keeper.add(StoredJob(ended | dict(status="in_progress", expires_at=None), {}))
    jobs._keeper.jobs["a"].record = ended  # as when it could not be saved
    saves = []

    def overtaken_read(*arguments):
        rows = read(*arguments)
        saves.append(jobs._thread.submit(jobs._keeper.check, 0))
        return rows

    monkeypatch.setattr(store, method, overtaken_read)
    assert asyncio.run(getattr(jobs, method)(*arguments)) in (ended, [ended])
    saves[0].result()
    assert read(*arguments) in (ended, [ended])


def test_the_same_frames_make_the_same_file_with_its_index_first_and_no_sound_beyond_the_end():
    random = np.random.default_rng(0)
    frames, samples = random.integers(0, 256, (9, 64, 96, 3), np.uint8), random.random((1, 16000), np.float32) - 0.5
    (file,) = {encode_video(frames, 24, Sound(samples, 16000)) for _ in range(10)}
    assert file.index(b"moov") < file.index(b"mdat")
    assert 6000 <= decode_sound(file)[0].shape[1] <= 6000 + 1024
    assert len(decode_clip(encode_video(np.resize(frames, (1025, 16, 16, 3)), 1, Sound(samples, 16000)))[0]) == 1025


def test_a_last_image_alone_is_refused(wan):
    response = wan.http.post("/v1/videos", data=dict(prompt="a"), files=dict(last_image=b"picture"))
    assert (response.status_code, "needs a first image" in response.text) == (400, True)


def test_a_bad_job_is_refused_before_it_is_accepted(wan):
    before = listed(wan)
    for fields, message in [(dict(size="50x64"), "multiple of 32"), (dict(input_reference=b"text"), "not a picture")]:
        with pytest.raises(openai.BadRequestError, match=message):
            create(wan, {}, **fields)
    assert listed(wan) == before


@pytest.mark.slow
def test_jobs_survive_a_kill_and_leave_another_servers_alone(wan, checkpoint, stock, store):
    picture, theirs = sample_picture(), finished(wan, create(wan))
    with serve(checkpoint, store, *IN_TURN) as doomed:
        old = finished(doomed, create(doomed))
        clip = content(doomed, old)
        running, waiting = create(doomed, LONG), create(doomed, input_reference=as_file(picture))
        wait_until(lambda: doomed.openai.videos.retrieve(running.id).progress)
        assert listed(doomed) == [waiting.id, running.id, old.id]
        doomed.process.kill()
    with serve(checkpoint, store) as again:  # on another port
        assert listed(again) == [waiting.id, running.id, old.id]
        assert content(again, old) == clip
        assert f"{running.id} was at work when the server went down" in again.log
        again.openai.videos.delete(running.id)
        assert finished(again, waiting).status == "completed"
        resumed = content(again, waiting)
        assert_same_clip(resumed, stock(FAMILY).pixels("a cat", waiting.seed, pictures=[picture], **CLIP), 16)
    with serve(checkpoint, store, "--video-ttl=1") as forgetful:
        brief = create(forgetful)
        wait_until(lambda: listed(forgetful) == [waiting.id, old.id])  # which keep the expiry that they were given
        wait_until(lambda: not list(store.glob(f"{brief.id}*")))
        assert "vllm_omni:requests_success_total 1.0" in forgetful.http.get("/metrics").text
    assert theirs.id in listed(wan)
    assert old.id not in listed(wan)
    assert content(wan, theirs)


def test_a_full_disk_fails_the_job_clearly_and_the_server_recovers(wan, store):
    """A limit on file sizes makes writes fail as a full disk does, and needs no privileges."""
    process, limits = psutil.Process(wan.process.pid), resource.getrlimit(resource.RLIMIT_FSIZE)
    with wan.paused():
        job = create(wan)
        wait_until(lambda: wan.open_requests() == 1)
        process.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        failed = finished(wan, job)
        assert (failed.status, failed.error.code) == ("failed", "storage_failed")
        assert "could not be stored" in failed.error.message
        assert wan.http.get(f"/v1/videos/{job.id}/content").status_code == 422
        assert wan.http.post("/v1/videos", data=dict(CLIP, prompt="a")).status_code == 507
        assert "the video store cannot be used" in wan.readiness()["reason"]
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, limits)
    wan.wait_until_healthy()
    assert not list(store.glob(f"{job.id}*"))
    assert finished(wan, create(wan)).status == "completed"
    wait_until(lambda: JobStore(store, str(wan.model), "reader").get(job.id)["status"] == "failed")


def test_a_store_of_version_1_opens_and_a_newer_one_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript(VERSION_1)
    store = JobStore(tmp_path, "wan", "127.0.0.1:1")
    assert store.unfinished() == [({"id": "a"}, {"prompt": "a cat", "settings": {}, "generator_device": None})]
    assert store.uploads("a") == Uploads([b"\x01"], b"\x02", [b"\x03"])
    with pytest.raises(ConfigError, match="another server"):
        JobStore(tmp_path, "wan", "127.0.0.1:1")
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    before = (tmp_path / "jobs.sqlite").read_bytes()
    with pytest.raises(ConfigError, match="a newer Impasto wrote it"):
        JobStore(tmp_path, "wan", "127.0.0.1:2")
    assert (tmp_path / "jobs.sqlite").read_bytes() == before


VERSION_1 = """
CREATE TABLE jobs (position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, model TEXT NOT NULL,
    origin TEXT NOT NULL, owner TEXT NOT NULL, request TEXT NOT NULL, record TEXT NOT NULL, expires_at REAL);
CREATE TABLE inputs (job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, kind TEXT NOT NULL,
    position INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (job, kind, position));
INSERT INTO jobs VALUES (1, 'a', 'wan', '127.0.0.1:8000', '127.0.0.1:8000',
    '{"prompt": "a cat", "settings": {}, "generator_device": null}', '{"id": "a"}', NULL);
INSERT INTO inputs VALUES ('a', 'picture', 0, x'01'), ('a', 'mask', 0, x'02'), ('a', 'voice', 0, x'03');
PRAGMA user_version = 1;
"""


@pytest.mark.parametrize("family", ["ltx2", "ltx23"])
def test_the_sound_is_stocks(family, checkpoint, stock):
    requests = mixed_requests(family)
    for request, output in zip(requests, Rank(checkpoint(family)).outputs(requests), strict=True):
        expected = stock(family).call(**request, output_type="np").audio[0].numpy()
        assert expected.std() > 0.02
        np.testing.assert_allclose(output.sound.samples, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_the_file_has_the_sound(checkpoint, stock, tmp_path):
    request = plain_request("ltx2", num_frames=25)
    expected = stock("ltx2").call(**request, output_type="np").audio[0].numpy()
    with serve(checkpoint, tmp_path, family="ltx2") as ltx:
        job = finished(ltx, ltx.openai.videos.create(prompt=request.pop("prompt"), extra_body=request))
        file = content(ltx, job)
        silent = ltx.http.post("/v1/videos/sync", data=dict(request, prompt="a cat", generate_sound=False)).content
    samples, stream = decode_sound(file)
    assert (stream, decode_clip(file)[1], decode_sound(silent)) == (("aac", 24000), ("h264", "yuv420p", 24), None)
    assert np.corrcoef(samples[:, : expected.shape[1]].ravel(), expected.ravel())[0, 1] > 0.9
