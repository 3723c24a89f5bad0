"""Wan VACE's inputs over HTTP, in the job store and on the command line."""

from contextlib import closing

import numpy as np
import pytest

from impasto import Omni
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from tests.models.test_vace import CASES, CLIP, FAMILY, FIRST, LAST, MASKS, TALL, VIDEO, WIDE
from tests.support.clips import as_animation
from tests.support.requests import as_file
from tests.support.server import Server, impasto, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture

PLAIN = ("--dtype=float32", "--enforce-eager")
FILES = {
    name: as_animation([np.asarray(frame.convert("RGB")) for frame in frames], "WEBP", 125, lossless=True)
    for name, frames in dict(video_reference=VIDEO, mask_video=MASKS).items()
}


@pytest.fixture(scope="module")
def expected(stock):
    return stock(FAMILY).pixels(**CLIP | CASES["all together"][1])


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with Server(checkpoint(FAMILY), *PLAIN, "--video-store", tmp_path_factory.mktemp("videos")) as running:
        yield running


@pytest.mark.slow
def test_a_job_with_a_video_its_masks_and_a_reference(server, expected):
    fields = CLIP | dict(conditioning_scale="[1.5, 0.2]")
    job = server.http.post("/v1/videos", data=fields, files=FILES | dict(input_reference=as_file(WIDE))).json()
    wait_until(lambda: server.http.get(f"/v1/videos/{job['id']}").json()["status"] in ("completed", "failed"))
    assert_same_clip(server.http.get(f"/v1/videos/{job['id']}/content").content, expected, 8)


@pytest.mark.slow
def test_a_first_and_a_last_frame_beside_a_reference(server, stock):
    files = dict(input_reference=as_file(FIRST), last_image=as_file(LAST), reference_images=as_file(TALL))
    answer = server.http.post("/v1/videos/sync", data=CLIP, files=files)
    assert_same_clip(answer.content, stock(FAMILY).pixels(**CLIP | CASES["first and last"][1]), 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "param"),
    [
        (dict(mask_video=FILES["mask_video"]), "mask_video"),
        (FILES | dict(mask_video=b"no video"), "mask_video"),
        ([*FILES.items(), ("mask_video", FILES["mask_video"])], "mask_video"),
        (dict(mask=as_file(MASKS[0])), "mask"),
        ([("image", as_file(FIRST)), ("image", as_file(WIDE)), ("last_image", as_file(LAST))], "last_image"),
    ],
    ids=["no video", "damaged", "two", "a picture with no video", "two first frames"],
)
def test_a_bad_input_is_refused_by_its_field(files, param, server):
    answer = server.http.post("/v1/videos", data=CLIP, files=files)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_a_stored_job_keeps_all_its_inputs(tmp_path):
    uploads = Uploads([b"reference", b"first"], video=b"video", mask_video=b"masks")
    with closing(JobStore(tmp_path, "model", "here")) as store:
        store.add(dict(id="video_1", status="queued"), {}, uploads)
    with closing(JobStore(tmp_path, "model", "here")) as store:
        assert store.uploads("video_1") == uploads


@pytest.mark.slow
def test_the_command_line(checkpoint, expected, tmp_path):
    for name, data in (FILES | dict(image=as_file(WIDE))).items():
        (tmp_path / name).write_bytes(data)
    inputs = "--video=video_reference", "--mask-video=mask_video", "--image=image", "--conditioning-scale=1.5,0.2"
    settings = "--seed=3", "--steps=2", '--extra-params={"max_sequence_length": 16}'
    result = impasto("generate", checkpoint(FAMILY), "a cat", *PLAIN, *inputs, *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same_clip((tmp_path / "out.mp4").read_bytes(), expected, 8)


@pytest.mark.slow
def test_python_takes_vllm_omnis_prompt(checkpoint, expected):
    prompt = dict(prompt="a cat", multi_modal_data=dict(video=VIDEO, mask=MASKS, reference_images=[WIDE]))
    settings = {name: value for name, value in CLIP.items() if name != "prompt"}
    with Omni(model=checkpoint(FAMILY), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate(prompt, **settings, conditioning_scale=[1.5, 0.2], output_type="np")
    assert_same_picture((output.images[0][0] * 255).round().astype(np.uint8), expected)
