"""What the front makes of a request that starts from a picture or a video, and what it refuses."""

import tracemalloc
from functools import cache

import pytest

from impasto.catalog.model import open_model
from impasto.catalog.settings import Extent
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.memory import MemoryModel
from impasto.costs.vae import VaeMemory
from impasto.engine.admission import held_bytes
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.media.deferred_pictures import Outline
from impasto.request import Request
from tests.support.canvases import outlined_video, sample_video
from tests.support.selection import slow


def outline(width, height, mode="RGB"):
    return Outline(mode, (width, height), [])


PHOTO = outline(400, 300)
MASK = outline(400, 300, "L")
SMALL = dict(width=64, height=64)


@pytest.fixture(scope="module")
def job(checkpoint):
    model_of = cache(lambda family: open_model(build_config(model=checkpoint(family))))

    def resolve(family, pictures=(), mask=None, video=None, defaults=None, engine=None, **values):
        config = build_config(model=checkpoint(family), default_sampling_params=defaults or {}, **engine or {})
        request = Request("a cat", values, pictures=pictures, mask=mask, video=video)
        return Intake(model_of(family), config).jobs("only", request)[0]

    return resolve


@pytest.mark.parametrize(
    ("family", "picture", "values", "size"),
    [
        ("z-image", (400, 300), {}, "400x288"),
        ("z-image", (3000, 3000), {}, "1024x1024"),
        ("z-image", (6000, 4000), {}, "1248x832"),
        ("z-image", (3, 5), {}, "16x16"),
        ("z-image", (400, 300), dict(width=800), "800x592"),
        ("z-image", (400, 300), dict(width=64, height=128), "64x128"),
        ("flux1", (6000, 4000), dict(defaults=dict(width=512, height=512)), "624x416"),
        ("flux1", (6000, 4000), dict(engine=dict(max_generated_image_size=512 * 512)), "624x416"),
        ("qwen-image", (4000, 6000), dict(defaults=dict(width=1328, height=1328)), "1072x1616"),
        ("sd3-medium", (8000, 2000), {}, "1536x384"),  # as far as its positions reach
        ("hunyuan", (1920, 1080), {}, "80x48"),
        ("hunyuan-instruct", (1920, 1080), dict(strength=0.5), "80x44"),
        ("hunyuan-instruct", (1920, 1080), {}, "auto"),
    ],
)
def test_the_size_follows_the_canvas(family, picture, values, size, job):
    settings = job(family, [outline(*picture)], **values).settings
    assert settings.size == size
    assert settings.inputs.canvas is None or "{}x{}".format(*settings.inputs.canvas.image.size) == size


@pytest.mark.parametrize(("family", "size"), [("qwen-edit-2509", "1184x896"), ("omnigen2", "400x288")])
def test_an_editor_starts_from_its_first_picture_and_still_reads_them_all(family, size, job):
    pictures = [PHOTO, outline(300, 600)]
    plain = job(family, pictures).settings
    started = job(family, pictures, strength=0.5).settings
    assert (plain.inputs.canvas, plain.strength) == (None, None)
    assert started.size == size != plain.size
    assert len(started.inputs.references) == len(plain.inputs.references) == 2


def test_omnigen2s_canvas_has_the_size_that_is_drawn(job):
    inputs = job("omnigen2", [PHOTO], MASK, width=2048, height=2048).settings.inputs
    assert inputs.canvas.image.size == inputs.mask.size == (1024, 1024)


def test_a_canvas_is_no_reference_and_adds_no_token(job):
    started = job("flux1", [PHOTO], **SMALL)
    assert (started.settings.inputs.references, started.tokens) == ((), job("flux1", **SMALL).tokens)
    assert started.settings.extent.input_pixels == 64 * 64


@pytest.mark.parametrize(
    ("family", "values", "steps"),
    [
        ("z-image", {}, 10),
        ("z-image", dict(pictures=[PHOTO]), 6),
        ("z-image", dict(pictures=[PHOTO], strength="0.25"), 3),
        ("z-image", dict(pictures=[PHOTO], mask=MASK), 10),
        ("z-image", dict(pictures=[PHOTO], sigmas=[1, 0.8, 0.6, 0.4], strength=0.5), 2),
        ("z-image", dict(defaults=dict(strength=0.2)), 10),
        ("z-image", dict(defaults=dict(strength=0.2), pictures=[PHOTO]), 2),
        ("qwen-edit", dict(pictures=[PHOTO]), 10),
        ("qwen-edit-2509", dict(pictures=[PHOTO], mask=MASK), 10),
        ("wan21", dict(video=outlined_video(5, (64, 64)), strength=0.25), 2),
        ("wan21-i2v", dict(defaults=dict(strength=0.2), pictures=[PHOTO]), 10),
    ],
)
def test_the_estimate_counts_only_the_steps_that_run(family, values, steps, job):
    asked = {} if "sigmas" in values else dict(num_inference_steps=10)
    assert job(family, **SMALL, **asked, **values).estimate.steps == steps


@pytest.mark.parametrize(
    ("video", "values", "size", "frames", "fps"),
    [
        (outlined_video(20, (100, 70), 30), {}, "96x64", 17, 30),
        (outlined_video(20, (100, 70)), {}, "96x64", 17, 16),
        (outlined_video(1, (100, 70), 1000), {}, "96x64", 1, 240),
        (outlined_video(9, (3840, 2160), 24), {}, "832x464", 9, 24),
        (outlined_video(20, (100, 70), 30), dict(SMALL, num_frames=12, fps=8), "64x64", 9, 8),
        (outlined_video(48, (64, 64), 24), dict(seconds=1), "64x64", 25, 24),
        (outlined_video(48, (64, 64), 24), dict(seconds=2), "64x64", 45, 24),
        (outlined_video(83, (64, 64), 24), {}, "64x64", 81, 24),
        (outlined_video(9, (64, 64), 24), dict(defaults=dict(num_frames=33, fps=8)), "64x64", 9, 24),
    ],
)
def test_a_clip_has_the_videos_size_length_and_rate(video, values, size, frames, fps, job):
    settings = job("wan21", video=video, **values).settings
    assert (settings.size, settings.num_frames, settings.fps, settings.warnings) == (size, frames, fps, ())
    assert video.reads == [(frames, (settings.width, settings.height))]


def test_a_long_video_is_cut_to_the_default_length_with_a_warning(job):
    started = job("wan21", video=outlined_video(300, (64, 64)))
    assert started.settings.num_frames == 81
    assert started.warnings == ("only the first 81 of the video's 300 frames are used; num_frames sets that",)


def test_a_video_is_counted_and_its_outline_is_never_copied(job):
    job("wan21")
    tracemalloc.start()
    started = job("wan21", video=outlined_video(81, (832, 480)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 832 * 480 * 3
    assert started.settings.extent == Extent(832 * 480, 81, 832 * 480, 81)
    assert held_bytes([started]) >= 81 * 832 * 480 * 3


def test_videos_that_differ_in_their_last_frame_have_different_keys(job):
    first, second = sample_video(5), sample_video(5)
    keys = [repr(job("wan21", video=each).settings.inputs.footage) for each in (first, second)]
    second.array[-1] //= 2
    assert keys[0] == keys[1] != repr(job("wan21", video=second).settings.inputs.footage)


@pytest.mark.parametrize(("family", "ranks"), [("wan21", 1), ("wan21-i2v", 4)])
def test_the_memory_of_encoding_a_clip_is_shared_only_where_the_ranks_share_the_work(family, ranks, checkpoint):
    def peak(extent, **layout):
        config = build_config(model=checkpoint(family), **layout)
        model = open_model(config)
        return MemoryModel(Census.estimate(model, 4), VaeMemory.of(model), config).peak(Stage.ENCODE, None, extent)

    in_bands = dict(ulysses_degree=4, vae_patch_parallel_size=4, vae_parallel_mode="spatial_shard_height")
    clip = Extent(4096, 5, 4096, 5)
    assert peak(clip) / peak(clip, **in_bands) == pytest.approx(ranks, rel=0.2)
    assert peak(clip) > 3 * peak(Extent(4096, 1, 4096))


def test_the_5b_model_rounds_down_a_multiple_of_16_as_stock_does(job):
    assert job("wan22-5b", width=1280, height=720).settings.size == "1280x704"


@pytest.mark.parametrize(
    ("family", "values", "param", "message"),
    [
        ("z-image", dict(strength=0.5), "strength", "needs an input image"),
        ("flux2-klein", dict(strength=0.5), "strength", "needs an input image"),
        ("z-image", dict(pictures=[PHOTO], strength=0), "strength", "greater than 0"),
        ("z-image", dict(pictures=[PHOTO], strength=1.01), "strength", "less than or equal to 1"),
        ("z-image", dict(pictures=[PHOTO], strength="nan"), "strength", "strength"),
        ("z-image", dict(pictures=[PHOTO], strength=1e-30), "strength", "leaves none of the"),
        ("z-image", dict(pictures=[PHOTO] * 2), "image", r"takes 0 to 1 input image \(got 2\)"),
        ("z-image", dict(mask=MASK), "mask", "needs an input image"),
        ("z-image", dict(pictures=[PHOTO], mask=outline(8, 8, "L")), "mask", "the mask is 8x8"),
        ("z-image", dict(pictures=[PHOTO], width=100), "width", "multiple of 16"),
        ("z-image", dict(video=True), "video_reference", "cannot start from a video"),
        ("ltx2", dict(video=True), "video_reference", "cannot start from a video"),
        ("ltx2", dict(strength=0.5), "strength", "not a supported setting"),
        slow("cogvideo", dict(video=True), "video_reference", "cannot start from a video"),
        ("wan21-i2v", dict(video=True), "video_reference", "cannot start from a video"),
        ("wan21-i2v", dict(video=True, pictures=[PHOTO]), "video_reference", "cannot start from a video"),
        ("wan22-5b", dict(video=True, pictures=[PHOTO]), "video_reference", "not both"),
        ("wan22-5b", dict(pictures=[PHOTO], strength=0.5), "strength", "needs an input video"),
        ("wan22-5b", dict(pictures=[PHOTO], mask=MASK), "mask", "cannot use a mask"),
        ("wan22-5b", dict(width=1280, height=728), "height", "multiple of 32"),
        ("wan21", dict(video=True, strength=0.1, num_inference_steps=9), "strength", "leaves none of the 9 steps"),
        ("wan21", dict(video=True, num_frames=13), "num_frames", "asks for 13 frames, and the input video has 9"),
        ("wan21", dict(video=True, seconds=1), "seconds", "asks for 16 frames"),
        ("wan21", dict(video=True, width=16000, height=16000), "size", "over the limit"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_a_frame_is_read(family, values, param, message, job):
    video = outlined_video(9, (64, 64))
    with pytest.raises(RequestError, match=message) as refusal:
        job(family, **values | dict(video=video if values.get("video") else None))
    assert (refusal.value.param, video.reads) == (param, [])
