"""The playground with video models: jobs that outlast the connection and the page, and video and sound as inputs."""

import pytest

from tests.server.playground.page import PLAIN
from tests.support.clips import as_video, sample_frames
from tests.support.minimax_h3 import film, stereo
from tests.support.requests import as_recording, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import decode_clip

pytestmark = pytest.mark.slow

CLIP = dict(prompt="a boat", width=96, height=64, num_frames=9, num_inference_steps=2)


@pytest.fixture(scope="module")
def wan(checkpoint, tmp_path_factory):
    with Server(checkpoint("wan21"), *PLAIN, "--video-store", tmp_path_factory.mktemp("videos")) as server:
        yield server


@pytest.fixture(scope="module")
def minimax(checkpoint, tmp_path_factory):
    store = tmp_path_factory.mktemp("videos")
    with Server(checkpoint("minimax-h3"), *PLAIN, "--video-store", store, "--embed-settings") as server:
        yield server


def frames(path):
    return decode_clip(path.read_bytes())[0]


def jobs(server):
    return {job["id"]: job["status"] for job in server.http.get("/v1/videos").json()["data"]}


def begin_job(page, server):
    """Its id, once the page has it too. The server must be paused."""
    earlier = jobs(server)
    page.fill(**CLIP)
    page.click("#generate")
    page.wait(lambda: page.text("#status") in ("Queued", "0%"))
    (job,) = jobs(server).keys() - earlier
    return job


def test_a_video_plays_and_its_command_and_its_download_make_it_again(page, wan):
    page.visit(wan)
    assert page.value("#num_frames") == "81"
    page.fill(**CLIP)
    file = page.generate()
    made = frames(file)
    assert made.shape == (9, 64, 96, 3)
    page.wait(lambda: page.find("video").get_property("currentTime"))
    assert page.find("video").get_property("videoWidth") == 96
    assert (frames(page.run_command()) == made).all()

    page.reload()
    assert (frames(page.result()) == made).all()  # the server still has it
    page.restore(file)
    assert (frames(page.generate()) == made).all()


def test_a_job_is_followed_through_a_lost_connection_and_a_reload(page, wan):
    page.visit(wan)
    with wan.paused():
        job = begin_job(page, wan)
        with page.relay.cut():
            page.wait_for_text("#status", "Still asking for the job: the server does not answer")
        page.wait(lambda: page.text("#status") in ("Queued", "0%"))
        page.reload()
        page.wait(lambda: page.text("#status") in ("Queued", "0%"))
        assert page.text("#title") == "a boat"
    assert page.result().read_bytes() == wan.http.get(f"/v1/videos/{job}/content").content
    assert page.errors() == {}


def test_a_job_is_called_cancelled_only_when_the_server_has_deleted_it(page, wan):
    page.visit(wan)
    with wan.paused():
        job = begin_job(page, wan)
        with page.relay.cut():
            page.click("#cancel")
            page.wait_for_text("#status", "Not cancelled yet")
            assert job in jobs(wan)
        page.wait_for_text("#status", "Cancelled")
        assert job not in jobs(wan)
    wait_until(lambda: not wan.open_requests())


def test_a_job_that_someone_else_deletes_is_said_to_be_gone(page, wan):
    page.visit(wan)
    with wan.paused():
        wan.http.delete(f"/v1/videos/{begin_job(page, wan)}")
        page.wait_for_text("#status", "Gone from the server")
    assert page.errors() == {"error": "The job was cancelled elsewhere, or has expired."}


def test_a_job_is_gone_when_the_server_comes_back_with_a_model_for_pictures(page, wan):
    page.visit(wan)
    with Server("demo", *PLAIN) as demo, wan.paused():
        job = begin_job(page, wan)
        page.relay.lead_to(demo.port)
        page.wait_for_text("#status", "Gone from the server")
        page.wait_for_text("#notice", "The form is now for demo")
        assert not page.find("#num_frames").is_displayed()
        wan.http.delete(f"/v1/videos/{job}")


def test_a_clip_starts_from_a_video_at_that_videos_size_and_length(page, wan, tmp_path):
    (tmp_path / "a.txt").write_text("words")
    (tmp_path / "a.mp4").write_bytes(as_video(sample_frames(5, (64, 96))))
    page.visit(wan)
    page.choose_files("#video_reference", tmp_path / "a.txt")
    assert page.wait(page.errors)["video_reference-error"].startswith("a.txt is not an MP4")
    page.add("video_reference", tmp_path / "a.mp4")
    page.fill(prompt="snow", num_inference_steps=4, strength=0.5)
    made = frames(page.generate())
    assert made.shape == (5, 96, 64, 3)
    assert (frames(page.run_command()) == made).all()


def test_sound_video_and_a_picture_are_references_and_the_clips_record_asks_for_them(page, minimax, tmp_path):
    files = dict(reference_images=tmp_path / "a.png", video_reference=tmp_path / "a.mp4", audio=tmp_path / "a.wav")
    sample_picture().save(files["reference_images"])
    files["video_reference"].write_bytes(film(0, 24, 24, True))
    files["audio"].write_bytes(as_recording(stereo(2, 0.5)))
    fields = CLIP | dict(num_frames=22, num_inference_steps=3, seed=1)
    uploads = {field: path.read_bytes() for field, path in files.items()}
    expected = tmp_path / "expected.mp4"
    expected.write_bytes(minimax.http.post("/v1/videos/sync", data=fields, files=uploads).raise_for_status().content)

    page.visit(minimax)
    assert "Sound: audio 1 must be added again" in page.restore(expected)
    page.choose_files("#audio", files["reference_images"])
    page.wait_for_text("#audio-error", "a.png is not a recording")
    page.click("#image-files button")  # a record does not say which of its pictures were references
    for field, path in files.items():
        page.add(field, path)
    assert (frames(page.generate()) == frames(expected)).all()
    assert (frames(page.run_command()) == frames(expected)).all()
