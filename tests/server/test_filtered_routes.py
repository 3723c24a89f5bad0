"""Every way by which a result leaves a server goes through its filter, and gets its settings."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image

from impasto.delivery.reading import read_record
from tests.server.test_fleet import SMALL, serve
from tests.server.test_video_jobs import CLIP, FAMILY, content, create, finished
from tests.support.house_filter import GREY
from tests.support.stock import decode_clip, decode_picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

UNLUCKY = {"Authorization": "Bearer sk-unlucky"}
STREAM = dict(SMALL, num_inference_steps=6, stream=True, partial_images=2)


@pytest.fixture(scope="module")
def filtered(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    (folder / "keys.yaml").write_text("unlucky: {key: sk-unlucky}")
    models = f"qwen: {checkpoint('qwen-image')}\nwan: {{model: {checkpoint(FAMILY)}, devices: 1}}\n"
    flags = ("--filter=tests.support.house_filter:check", "--embed-settings", "--keys-file", folder / "keys.yaml")
    with serve(folder, models, *flags, cwd=Path(__file__).parents[2]) as running:
        yield running


def png_of(colour):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "png")
    return file.getvalue()


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def record_in(file, folder):
    (folder / "file").write_bytes(file)
    return read_record(folder / "file")


def test_every_picture_is_filtered_and_a_finished_one_has_its_settings(filtered, checkpoint, tmp_path):
    asked = dict(SMALL, prompt="a cat", seed=5)
    chat = filtered.http.post(
        "/v1/chat/completions", json=dict(SMALL, seed=5, messages=[dict(role="user", content="a cat")])
    )
    edit = filtered.http.post("/v1/images/edits", data=asked | dict(strength=1), files=dict(image=png_of("white")))
    *previews, streamed = events_of(filtered.generate(**asked | STREAM))
    files = [
        filtered.generate(**asked, response_format="file", output_format="webp").content,
        filtered.http.get(filtered.generate(**asked, response_format="url").json()["data"][0]["url"]).content,
        base64.b64decode(chat.json()["choices"][0]["message"]["content"][0]["image_url"]["url"].partition(",")[2]),
        base64.b64decode(edit.json()["data"][0]["b64_json"]),
        base64.b64decode(streamed["b64_json"]),
    ]
    assert len(previews) == 2
    for file in (*files, *(base64.b64decode(each["b64_json"]) for each in previews)):
        assert np.abs(decode_picture(file).astype(int) - GREY).max() <= 1
    for file in files:
        record = record_in(file, tmp_path)
        assert (record.model, record.prompt, record.seed) == ("qwen", "a cat, for None", 5)
        assert str(checkpoint("qwen-image").parent).encode() not in file


def test_every_clip_is_filtered_and_its_prompt_is_rewritten_once(filtered, tmp_path):
    job = finished(filtered, create(filtered, CLIP | dict(seed=5)))
    at_once = filtered.http.post("/v1/videos/sync", json=dict(CLIP, prompt="a cat", seed=5)).content
    for file in (content(filtered, job), at_once):
        assert np.abs(decode_clip(file)[0].astype(int) - GREY).max() <= 2
        assert record_in(file, tmp_path).prompt == "a cat, for None"


def test_a_refusal_comes_at_once_also_for_an_input_picture(filtered):
    refusals = [
        filtered.generate(prompt="forbidden", **STREAM),
        filtered.http.post("/v1/videos", json=dict(CLIP, prompt="forbidden")),
        filtered.http.post("/v1/images/edits", data=dict(SMALL, prompt="a", strength=1), files=dict(image=png_of(0))),
    ]
    assert {(each.status_code, each.json()["error"]["code"]) for each in refusals} == {(400, "moderation_blocked")}


def test_a_filter_that_raises_lets_nothing_through_and_fails_no_other_request(filtered):
    def post(path, **body):
        return filtered.http.post(path, json=dict(body, prompt="a cat"), headers=UNLUCKY)

    for answer in (post("/v1/images/generations", **SMALL), post("/v1/videos/sync", **CLIP)):
        assert (answer.status_code, "a filter failed" in answer.text, "secret" in answer.text) == (500, True, False)
    (only,) = events_of(post("/v1/images/generations", **STREAM))
    assert "a filter failed" in only["error"]["message"]
    job = filtered.openai.videos.poll(post("/v1/videos", **CLIP).json()["id"], poll_interval_ms=20)
    assert job.status == "failed"
    with pytest.raises(openai.UnprocessableEntityError):
        content(filtered, job)
    assert filtered.generate(prompt="a cat", **SMALL).status_code == 200
