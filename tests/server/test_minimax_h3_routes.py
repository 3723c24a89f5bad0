"""MiniMax-H3 over HTTP, from Python and from the command line, with the fields that vLLM-Omni's clients send."""

import json

import numpy as np
import pytest

from impasto import Omni
from impasto.media.input_videos import read_video
from impasto.media.sounds import read_voice
from impasto.media.videos import encode_video
from tests.support.minimax_h3 import FAMILY, RATE, film, stereo
from tests.support.rank import Rank
from tests.support.requests import as_file, as_recording, sample_picture
from tests.support.server import Server, impasto, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_sound

pytestmark = pytest.mark.slow

CLIP = dict(prompt="a cat", seed=1, height=64, width=96, num_frames=22, num_inference_steps=3)
PICTURE = sample_picture()
FILMS = [film(0, 30, 30, True), film(1, 14, 24, False)]
RECORDING = as_recording(stereo(2, 0.5, 44_100))


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    store = tmp_path_factory.mktemp("videos")
    with Server(checkpoint(FAMILY), "--dtype=float32", "--enforce-eager", "--video-store", store) as running:
        yield running


@pytest.fixture(scope="module")
def rank(checkpoint):
    return Rank(checkpoint(FAMILY))


@pytest.fixture(scope="module")
def from_references(rank):
    given = dict(pictures=[PICTURE], videos=list(map(read_video, FILMS)), voices=[read_voice(RECORDING)])
    return rank.outputs([CLIP | given])[0]


def assert_file_of(file, output):
    assert_same_clip(file, output.data, 24)
    samples, (_, rate) = decode_sound(file)
    expected, _ = decode_sound(encode_video(output.data, 24, output.sound))
    assert (rate, len(samples)) == (RATE, 2)
    assert np.abs(samples - expected).mean() < 0.2 * np.abs(expected).mean()


def test_a_job_takes_mixed_references_in_one_field(server, from_references):
    files = [("input_references", data) for data in (FILMS[0], as_file(PICTURE), FILMS[1])]
    fields = CLIP | dict(extra_params=json.dumps(dict(task="ref2va")))
    job = server.http.post("/v1/videos", data=fields, files=[*files, ("audio_reference", RECORDING)]).json()
    assert (job["num_frames"], job["fps"]) == (22, 24)
    wait_until(lambda: server.http.get(f"/v1/videos/{job['id']}").json()["status"] in ("completed", "failed"))
    assert_file_of(server.http.get(f"/v1/videos/{job['id']}/content").content, from_references)


def test_reference_images_are_references_with_no_task_named(server, rank, checkpoint):
    (expected,) = rank.outputs([CLIP | dict(pictures=[PICTURE], task="ref2va")])
    answer = server.http.post("/v1/videos/sync", data=CLIP, files=dict(reference_images=as_file(PICTURE)))
    assert_file_of(answer.content, expected)
    settings = dict(CLIP)
    prompt = dict(prompt=settings.pop("prompt"), multi_modal_data=dict(reference_images=[PICTURE]))
    with Omni(checkpoint(FAMILY), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate(prompt, **settings, output_type="pil")
    assert_same_picture(np.asarray(output.images[0]), expected.data)


def test_a_last_image_needs_no_first(server, rank):
    answer = server.http.post("/v1/videos/sync", data=CLIP, files=dict(last_image=as_file(PICTURE)))
    assert_file_of(answer.content, rank.outputs([CLIP | dict(pictures=[PICTURE], frame_indices=[-1])])[0])


@pytest.mark.parametrize(
    ("files", "param"),
    [
        ([("video_reference", FILMS[1])] * 4, "video_reference"),
        ([("video_reference", FILMS[1]), ("video_reference", b"no video")], "video_reference"),
        ([("input_reference", film(0, 5, 24, False))], "input_reference"),
        ([("image", as_file(PICTURE)), ("audio_reference", b"no sound")], "audio_reference"),
    ],
    ids=["four", "damaged", "short", "no-sound"],
)
def test_a_bad_reference_is_refused_under_its_own_field(files, param, server):
    answer = server.http.post("/v1/videos", data=CLIP, files=files)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_python_takes_the_same_references(checkpoint, from_references):
    settings = dict(CLIP)
    prompt = dict(prompt=settings.pop("prompt"), multi_modal_data=dict(image=PICTURE, video=FILMS, audio=RECORDING))
    with Omni(model=checkpoint(FAMILY), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate(prompt, **settings, output_type="pil")
    assert_same_picture(np.squeeze(np.array(output.images)), from_references.data)


def test_the_command_takes_them_with_only_their_transformer_loaded(checkpoint, from_references, tmp_path):
    flags = []
    given = [("--image", as_file(PICTURE)), *(("--video", each) for each in FILMS), ("--audio", RECORDING)]
    for number, (flag, data) in enumerate(given):
        (tmp_path / str(number)).write_bytes(data)
        flags += [flag, tmp_path / str(number)]
    flags += ["--size=96x64", "--num-frames=22", "--steps=3", "--seed=1", "--dtype=float32", "--enforce-eager"]
    flags += ["--component-paths.transformer", "none", "-o", tmp_path / "out.mp4"]
    result = impasto("generate", checkpoint(FAMILY), "a cat", *flags)
    assert result.returncode == 0, result.stderr
    assert_file_of((tmp_path / "out.mp4").read_bytes(), from_references)
