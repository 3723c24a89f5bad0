"""What a request to MiniMax-H3 resolves to, and what is refused."""

from dataclasses import replace

import numpy as np
import pytest

from impasto.api.params import build_request
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.admission import held_bytes
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.families.minimax_h3.settings import H3Settings
from impasto.media.input_videos import read_video
from impasto.media.sounds import read_voice
from impasto.request import Request
from impasto.samples import sample_job
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from tests.support.minimax_h3 import FAMILY, RATE, film, stereo
from tests.support.requests import as_file, as_recording, sample_picture

TALL = sample_picture(0, (60, 90))
VOICE = read_voice((stereo(0, 0.3).samples, RATE))
FRAMES = np.zeros((13, 32, 32, 3), np.uint8)
VIDEO = read_video(FRAMES)


@pytest.fixture(scope="module")
def intake(checkpoint):
    def make(family=FAMILY, **options):
        config = build_config(model=checkpoint(family), **options)
        return Intake(open_model(config), config)

    return make


def job_of(intake, pictures=(), videos=(None,), voices=(), **settings):
    request = Request("a cat", settings, pictures=pictures, voices=voices, video=videos[0], later_videos=videos[1:])
    return intake.jobs("id", request)[0]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, dict(task="t2va", size="96x64", num_frames=124, expected_steps=49)),
        (dict(duration=8.7), dict(num_frames=209)),
        (dict(seconds=15), dict(num_frames=362)),
        (dict(num_frames=125), dict(num_frames=141, latent_frames=42)),
        (dict(target=dict(duration_seconds=4, aspect_ratio="9:16")), dict(num_frames=107, size="64x96")),
        (dict(aspect_ratio="1:1", short_edge=32), dict(size="32x32")),
        (dict(aspect_ratio="adaptive"), dict(size="96x64")),
        (dict(sigmas=[1, 0.5]), dict(expected_steps=2)),
        (dict(num_inference_steps=8, count_final_level=False), dict(expected_steps=8)),
        (dict(pictures=[TALL]), dict(task="fl2va", size="64x96", frame_indices=[0])),
        (dict(pictures=[TALL], frame_index=-1), dict(task="fl2va", frame_indices=[-1])),
        (dict(pictures=[TALL, TALL], frame_indices="0,-1"), dict(frame_indices=[0, -1])),
        (dict(pictures=[TALL], voices=[VOICE], reference_order="audio, image"), dict(kinds=["audio", "image"])),
        (dict(pictures=[TALL], task="Ref2VA"), dict(task="ref2va", size="96x64")),
        (dict(pictures=[TALL], voices=[VOICE], videos=[VIDEO]), dict(task="ref2va", kinds=["image", "video", "audio"])),
    ],
)
def test_a_request_is_read_as_stock_or_vllm_omni_reads_it(asked, expected, intake):
    job = job_of(intake(), **asked)
    assert {name: getattr(job.settings, name) for name in expected} == expected
    assert job.warnings == ()


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        (dict(fps=30), "fps"),
        (dict(num_frames=363), "num_frames"),
        (dict(duration=16), "duration"),
        (dict(num_inference_steps=1), "num_inference_steps"),
        (dict(width=100, height=64), "width"),
        (dict(aspect_ratio="5:1"), "aspect_ratio"),
        (dict(aspect_ratio="1:0"), "aspect_ratio"),
        (dict(target=dict(colour="red")), "target"),
        (dict(guidance_scale=4), "guidance_scale"),
        (dict(audio_mode="lock_source"), "audio_mode"),
        (dict(pictures=[TALL], strength=0.5), "strength"),
        (dict(task="t2va", pictures=[TALL]), "task"),
        (dict(task="fl2va"), "task"),
        (dict(task="fl2va", pictures=[TALL], voices=[VOICE]), "task"),
        (dict(pictures=[TALL] * 3), "task"),
        (dict(pictures=[TALL] * 2, frame_indices=[-1, 0]), "frame_indices"),
        (dict(task="ref2va", pictures=[TALL], frame_indices=[0]), "frame_indices"),
        (dict(task="ref2va"), "image"),
        (dict(voices=[VOICE]), "image"),
        (dict(task="ref2va", pictures=[TALL] * 10), "image"),
        (dict(pictures=[TALL] * 9, videos=[VIDEO], voices=[VOICE] * 3), "image"),
        (dict(pictures=[sample_picture(0, (90, 20))]), "image"),
        (dict(pictures=[TALL], voices=[VOICE] * 4), "audio"),
        (dict(videos=[VIDEO] * 4), "video"),
        (dict(videos=[read_video(FRAMES[:12])]), "video"),
        (dict(videos=[read_video(FRAMES[:, :4])]), "video"),
        (dict(videos=[VIDEO], reference_order=["image"]), "reference_order"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(asked, param, intake):
    with pytest.raises(RequestError) as refusal:
        job_of(intake(), **asked)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (dict(negative_prompt="blurry"), "negative_prompt has no effect"),
        (dict(num_frames=30), "39 frames are fewer"),
        (dict(pictures=[TALL], aspect_ratio="1:1"), "aspect_ratio has no effect"),
        (dict(width=64, height=64, short_edge=32), "short_edge has no effect"),
        (dict(short_edge=256), "short_edge is cut"),
    ],
)
def test_what_has_no_effect_is_warned_of(asked, words, intake):
    (warning,) = job_of(intake(), **asked).warnings
    assert words in warning


def test_a_requests_shape_beats_the_operators_size(intake):
    own = intake(default_sampling_params=dict(width=128, height=32))
    assert [job_of(own, **asked).settings.size for asked in ({}, dict(aspect_ratio="1:1"))] == ["128x32", "64x64"]


def test_in_vllm_omnis_mode_every_step_is_a_prediction_also_when_a_stored_job_runs_again(intake):
    job = job_of(intake(omni=True), num_inference_steps=8)
    for again in (intake(omni=True), intake()):
        assert job_of(again, num_inference_steps=8, **job.adjusted).estimate.steps == job.estimate.steps == 8


@pytest.mark.parametrize(("left_out", "task"), [("transformer_ref", "ref2va"), ("transformer", "fl2va")])
def test_a_task_whose_transformer_is_left_out_is_refused_and_the_warm_up_has_the_other(left_out, task, intake):
    alone = intake(component_paths={left_out: "none"})
    with pytest.raises(RequestError, match=f"needs the {left_out}, which is not loaded"):
        job_of(alone, pictures=[TALL], task=task)
    sample = sample_job("warm-up", alone._model, alone.defaults, "a cat", {})
    assert sample.settings.task == ("t2va" if task == "ref2va" else "ref2va")


def test_python_takes_a_last_image_alone_and_a_list_of_videos(intake):
    def request(**media):
        return build_request(dict(prompt="a cat", multi_modal_data=media), {}, H3Settings)

    assert request(last_image=TALL).settings == {"frame_indices": [-1]}
    assert request(image=TALL, last_image=TALL).settings == {"frame_indices": [0, -1]}
    several = request(video=[film(0, 14, 24, False), FRAMES, list(FRAMES)])
    assert [len(clip.frames) for clip in intake().jobs("id", several)[0].settings.inputs.clips] == [14, 13, 13]
    assert request(video=list(FRAMES)).later_videos == []
    with pytest.raises(RequestError, match=r"one video \(got 3\)"):
        intake("wan21").jobs("id", several)


@pytest.mark.parametrize("rate", [44_100, 48_000, 16_000])
def test_a_recording_keeps_its_two_channels_at_any_rate(rate):
    def tones(own_rate):
        return np.sin(2 * np.pi * np.outer([440, 1000], np.arange(own_rate)) / own_rate).astype(np.float32) / 2

    heard = read_voice((tones(rate), rate)).in_stereo(RATE, 0.5)
    assert heard.samples.shape == (2, RATE // 2)
    np.testing.assert_allclose(heard.samples[:, 100:], tones(RATE)[:, 100 : RATE // 2], atol=1e-3)


def test_the_forecast_of_references_bounds_their_memory_and_a_stored_job_keeps_them(intake, tmp_path):
    first, second = film(0, 30, 24, True), film(1, 20, 30, False)
    uploads = Uploads([as_file(TALL)], voices=[as_recording(stereo(0, 0.3))], video=first, later_videos=[second])
    request = Request("a cat")
    real = intake().jobs("id", uploads.added_to(request))
    outlined = intake().jobs("id", uploads.outlined_in(request, [])[0])
    assert 46 * 64 * 96 * 3 < held_bytes(real) <= held_bytes(outlined)

    store = JobStore(tmp_path, "model", "address")
    store.add({"id": "job"}, {}, uploads)
    assert store.uploads("job") == uploads != replace(uploads, video=second, later_videos=[first])
    store.close()
