"""The output store: in a folder, and on a real S3 server."""

import asyncio
import io
import socket
import sys
import time
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from impasto.errors import ConfigError, OverloadedError, StorageError
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.budget import Budget
from impasto.server.job_store import JobStore
from impasto.server.outbound.destinations import DestinationOptions, Destinations
from impasto.server.outputs import layout
from impasto.server.outputs.backend import OutputStoreError
from impasto.server.outputs.pictures import StoredPictures
from impasto.server.outputs.store import OutputStore
from impasto.server.stored_jobs.job import StoredJob
from impasto.server.video_jobs import VideoJobs
from tests.server.test_video_jobs import content, create, finished, serve
from tests.support.receiver import SECRET, Receiver
from tests.support.recipes import blocks, section, served_by
from tests.support.s3 import S3Server, aws_environment, refusing_endpoint
from tests.support.server import Server, impasto, wait_until
from tests.support.stock import decode_picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

JOB = "video_gen_" + "a" * 40
HOUR = 3600


@pytest.fixture(scope="module", autouse=True)
def down():
    """The settings of a store that is down. They are the default here, so that no client reaches another."""
    with refusing_endpoint() as url, pytest.MonkeyPatch.context() as patch:
        for name, value in aws_environment(url).items():
            patch.setenv(name, value)
        yield aws_environment(url)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as running:
        yield running


def files(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def keep(pictures, *contents):
    return asyncio.run(pictures.keep(list(contents), "png", HOUR))


def get(pictures, name, budget=None):
    return asyncio.run(pictures.get(name, budget or Budget(100, "--max-output-bytes")))


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"impasto:{name} "))


def picture_path(server, **body):
    answer = server.generate(prompt="a cat", response_format="url", **body).raise_for_status()
    return urlsplit(answer.json()["data"][0]["url"]).path


@pytest.mark.parametrize(
    "location",
    ["", "s3://", "s3:/bucket", "S3://bucket", "gs://bucket", "s3://a:hush@bucket", "s3://bucket/../x", "s3://abc?x"],
)
def test_a_malformed_location_is_refused(location):
    with pytest.raises(ConfigError, match="--output-store must be") as refusal:
        OutputStore(location)
    assert "hush" not in str(refusal.value)


def test_a_missing_library_and_unusable_folders_are_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "impasto.server.outputs.s3", raising=False)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ConfigError, match=r"pip install 'impasto\[s3\]'"):
        OutputStore("s3://bucket")
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="--output-store"):
        OutputStore(str(tmp_path / "file"))
    with pytest.raises(ConfigError, match="--output-spool"):
        StoredPictures(OutputStore(str(tmp_path / "store")), tmp_path / "file", 1)


def test_pictures_wait_in_a_bounded_spool_which_the_next_process_empties(tmp_path):
    folder, spool = tmp_path / "store", tmp_path / "spool"
    pictures = StoredPictures(OutputStore(str(folder)), spool, 6)
    folder.rename(tmp_path / "unmounted")
    pictures.check_room()
    names = keep(pictures, b"first", b"second")
    assert ([get(pictures, name) for name in names], pictures.backlog) == ([b"first", b"second"], 2)
    with pytest.raises(StorageError, match="--output-spool-size"):
        pictures.check_room()
    with pytest.raises(OutputStoreError):
        pictures.upload_spooled(time.time())
    heir = StoredPictures(OutputStore(str(folder)), spool, 6)
    assert heir.spooled_bytes == 11
    heir.upload_spooled(time.time())
    heir.check_room()
    assert (files(spool), files(folder)) == ([], sorted(f"v1/pictures/{name}" for name in names))
    assert get(heir, names[1]) == b"second"


def test_a_broken_spool_is_passed_by(tmp_path):
    pictures = StoredPictures(OutputStore(str(tmp_path / "store")), tmp_path / "spool", 100)
    (tmp_path / "spool").rename(tmp_path / "gone")
    assert get(pictures, *keep(pictures, b"picture")) == b"picture"


def test_a_picture_is_read_only_within_the_output_budget(tmp_path):
    pictures = StoredPictures(OutputStore(str(tmp_path / "store")), tmp_path / "spool", 100)
    (name,) = keep(pictures, b"picture")
    budget = Budget(10, "--max-output-bytes")
    assert (get(pictures, name, budget), budget.used) == (b"picture", 0)
    budget.take(5)
    with pytest.raises(OverloadedError):
        get(pictures, name, budget)


def test_no_name_leaves_the_prefix_and_only_what_is_due_and_ours_is_deleted(tmp_path):
    store = OutputStore(str(tmp_path / "store"))
    pictures = StoredPictures(store, tmp_path / "spool", 100)
    (fresh,) = keep(pictures, b"fresh")
    expired = layout.new_picture_name(1000, "png")
    ours = [layout.picture_key(expired), layout.expiry_key(JOB, 1000), layout.record_key(JOB), layout.clip_key(JOB)]
    for key in [*ours, "v1/pictures/0-another's.png", "secret.png"]:
        store.backend.put(key, io.BytesIO(b"x"))
    for name in (expired, "../../secret.png", f"{fresh}/../{fresh}", f"../pictures/{fresh}", f"{fresh}\n", ""):
        assert get(pictures, name) is None
    store.sweep(time.time())
    assert files(tmp_path / "store") == ["secret.png", "v1/pictures/0-another's.png", f"v1/pictures/{fresh}"]
    store.sweep(time.time() + 2 * HOUR)
    assert f"v1/pictures/{fresh}" not in files(tmp_path / "store")


def test_a_probe_that_lands_after_its_deletion_is_swept(tmp_path):
    store = OutputStore(str(tmp_path))
    store.backend.put(layout.PROBE, io.BytesIO(b"probe"))
    store.sweep(time.time() + HOUR)
    assert files(tmp_path) == []


@pytest.fixture
def jobs_on(tmp_path):
    """Makes a server's jobs, on a video store of their own and the shared output store."""
    with closing(Destinations(DestinationOptions(str(tmp_path / "store"), tmp_path / "spool"))) as destinations:

        def make(folder, model="wan"):
            store = JobStore(tmp_path / folder, model, "here", destinations.names)
            return VideoJobs(None, AdmissionControl(None), store, model, HOUR, destinations)

        yield make


def complete(jobs):
    jobs._keeper.add(StoredJob(dict(id=JOB, expires_at=None), {}, customer="ada"))
    jobs._keeper.complete(JOB, {}, jobs.store.write_file(JOB, b"clip"), time.time())


def test_a_copy_keeps_its_customer_and_its_model(jobs_on, tmp_path):
    async def scenario():
        first, second = jobs_on("first"), jobs_on("second")
        complete(first)
        await first._copies.update(JOB)
        record = await first.get(JOB)
        assert await jobs_on("third", "ltx").get(JOB) is None
        assert await second.get(f"../videos/{JOB}") is None
        for _ in ("from the output store", "from the video store"):
            found = [await second.get(JOB, visible) for visible in (None, ["ada"], ["bob", None])]
            assert found == [record, record, None]
            assert await asyncio.gather(second.has_clip(JOB), second.has_clip(JOB)) == [True, True]
        assert await second.is_intact(record)
        await second.delete(JOB)
        assert (await second.get(JOB), await second.has_clip(JOB)) == (None, False)  # before the store has heard
        await second._copies.update(JOB)

    asyncio.run(scenario())
    assert files(tmp_path / "store") == []


def test_a_job_that_is_deleted_during_its_upload_leaves_nothing(jobs_on, tmp_path, monkeypatch):
    jobs = jobs_on("videos")
    complete(jobs)
    put = jobs._copies._backend.put

    def put_and_delete(key, content):
        put(key, content)
        if key.endswith(".mp4"):
            jobs.store.delete(JOB)

    monkeypatch.setattr(jobs._copies._backend, "put", put_and_delete)
    asyncio.run(jobs._copies.update(JOB))
    assert files(tmp_path / "store") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["s3://no-such-bucket/a"], {}, "the bucket does not exist"),
        (["s3://my-bucket/a"], {"AWS_SECRET_ACCESS_KEY": "wrong"}, "it refuses the credentials"),
        (["s3://my-bucket/a"], {"AWS_ACCESS_KEY_ID": "wrong"}, "it refuses the credentials"),
        (["s3://my-bucket/a", "--output-spool-size=much"], {}, "--output-spool-size must be"),
    ],
)
def test_a_store_that_is_wrongly_set_up_stops_the_start(flags, variables, message, s3):
    ended = impasto("serve", "--port=0", "--output-store", *flags, env=s3.env | variables, timeout=120)
    assert (ended.returncode != 0, message in ended.stderr, "Traceback" in ended.stderr) == (True, True, False)


@pytest.mark.slow
def test_a_store_that_accepts_connections_and_never_answers_is_only_down(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in aws_environment(f"http://127.0.0.1:{silent.getsockname()[1]}").items():
            monkeypatch.setenv(name, value)
        assert "ReadTimeoutError" in OutputStore("s3://my-bucket").trouble


@pytest.mark.slow
def test_the_recipe(s3, tmp_path, capsys):
    recipe = section("recipes.md", "Keep results in a bucket", {"http://localhost:8333": s3.url})
    words, variables = served_by(blocks(recipe, "sh")[0])
    with Server(*words, "--output-spool", tmp_path / "first", env=s3.env | variables) as first:
        exec(blocks(recipe, "python")[0].replace("http://localhost:8000", first.url), {})
        path = urlsplit(capsys.readouterr().out.strip()).path
        picture = first.http.get(path).content
        wait_until(lambda: s3.keys(words[-1]) == [f"v1/pictures/{path.rpartition('/')[2]}"])
        first.process.kill()
    with Server(*words, "--output-spool", tmp_path / "second", env=s3.env | variables) as second:
        answer = second.http.get(path)
        assert (answer.content, answer.headers["Content-Type"]) == (picture, "image/png")
        assert decode_picture(picture).ndim == 3
        assert second.http.get(path.replace(".png", ".webp")).status_code == 404


@pytest.mark.slow
def test_a_picture_that_was_made_while_the_store_was_down_outlasts_a_kill_and_another_expires(s3, down, tmp_path):
    store = s3.new_store()
    flags = ("demo", "--output-store", store, "--output-spool", tmp_path, "--image-url-memory=1")
    with Server(*flags, "--output-spool-size=1", env=down) as server:
        path = picture_path(server)
        picture = server.http.get(path).raise_for_status().content
        assert server.generate(prompt="a cat", response_format="url").status_code == 507
        assert server.generate(prompt="a cat").status_code == 200
        assert server.http.get(path.replace(".png", ".webp")).status_code == 503
        names = ("output_store_up", 'output_store_backlog{kind="picture"}', "output_spool_bytes")
        assert [metric(server, name) for name in names] == [0, 1, len(picture)]
        wait_until(lambda: "Waiting for the output store: 1 pictures" in server.log)
        assert path.rpartition("-")[2] not in server.log
        server.process.kill()
    with Server(*flags, "--image-url-ttl=2", env=s3.env) as server:
        wait_until(lambda: files(tmp_path) == [])
        assert server.http.get(path).content == picture
        brief = picture_path(server)
        wait_until(lambda: server.http.get(brief).status_code == 404 and files(tmp_path) == [])
        wait_until(lambda: s3.keys(store) == [f"v1/pictures/{path.rpartition('/')[2]}"])


@pytest.mark.slow
def test_jobs_and_deletions_wait_out_the_store_and_a_replaced_pod_answers(s3, down, checkpoint, tmp_path):
    store = s3.new_store()

    def start(pod, env, *flags):
        return serve(checkpoint, tmp_path / pod, "--output-store", store, *flags, env=env)

    with start("first", s3.env) as server:
        deleted = finished(server, create(server))
        drained = create(server)
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert {layout.clip_key(deleted.id), layout.clip_key(drained.id)} <= set(s3.keys(store))

    with start("first", down) as server:
        job = finished(server, create(server))
        clip = content(server, job)
        assert server.openai.videos.delete(deleted.id).deleted
        assert server.http.get(f"/v1/videos/{deleted.id}").status_code == 404
        wait_until(lambda: metric(server, 'output_store_backlog{kind="video"}') == 2)
        server.process.kill()
    with start("first", s3.env):
        wait_until(lambda: layout.record_key(job.id) in (keys := s3.keys(store)) and deleted.id not in str(keys))

    with Receiver(on_event=lambda event: s3.keys(store)) as receiver:
        flags = ("--video-ttl=20", "--webhook-url", receiver.url, "--webhook-secret", SECRET)
        with start("second", s3.env, *flags) as server:
            brief = create(server)
            assert server.openai.videos.retrieve(job.id) == job
            route = f"/v1/videos/{job.id}/content"
            assert server.http.head(route).headers["Content-Length"] == str(len(clip))
            part = server.http.get(route, headers={"Range": "bytes=4-19"})
            assert (part.status_code, part.content, content(server, job)) == (206, clip[4:20], clip)
            assert decode_picture(server.http.get(route, params={"variant": "thumbnail"}).content).shape == (64, 96, 3)
            for each in (job, drained):
                assert server.openai.videos.delete(each.id).deleted
                assert server.http.get(f"/v1/videos/{each.id}").status_code == 404
            wait_until(lambda: (receiver.tries and s3.keys(store) == []) or time.sleep(0.2))
            assert receiver.taken() == [("video.completed", brief.id)]
            assert layout.record_key(brief.id) in receiver.tries[0].found
