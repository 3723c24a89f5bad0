"""Video through each face. The server runs the guide's stage file for Wan, cut to two replicas of two devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from impasto import Omni, OmniDiffusionSamplingParams
from impasto.media.videos import encode_video
from tests.support.requests import mixed_requests
from tests.support.server import Server, impasto
from tests.support.stage_files import FOUR_PAIRS
from tests.support.stock import assert_same_clip, assert_same_picture, decode_clip

CLIP = dict(prompt="a cat", seed=3, height=32, width=48, num_frames=9, num_inference_steps=3)


@pytest.fixture(scope="module")
def wan(checkpoint, tmp_path_factory):
    (stages := tmp_path_factory.mktemp("wan") / "stages.yaml").write_text(FOUR_PAIRS)
    flags = ["--num-replicas=2", "--devices=0,1,2,3", "--dtype=float32", "--enforce-eager", "--served-model-name=wan"]
    with Server(checkpoint("wan22"), "--omni", "--strict-settings", "--stage-configs-path", stages, *flags) as running:
        yield running


def sync(server, **fields):
    return server.http.post("/v1/videos/sync", data=fields)


def test_mixed_clips_at_once_on_replicas_of_two_ranks_are_stock(wan, stock):
    requests = mixed_requests("wan22")
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda request: sync(wan, **request), requests))
    assert len(wan.workers()) == 4
    for request, response in zip(requests, responses, strict=True):
        assert (response.headers["content-type"], response.headers["x-seed"]) == ("video/mp4", str(request["seed"]))
        assert_same_clip(response.content, stock("wan22").pixels(**request), 16)


def test_seconds_and_fps_set_the_frames(wan):
    frames, stream = decode_clip(sync(wan, prompt="a", size="48x32", seconds=1, fps=12, num_inference_steps=2).content)
    assert (frames.shape, stream) == ((13, 32, 48, 3), ("h264", "yuv420p", 12))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(CLIP, prompt=None), "prompt is required"),
        (dict(CLIP, width=50), "multiple of 16, such as 48 or 64"),
        (dict(CLIP, num_frames=5000), "num_frames"),
        (dict(prompt="a", seconds=1e9), "at most 1025 frames"),
        (dict(CLIP, extra_params="{"), "extra_params must be JSON"),
        (dict(CLIP, model="other"), "not served here"),
    ],
)
def test_a_bad_form_is_a_400_that_names_the_cause(fields, message, wan):
    response = sync(wan, **{name: value for name, value in fields.items() if value is not None})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_wrong_route_names_the_right_one(wan, server):
    assert "use /v1/videos" in wan.generate(prompt="a cat").json()["error"]["message"]
    assert "use /v1/images/generations" in sync(server, prompt="a cat").json()["error"]["message"]


def test_the_encoder_keeps_colours():
    colours = np.array([(220, 30, 30), (30, 200, 60), (20, 40, 230), (128, 128, 128)], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (4, 32, 48, 3))
    assert np.abs(decode_clip(encode_video(frames, 24))[0].astype(int) - frames).max() <= 4


@pytest.mark.slow
def test_omni_gives_the_whole_clip_as_one_array(checkpoint, stock):
    settings = {name: value for name, value in CLIP.items() if name != "prompt"}
    layout = dict(use_hsdp=True, ring_degree=2, vae_patch_parallel_size=2)
    with Omni(checkpoint("wan21"), parallel_config=layout, dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate("a cat", OmniDiffusionSamplingParams(**settings))
        with pytest.raises(ValueError, match="guidance_scale_2 needs a checkpoint with two transformers"):
            omni.generate("a cat", guidance_scale_2=2.0, **settings)
    assert (output.images[0].shape, output.final_output_type) == ((1, 9, 32, 48, 3), "video")
    assert_same_picture((output.images[0][0] * 255).round(), stock("wan21").pixels(**CLIP))


@pytest.mark.slow
def test_generate_writes_an_mp4(checkpoint, stock, tmp_path):
    flags = [f"--{name}={value}" for name, value in CLIP.items() if name != "prompt"]
    result = impasto(
        "generate", checkpoint("wan21"), "a cat", *flags, "-tp", 2, "--dtype=float32", "--enforce-eager", cwd=tmp_path
    )
    assert result.stdout == "out.mp4  48x32  seed 3\n"
    assert_same_clip((tmp_path / "out.mp4").read_bytes(), stock("wan21").pixels(**CLIP), 16)
