"""Conversations, the forms of a chat's answer, `usage` and blank form fields, through a real server."""

import base64
import json
import os
import re
import subprocess
import sys

import pytest
from openai.types import ImagesResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from tests.support.requests import as_file, sample_picture
from tests.support.server import Server
from tests.support.stock import assert_same_picture, decode_picture, levels_apart

SETTINGS = dict(height=64, width=80, num_inference_steps=2, max_sequence_length=32)
FIRST, SECOND = sample_picture(0, (64, 64)), sample_picture(1, (64, 64))
BROKEN = "data:image/png;base64,AAAA"


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(as_file(picture)).decode()}"


def part(picture):
    return {"type": "image_url", "image_url": {"url": picture if isinstance(picture, str) else data_url(picture)}}


def user(*content):
    return {"role": "user", "content": [each if isinstance(each, str) else part(each) for each in content]}


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def editor(checkpoint):
    """A model that both draws and edits, whose answers are Markdown unless a request says otherwise."""
    flags = ["--dtype=float32", "--enforce-eager", "--max-input-images=2", "--max-prompt-length=40"]
    flags += ["--chat-format=markdown", "--default-sampling-params", json.dumps(SETTINGS)]
    with Server(checkpoint("flux2-klein"), *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def expected(stock):
    return lambda prompt, *pictures: stock("flux2-klein").pixels(prompt, 1, pictures=list(pictures), **SETTINGS)


def chat(server, *messages, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": messages, "seed": 1} | fields)


def message_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


def urls_in(message):
    return re.findall(r"data:image/png;base64,[\w+/=]+", json.dumps(message))


def picture_of(response):
    (url,) = urls_in(message_of(response))
    return decode_picture(url)


def test_a_model_that_only_draws_takes_the_last_turn_and_no_earlier_picture(server, stock):
    settings = dict(height=32, width=32, num_inference_steps=2)
    history = [user("a red circle", FIRST), assistant([part(BROKEN)])]
    answer = chat(server, *history, user("a blue"), {"role": "system", "content": "Hi."}, user("cross"), **settings)
    assert_same_picture(picture_of(answer), stock("qwen-image").pixels("a blue cross", 1, **settings))
    assert isinstance(message_of(answer)["content"], list)  # vLLM-Omni's form


@pytest.mark.parametrize("form", ["parts", "images", "markdown"])
def test_an_answer_that_is_sent_back_is_edited(form, editor, expected):
    first = chat(editor, user("a red circle"), chat_format=form)
    assert_same_picture(picture_of(first), expected("a red circle"))
    second = chat(editor, user("a red circle"), message_of(first), user("make it blue"), chat_format=form)
    shown = base64.b64decode(urls_in(message_of(first))[0].partition(",")[2])
    edit = editor.http.post("/v1/images/edits", data=dict(prompt="make it blue", seed=1), files=dict(image=shown))
    assert_same_picture(picture_of(second), decode_picture(edit.json()["data"][0]["b64_json"]))
    assert levels_apart(picture_of(second), expected("make it blue")) > 5


HISTORIES = {
    "the user's": [user("a", FIRST), assistant([part(FIRST)]), user("b", SECOND), assistant("Done.")],
    "before turns with none": [assistant([part(SECOND)]), user("b"), assistant(), user("c"), assistant("")],
    "the last of several": [user("a"), assistant([part(FIRST), part(SECOND), {"type": "text", "text": "Two."}])],
    "the last in Markdown": [user("a"), assistant(f"![a]({data_url(FIRST)}) and ![b]({data_url(SECOND)} 'b'). Bye!")],
    "in a part's text": [user("a"), assistant([{"type": "text", "text": f"![]({data_url(SECOND)})"}])],
    "in parts that became text": [user("a"), assistant(json.dumps([part(FIRST), part(SECOND)]))],
    "in HTML": [user("a"), assistant(f'<img src="{data_url(SECOND)}">')],
    "before talk of pictures": [
        *(user("a", SECOND), assistant("Send it as data:image/png;base64,... please")),
        *(user("b"), assistant("![x](sandbox:/a.png)")),
    ],
    "plain base64": [user("a"), assistant(images=[data_url(SECOND).partition(",")[2]])],
    "after what is over every limit": [
        *[user("long " * 20), assistant([part(BROKEN), part("http://127.0.0.1:1/a.png"), {"type": "refusal"}])] * 50,
        assistant([part(SECOND)]),
    ],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_the_picture_that_was_last_shown_is_edited(history, editor, expected):
    answer = chat(editor, *HISTORIES[history], user("make it blue"))
    assert_same_picture(picture_of(answer), expected("make it blue", SECOND))


def test_the_n_that_clients_always_send_yields_to_the_count(editor):
    answer = chat(editor, user("a"), n=1, num_outputs_per_prompt=2, chat_format="parts")
    assert len(answer.raise_for_status().json()["choices"][0]["message"]["content"]) == 2


def test_a_requests_own_pictures_beat_earlier_ones(editor, expected):
    history = [user("a cat"), assistant([part(BROKEN)])]
    in_two_messages = chat(editor, *history, user(FIRST), user("join them", SECOND))
    assert_same_picture(picture_of(in_two_messages), expected("join them", FIRST, SECOND))
    in_a_field = chat(editor, *history, user("make it blue"), extra_body={"image": data_url(SECOND)})
    assert_same_picture(picture_of(in_a_field), expected("make it blue", SECOND))


def test_a_mask_applies_to_the_earlier_picture(editor):
    mask = data_url(FIRST.convert("L").point(lambda level: 255 * (level > 128)))
    masked = picture_of(chat(editor, assistant([part(SECOND)]), user("make it blue"), mask=mask))
    assert_same_picture(masked, picture_of(chat(editor, user("make it blue", SECOND), mask=mask)))
    assert levels_apart(masked, picture_of(chat(editor, user("make it blue", SECOND)))) > 5


@pytest.mark.parametrize(
    ("messages", "fields", "param", "cause"),
    [
        ([assistant([part(BROKEN)]), user("a")], {}, "messages", "not a picture"),
        ([assistant("![a](http://127.0.0.1:1/a.png)"), user("a")], {}, "messages", "--allowed-media-domains"),
        ([user("a", FIRST, FIRST), user(FIRST)], {}, "messages", "--max-input-images"),
        ([assistant("a")], {}, "messages", "the role 'user'"),
        ([user("a")], {"chat_format": "html"}, "chat_format", "'markdown'"),
        ([user("a")], {"extra_body": {"chat_format": "html"}}, "chat_format", "'markdown'"),
        ([user("a")], {"chat_format": "images", "extra_body": {"chat_format": "parts"}}, "chat_format", "twice"),
    ],
)
def test_a_bad_chat_is_refused_by_name(messages, fields, param, cause, editor):
    response = chat(editor, *messages, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


@pytest.mark.parametrize("fields", [{}, {"chat_format": "images"}, {"extra_body": {"chat_format": "images"}}])
def test_an_answer_can_keep_to_openais_schema_streamed_or_not(fields, editor):
    whole = ChatCompletion.model_validate(chat(editor, user("a cat"), n=2, **fields).json(), strict=True)
    *events, end = chat(editor, user("a cat"), n=2, stream=True, **fields).text.strip().split("\n\n")
    chunk, last = (ChatCompletionChunk.model_validate_json(each.removeprefix("data: "), strict=True) for each in events)
    message = whole.choices[0].message
    assert (chunk.choices[0].delta.to_dict(), chunk.choices[0].finish_reason) == (message.to_dict(), None)
    assert (last.choices[0].finish_reason, last.usage, end) == ("stop", whole.usage, "data: [DONE]")
    first, second = urls_in(message.to_dict())
    if fields:
        assert message.images == [part(first) | dict(seed=1, index=0), part(second) | dict(seed=2, index=1)]
    else:
        assert message.content == f"![seed 1]({first})\n\n![seed 2]({second})"
    assert whole.metrics["stage_durations"]["denoise"] > 0


LITELLM = """
import json, sys, litellm

answers = []
for form in ("images", "markdown"):
    ask = dict(model="openai/tiny", api_base=sys.argv[1], api_key="none", seed=1, extra_body={"chat_format": form})
    messages = [{"role": "user", "content": "a red circle"}]
    drawn = litellm.completion(messages=messages, **ask).choices[0].message
    messages += [drawn, {"role": "user", "content": "make it blue"}]
    chunks = list(litellm.completion(messages=messages, stream=True, **ask))
    edited = litellm.stream_chunk_builder(chunks).choices[0].message
    answers.append([drawn.model_dump(), edited.model_dump()])
print(json.dumps(answers))
"""


@pytest.mark.slow
def test_litellm_draws_and_then_edits_in_a_stream(editor, expected):
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
    result = subprocess.run([sys.executable, "-c", LITELLM, f"{editor.url}/v1"], capture_output=True, env=offline)
    assert result.returncode == 0, result.stderr.decode()
    for messages in json.loads(result.stdout.splitlines()[-1]):
        ((drawn,), (edited,)) = (map(decode_picture, urls_in(message)) for message in messages)
        assert_same_picture(drawn, expected("a red circle"))
        assert_same_picture(edited, expected("make it blue", Image.fromarray(drawn)))


@pytest.mark.parametrize(("route", "read"), [("generations", 0), ("edits", 2 * 16)])
def test_an_answer_has_the_usage_of_its_stream(route, read, editor):
    def ask(**fields):
        pictures = {"image": [data_url(FIRST), data_url(SECOND)]} if read else {}
        return editor.http.post(f"/v1/images/{route}", json=dict(prompt="a fat cat", **pictures, **fields))

    usage = ImagesResponse.model_validate(ask().json(), strict=True).usage.to_dict()
    assert usage == {
        "input_tokens": 3 + read,
        "input_tokens_details": {"text_tokens": 3, "image_tokens": read},
        "output_tokens": 20,
        "total_tokens": 23 + read,
    }
    assert json.loads(ask(stream=True).text.partition("data: ")[2])["usage"] == usage
    assert ask(n=3, response_format="url").json()["usage"] == usage | {"output_tokens": 60, "total_tokens": 63 + read}


def test_whatever_is_left_blank_in_a_form_is_omitted(editor, expected):
    names = ["num_outputs_per_prompt", "use_en_prompt", "enable_prompt_rewrite", "use_system_prompt", "prompt_embeds"]
    names += ["extra_params[num_outputs_per_prompt]", "lora[scale]", "size"]
    fields = dict.fromkeys(names, "") | {"guidance_scale": " ", "prompt": "make it blue", "seed": "1"}
    encoded = editor.http.post("/v1/images/edits", data=fields | {"image": data_url(SECOND)})
    lines = [f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{text}\r\n' for name, text in fields.items()]
    lines.append(f'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n{data_url(SECOND)}\r\n')
    lines.append(
        '--b\r\nContent-Disposition: form-data; name="mask"; filename=""\r\n\r\n\r\n--b--\r\n'
    )  # no file chosen
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    for response in (encoded, editor.http.post("/v1/images/edits", content="".join(lines), headers=headers)):
        assert response.status_code == 200, response.text
        assert_same_picture(decode_picture(response.json()["data"][0]["b64_json"]), expected("make it blue", SECOND))


def test_a_blank_prompt_and_an_empty_file_are_not_omitted(editor, expected):
    image = as_file(SECOND)
    blank = editor.http.post("/v1/images/edits", data=dict(prompt="", seed=1), files=dict(image=image))
    assert_same_picture(decode_picture(blank.json()["data"][0]["b64_json"]), expected("", SECOND))
    empty = editor.http.post("/v1/images/edits", data=dict(prompt="a"), files=dict(image=image, mask=("m.png", b"")))
    assert (empty.status_code, empty.json()["error"]["param"]) == (400, "mask")
