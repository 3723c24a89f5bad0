"""HunyuanImage-3.0 writes before it draws. Meanwhile other requests go on, and it can be cancelled."""

from unittest.mock import patch

import pytest
import torch

from impasto.errors import RequestError
from impasto.families.hunyuan import conversation
from impasto.messages import Drop, Step
from tests.support.rank import Rank
from tests.support.requests import as_file, plain_request
from tests.support.server import Server
from tests.support.stock import assert_same_picture, decode_picture, levels_apart

FAMILY = "hunyuan-instruct"


@pytest.fixture(scope="module")
def rank(checkpoint):
    return Rank(checkpoint(FAMILY))


def scripted(rank, text):
    """Makes the model write this, in place of its noise."""
    ids = iter(rank.family.denoiser.conversation.tokenizer.encode(text, add_special_tokens=False))
    return patch.object(conversation, "_sample", lambda *_: torch.tensor(next(ids)))


def test_it_thinks_then_rewrites_and_draws_from_both(rank):
    def draw(text, **settings):
        with scripted(rank, text):
            return rank.outputs([plain_request(FAMILY, max_new_tokens=100, **settings)])[0]

    plain = draw("why</think>a red cat</recaption>")
    assert plain.revised_prompt == "a red cat"
    for other in ("how</think>a red cat</recaption>", "why</think>a big dog</recaption>"):
        assert levels_apart(plain.data, draw(other).data) > 1
    forgetful = draw("why</think>a red cat</recaption>", drop_think=True)
    direct = draw("a red cat</recaption>", bot_task="recaption", use_system_prompt="en_recaption")
    assert levels_apart(forgetful.data, direct.data) == 0


@pytest.mark.slow
def test_thoughts_that_use_up_the_budget_are_kept_and_are_no_rewritten_prompt(rank):
    requests = [
        plain_request(FAMILY, **each) for each in ({}, dict(drop_think=True, system_prompt=""), dict(bot_task="think"))
    ]
    cut_off, _, thought = outputs = rank.outputs(requests)
    assert [bool(output.revised_prompt) for output in outputs] == [False, False, True]
    assert levels_apart(cut_off.data, thought.data) == 0


def test_the_seed_decides_the_text(rank):
    requests = [plain_request(FAMILY, bot_task="recaption", seed=seed, pictures=[]) for seed in (0, 1, 0)]
    first, second, again = (output.revised_prompt for output in rank.outputs(requests, decode=False))
    assert first == again != second


@pytest.mark.parametrize("narrow", [dict(top_k=1), dict(top_p=1e-6), dict(temperature=1e-6)])
@pytest.mark.slow
def test_each_narrow_way_of_sampling_is_greedy(narrow, rank):
    requests = [plain_request(FAMILY, bot_task="recaption", **each) for each in (narrow, dict(temperature=0), {})]
    text, greedy, sampled = (output.revised_prompt for output in rank.outputs(requests, decode=False))
    assert text == greedy != sampled


def test_others_take_steps_while_it_writes_and_it_can_be_dropped(rank):
    writer = rank.job("writer", **plain_request(FAMILY, max_new_tokens=200))
    other, runner = rank.job("other", **plain_request(FAMILY, bot_task="image")), rank.runner
    with scripted(rank, "x " * 200):
        rank.admit(writer, other)
        courses = [runner.execute(Step([writer.id, other.id])).courses for _ in range(2)]
    assert [(each[writer.id].steps_done, each[other.id].steps_done) for each in courses] == [(0, 1), (0, 2)]
    runner.execute(Drop([writer.id, other.id]))
    assert not rank.held


def test_a_prompt_beyond_the_models_reach_is_refused(rank):
    for task in ("image", "think"):
        job = rank.job("long", **plain_request(FAMILY, prompt="\u732b" * 700, bot_task=task))
        (error,) = rank.admit(job).failures.values()
        assert isinstance(error, RequestError)
        assert "reads at most 2048" in str(error)


@pytest.mark.slow
def test_an_edit_through_the_sdk_reports_its_text_and_its_chosen_size(rank, checkpoint):
    request = plain_request(FAMILY, height=None, width=None, bot_task="recaption", max_new_tokens=40)
    (expected,) = rank.outputs([request])
    files = [("a.png", as_file(picture)) for picture in request.pop("pictures")]
    with Server(
        checkpoint(FAMILY), "--dtype=float32", "--enforce-eager", "--enable-expert-parallel", "-dp", "2"
    ) as server:
        answer = server.openai.images.edit(image=files, prompt=request.pop("prompt"), size="auto", extra_body=request)
        messages = [dict(role="system", content="Be brief."), dict(role="user", content="a cat")]
        settings = dict(bot_task="recaption", seed=0, num_inference_steps=2, top_k=-1)
        chat = server.http.post("/v1/chat/completions", json=dict(settings, messages=messages, max_tokens=5)).json()
    (written,) = rank.outputs([dict(settings, prompt="a cat", system_prompt="Be brief.", max_new_tokens=5)])
    (part,) = chat["choices"][0]["message"]["content"]
    assert part["revised_prompt"] == written.revised_prompt
    assert_same_picture(decode_picture(part["image_url"]["url"]), written.data)
    assert_same_picture(decode_picture(answer.data[0].b64_json), expected.data)
    assert (answer.data[0].revised_prompt, answer.size) == (
        expected.revised_prompt,
        "{1}x{0}".format(*expected.data.shape),
    )
