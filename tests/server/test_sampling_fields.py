"""A sampler and noise levels over HTTP, as JSON and as a form."""

import pytest

from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.server import Server
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture


def test_a_json_body_chooses_the_sampler_and_the_levels(server, checkpoint):
    asked = dict(prompt="a cat", seed=3, height=32, width=64, sample_solver="dpmpp_2m", sigmas=[1, 0.6, 0.3, 0])
    answer = server.generate(**asked)
    assert answer.status_code == 200, answer.text
    expected = Rank(checkpoint("qwen-image")).one(**asked)
    assert_same_picture(decode_picture(answer.json()["data"][0]["b64_json"]), expected)

    refusal = server.generate(**asked, num_inference_steps=2)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "sigmas")


@pytest.mark.slow
def test_a_form_gives_wan_a_sampler_levels_and_a_frame_rate(checkpoint):
    request = plain_request("wan21", sample_solver="euler", frame_rate=12)
    del request["num_inference_steps"]
    rank = Rank(checkpoint("wan21"))
    with Server(checkpoint("wan21"), "--dtype=float32", "--enforce-eager", "--flow-shift=5") as server:
        for fields, meaning in [
            (dict(sigmas="1,0.5,0"), dict(sigmas=[1, 0.5], flow_shift=5)),
            (dict(timesteps="[1000, 757, 522]"), dict(timesteps=[1000, 757, 522])),
        ]:
            answer = server.http.post("/v1/videos/sync", data=request | fields)
            assert answer.status_code == 200, answer.text
            assert_same_clip(answer.content, rank.one(**request, **meaning), fps=12)
