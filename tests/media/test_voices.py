"""Recordings as people have them, and DreamID-Omni through the video routes and offline."""

import base64

import numpy as np
import pytest
import torch

from impasto import Omni
from impasto.errors import RequestError
from impasto.media.sounds import read_voice
from impasto.request import Sound
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from tests.support.rank import Rank
from tests.support.requests import as_file, as_recording, plain_request, sample_picture, sample_voice
from tests.support.server import Server
from tests.support.stock import assert_same_clip, assert_same_picture, decode_sound

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods


def tone(rate, channels=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate).astype(np.float32)
    return Sound(np.stack([0.5 * wave] if channels == 1 else [0.8 * wave, 0.2 * wave]), rate)


@pytest.mark.parametrize(
    "source",
    [
        as_recording(tone(16000)),
        as_recording(tone(44100, 2), "wav", "pcm_s24le"),
        as_recording(tone(8000), "aiff", "pcm_s16be"),
        as_recording(tone(48000, 2), "flac", "flac"),
        as_recording(tone(44100, 2), "mp3", "libmp3lame"),
        as_recording(tone(44100), "mp4", "aac"),
        as_recording(tone(48000), "ogg", "libopus"),
        as_recording(tone(48000), "webm", "libopus"),
        as_recording(tone(48000, 2), "flac", "flac")[:-2000],
        tone(16000).samples[0],
        torch.tensor(tone(16000).samples, dtype=torch.bfloat16, requires_grad=True),
        (tone(22050, 2).samples, 22050),
        ((tone(22050, 2).samples.T * 2**15).astype(np.int16), 22050),
    ],
    ids=lambda source: type(source).__name__,
)
def test_every_form_gives_the_same_sound(source):
    voice = read_voice(source)
    assert voice.rate == 16000
    assert np.abs(voice.samples)[0, 8000:24000].max() == pytest.approx(0.5, abs=0.05)
    assert np.abs(np.fft.rfft(voice.samples[0, 8000:24000])).argmax() == 440


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"RIFF",
        as_file(sample_picture()),
        b"#EXTM3U\n#EXTINF:1,\nvoice.wav\n",
        np.full(9, np.nan),
        np.zeros((2, 2, 2)),
        5,
    ],
    ids=lambda source: type(source).__name__,
)
def test_anything_else_is_refused(source):
    with pytest.raises(RequestError, match="audio is not a recording"):
        read_voice(source)


def test_only_the_start_of_a_long_recording_is_decoded():
    assert read_voice(
        as_recording(Sound(np.zeros((1, 8000 * 100), np.float32), 8000), "flac", "flac")
    ).samples.shape == (1, 480_000)


def test_a_stored_job_keeps_its_voices(tmp_path):
    uploads = Uploads([b"a", b"b"], b"mask", [b"first", b"second"])
    (store := JobStore(tmp_path, "model", "here")).add({"id": "job"}, {}, uploads)
    assert store.uploads("job") == uploads


@pytest.fixture(scope="module")
def expected(checkpoint):
    return Rank(checkpoint("dreamid")).outputs([plain_request("dreamid")])[0]


@pytest.mark.slow
def test_the_video_routes_take_faces_and_voices(expected, checkpoint, tmp_path):
    request = plain_request("dreamid")
    faces, voices = map(as_file, request.pop("pictures")), list(map(as_recording, request.pop("voices")))
    files = [("input_references", face) for face in faces]
    urls = [{"audio_url": f"data:audio/wav;base64,{base64.b64encode(voice).decode()}"} for voice in voices]
    flags = ["--dtype=float32", "--enforce-eager", "--cfg-parallel-size=2", "--video-store", tmp_path]
    with Server(checkpoint("dreamid"), *flags) as server:
        job = server.http.post("/v1/videos", data=request, files=[*files, *(("audio", each) for each in voices)]).json()
        assert server.openai.videos.poll(job["id"], poll_interval_ms=20).status == "completed"
        file = server.openai.videos.download_content(job["id"]).content
        as_json = request | dict(audio_reference=urls, image=[base64.b64encode(face).decode() for _, face in files])
        assert server.http.post("/v1/videos/sync", json=as_json).content == file
        for more, message in (([], "takes 1 to 2 audio references (got 0)"), ([("audio", b"junk")], "not a recording")):
            response = server.http.post("/v1/videos", data=request, files=[*files, *more])
            assert (response.status_code, message in response.text) == (400, True)
    assert_same_clip(file, expected.data, 24)
    samples = expected.sound.samples[0]
    assert np.corrcoef(decode_sound(file)[0][0, : len(samples)], samples)[0, 1] > 0.9


@pytest.mark.slow
def test_offline(expected, checkpoint):
    request = plain_request("dreamid")
    media = dict(image=request.pop("pictures"), audio=[(each.samples, each.rate) for each in request.pop("voices")])
    with Omni(checkpoint("dreamid"), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate(dict(prompt=request.pop("prompt"), multi_modal_data=media), **request)
        with pytest.raises(RequestError, match=r"lasts 1\.00 s"):
            omni.generate(dict(prompt="a", multi_modal_data=media | dict(audio=sample_voice(0, 1).samples)))
    assert_same_picture((output.images[0][0] * 255).round(), expected.data)
    np.testing.assert_allclose(np.squeeze(output.multimodal_output["audio"]), expected.sound.samples[0], atol=2e-4)


def four_branches(folder):
    rank, rows = Rank(folder, cfg_parallel_size=4), []
    rank.family.denoiser.register_forward_pre_hook(lambda _, args: rows.append((len(args[0]), args[1].whole.size)))
    rank.one(**plain_request("dreamid", num_inference_steps=1))
    return rows


@pytest.mark.slow
def test_cfg_parallel_gives_each_of_four_ranks_one_branch(world, checkpoint):
    assert world(4).run(four_branches, checkpoint("dreamid")) == [[(1, 1)]] * 4
