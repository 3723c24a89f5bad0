"""Every route gives a good answer, on real servers. A new route fails this until it is called here."""

import base64
import re

import pytest

from impasto.server.playground.routes import PAGE_FILES
from impasto.server.routes.docs_page import DOCS_FILES
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, wait_until

PICTURE = dict(size="32x32", num_inference_steps=2, max_sequence_length=32)
CLIP = dict(prompt="a cat", size="64x64", num_frames=5, num_inference_steps=2)
PAGES = [*PAGE_FILES, *DOCS_FILES, "/playground/model", "/openapi.json"]  # which the schema leaves out


def call_the_picture_routes(call):
    (link,) = call("POST", "/v1/images/generations", prompt="a cat", response_format="url", **PICTURE).json()["data"]
    call("GET", link["url"])
    call("POST", "/v1/images/edits", prompt="a", image=base64.b64encode(as_file(sample_picture())).decode(), **PICTURE)
    call("POST", "/v1/chat/completions", messages=[dict(role="user", content="a cat")], **PICTURE)


def call_the_video_routes(call):
    call("POST", "/v1/videos/sync", **CLIP)
    job = "/v1/videos/" + call("POST", "/v1/videos", **CLIP).json()["id"]
    wait_until(lambda: call("GET", job).json()["status"] == "completed")
    call("GET", "/v1/videos")
    call("GET", f"{job}/content")
    call("DELETE", job)


def call_the_common_routes(call):
    assert call("GET", "/v1/loras").json() == {"object": "list", "data": []}
    for path in ("/health", "/health/live", "/health/ready", "/metrics", "/v1/models", "/v1/models/default", *PAGES):
        call("GET", path)
    call("GET", "/admin/replicas")
    call("POST", "/admin/replicas", num_replicas=1)
    call("POST", "/start_profile")
    call("POST", "/stop_profile")
    call("POST", "/v1/omni/sleep")
    call("POST", "/v1/omni/wakeup")


@pytest.mark.parametrize(
    ("family", "call_its_routes"), [("flux2-klein", call_the_picture_routes), ("wan21", call_the_video_routes)]
)
def test_every_route_in_the_schema_answers(family, call_its_routes, checkpoint, tmp_path):
    flags = ["--dtype=float32", "--enforce-eager", "--enable-sleep-mode", "--video-store", tmp_path]
    flags += ["--profiler-config.profiler=torch", "--profiler-config.torch_profiler_dir", tmp_path / "profiles"]
    called = []

    def call(method, url, **body):
        answer = server.http.request(method, url, json=body or None)
        assert answer.is_success, answer.text
        called.append(f"{method} {answer.url.path}")
        return answer

    with Server(checkpoint(family), *flags, key="key") as server:
        call_its_routes(call)
        call_the_common_routes(call)
        paths = server.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {re.sub(r'{.*}', '[^/]+', path)}" for path in paths for method in paths[path]]
    assert [route for route in routes if not any(re.fullmatch(route, each) for each in called)] == []
