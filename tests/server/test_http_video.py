"""The limits and the schema of a server that makes video."""

import json

import pytest

from tests.support.fuzzing import assert_keeps_to_its_schema
from tests.support.server import Server

DEFAULTS = json.dumps(dict(height=64, width=64, num_frames=5, num_inference_steps=2))


@pytest.fixture(scope="module")
def wan(checkpoint, tmp_path_factory):
    flags = ["--dtype=float32", "--enforce-eager", "--max-steps=3", "--max-frames=9", "--max-prompt-length=50"]
    flags += [
        "--model-card=none",
        "--max-generated-image-size=4096",
        "--video-store",
        tmp_path_factory.mktemp("videos"),
    ]
    with Server(checkpoint("wan22-5b"), *flags, "--default-sampling-params", DEFAULTS) as running:
        yield running


@pytest.mark.parametrize("path", ["/v1/videos", "/v1/videos/sync"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": "128X128"}, "max_generated_image_size"),
        ({"num_frames": "13"}, "--max-frames"),
        ({"seconds": "2"}, "--max-frames"),
        ({"num_inference_steps": "4"}, "--max-steps"),
        ({"prompt": "x" * 51}, "--max-prompt-length"),
        ({"extra_params": "[" * 17 + "]" * 17}, "--max-json-depth"),
    ],
)
def test_a_limit_holds_before_the_queue(path, fields, cause, wan):
    with wan.paused():
        response = wan.http.post(path, data={"prompt": "a cat", "model": "sora-2"} | fields, timeout=60)
    assert (response.status_code, cause in response.text) == (400, True)


def test_cors_is_off_by_default(wan):
    assert (
        "access-control-allow-origin" not in wan.http.get("/v1/models", headers={"Origin": "https://a.example"}).headers
    )


@pytest.mark.slow
def test_schemathesis_finds_no_fault(wan, tmp_path):
    assert_keeps_to_its_schema(wan, tmp_path)
