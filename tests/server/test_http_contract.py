"""OpenAI's image contract and the limits, through a real server, the OpenAI SDK and LiteLLM."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from openai.types import ImageGenCompletedEvent, ImageGenPartialImageEvent

from impasto.server.bodies.json_body import MAX_ITEMS
from tests.support.fuzzing import assert_keeps_to_its_schema
from tests.support.requests import as_file, sample_picture
from tests.support.selection import slow
from tests.support.server import Server, read_answer, wait_until
from tests.support.stock import assert_same_picture, decode_picture

SMALL = dict(size="32x32", num_inference_steps=4, max_sequence_length=32, seed=3)
DEFAULTS = dict(height=32, width=32, num_inference_steps=2, max_sequence_length=32)
IMAGE = as_file(sample_picture())
SITE = "https://studio.example"
MOST_BYTES = 96 * 2**20


@pytest.fixture(scope="module")
def api(checkpoint):
    """A model that both draws and edits, behind a key and low limits."""
    flags = ["--dtype=float32", "--enforce-eager", "--served-model-name", "tiny", "alias", "--max-steps=20"]
    flags += ["--max-outputs=3", "--max-prompt-length=200", "--max-input-images=2", "--max-json-depth=8"]
    flags += ["--max-generated-image-size=8192", "--max-body-size=96MiB", f'--allowed-origins=["{SITE}"]']
    flags += ["--default-sampling-params", json.dumps(DEFAULTS)]
    with Server(checkpoint("flux2-klein"), *flags, key="k") as running:
        yield running
        assert "Traceback" not in running.log


def call(api, route, **fields):
    if route == "generate":
        return api.openai.images.generate(prompt="a cat", **fields)
    return api.openai.images.edit(prompt="a cat", image=IMAGE if route == "edit" else [IMAGE, IMAGE], **fields)


@pytest.mark.parametrize(("route", "topic"), [("generate", "image_generation"), ("edit", "image_edit")])
def test_a_stream_has_previews_and_then_the_same_pictures(route, topic, api):
    plain = call(api, route, n=2, extra_body=SMALL).data
    events = list(call(api, route, n=2, stream=True, partial_images=2, extra_body=SMALL))
    assert [event.type for event in events] == [f"{topic}.partial_image"] * 4 + [f"{topic}.completed"] * 2
    for index, expected in enumerate(plain):
        *previews, last = (event for event in events if event.image_index == index)
        assert [event.partial_image_index for event in previews] == [0, 1]
        assert len({event.b64_json for event in (*previews, last)}) == 3
        assert_same_picture(decode_picture(last.b64_json), decode_picture(expected.b64_json))
        assert (last.seed, last.size, last.usage.input_tokens_details.text_tokens) == (expected.seed, "32x32", 2)
        assert bool(last.usage.input_tokens_details.image_tokens) == (route == "edit")
    if route == "generate":  # the SDK itself builds events without checking them
        ImageGenPartialImageEvent.model_validate(events[0].to_dict())
        ImageGenCompletedEvent.model_validate(events[-1].to_dict())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("images/generations", dict(prompt="a cat")),
        ("images/generations", dict(prompt="a cat", stream=True)),
        ("chat/completions", dict(messages=[dict(role="user", content="a cat")])),
    ],
)
def test_an_answer_has_its_requests_id_once(path, body, api):
    response = api.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 200
    assert re.fullmatch(r"[0-9a-f]{32}", response.headers["x-request-id"])


def test_progress_comes_to_those_who_ask(api):
    *steps, last = call(api, "generate", stream=True, response_format="url", extra_body=SMALL | {"progress": True})
    assert [(each.type, each.step, each.steps) for each in steps] == [
        ("image_generation.progress", step, 4) for step in range(5)
    ]
    assert_same_picture(decode_picture(httpx.get(last.url).content), decode_picture(last.b64_json))


def test_a_stream_begins_before_the_work_ends_and_a_disconnection_cancels_it(api):
    with api.paused():
        with api.begin(prompt="a cat", stream=True) as client:
            assert b"text/event-stream" in client.recv(4096)
            assert api.open_requests() == 1
        wait_until(lambda: api.open_requests() == 0)


def test_a_stream_that_nobody_reads_is_finished_all_the_same(api):
    with api.begin(prompt="a cat", n=3, stream=True, partial_images=3, progress=True, **SMALL) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: api.open_requests() == 0)
        assert api.generate(prompt="a dog").status_code == 200


def test_the_fewest_fields_and_the_names_that_clients_insist_on(api):
    assert decode_picture(call(api, "generate").data[0].b64_json).shape == (32, 32, 3)
    for name in ("alias", "gpt-image-1", "dall-e-3", "default"):
        assert call(api, "generate", model=name, size="auto").size == "32x32"
        assert api.openai.models.retrieve(name).id == name
    with pytest.raises(openai.NotFoundError):
        api.openai.models.retrieve("org/other")


@pytest.mark.parametrize("route", ["generate", "edit", "edit several"])
def test_three_urls_are_three_pictures_with_or_without_the_key(route, api):
    encoded = call(api, route, n=3, response_format="b64_json", extra_body=SMALL).data
    linked = call(api, route, n=3, response_format="url", extra_body=SMALL).data
    assert len({each.b64_json for each in encoded}) == 3
    for link, expected in zip(linked, encoded, strict=True):
        assert re.fullmatch(rf"{api.url}/v1/images/files/[\w-]{{32}}\.png", link.url)
        file = api.http.get(link.url, headers={"Content-Type": "application/json"})
        assert_same_picture(decode_picture(file.content), decode_picture(expected.b64_json))
    assert httpx.get(link.url).content == file.content
    head = httpx.head(link.url).headers
    assert (head["content-type"], int(head["content-length"])) == ("image/png", len(file.content))
    assert httpx.get(link.url.replace(".png", "x.png")).status_code == 404


@pytest.mark.parametrize("route", ["generate", "edit"])
def test_values_as_people_write_them(route, api):
    loose = dict(size=" 32X32", num_inference_steps="4", max_sequence_length="32", seed="3", n="1", stream="false")
    answer = call(api, route, output_format="JPG", svg=False, frame_count=1, extra_body=loose)
    assert answer.output_format == "jpeg"
    assert answer.data == call(api, route, output_format="jpeg", extra_body=SMALL).data


@pytest.mark.parametrize("prompt", ["一只猫", "قطة", "кошка 🐈", "बिल्ली\r\n"])
def test_a_prompt_in_any_script_is_the_same_by_every_way(prompt, api, stock):
    expected = stock("flux2-klein").pixels(prompt, 3, **DEFAULTS)
    for escaped in (True, False):
        body = json.dumps(dict(prompt=prompt, seed=3), ensure_ascii=escaped).encode("utf-8-sig")
        answer = api.http.post("/v1/images/generations", content=body, headers={"Content-Type": "application/json"})
        assert_same_picture(decode_picture(answer.json()["data"][0]["b64_json"]), expected)
    chat = api.openai.chat.completions.create(
        model="any", messages=[dict(role="user", content=prompt)], seed=3, response_format={"type": "text"}
    )
    assert_same_picture(decode_picture(chat.choices[0].message.content[0]["image_url"]["url"]), expected)


@pytest.mark.parametrize("path", ["images/generations", "images/edits", "chat/completions"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": "128x128"}, "max_generated_image_size"),
        ({"n": 4}, "--max-outputs"),
        ({"extra_params": {"num_outputs_per_prompt": "4"}}, "--max-outputs"),
        ({"num_inference_steps": 21}, "--max-steps"),
        ({"num_inference_steps": 10**30}, "--max-steps"),
        ({"sigmas": [0.5] * 21}, "--max-steps"),
        ({"timesteps": [500] * 21}, "--max-steps"),
        ({"num_inference_steps": 11, "sample_solver": "Heun"}, "count as 21"),
        ({"prompt": "猫" * 201}, "--max-prompt-length"),
        ({"negative_prompt": "x" * 201}, "--max-prompt-length"),
        ({"image": ["AAAA"] * 3}, "--max-input-images"),
        ({"user": [[[[[[[[1]]]]]]]]}, "--max-json-depth"),
        ({"image": "/etc/hostname"}, "image is n"),
    ],
)
def test_a_limit_holds_on_every_route_before_the_queue(path, fields, cause, api):
    body = {"prompt": "a cat", "image": base64.b64encode(IMAGE).decode()} | fields
    if "chat" in path:
        body["messages"] = [dict(role="user", content=body.pop("prompt"))]
    with api.paused():  # so a request that was queued would get no answer
        response = api.http.post(f"/v1/{path}", json=body, timeout=60)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("files", "fields", "cause"),
    [
        (lambda: [("image", IMAGE + bytes(2**26))], {}, "64 MB"),
        (lambda: [("image", b"x")] * 1001, {}, "files"),
        (lambda: [("image", IMAGE)], {f"field{number}": "1" for number in range(1001)}, "fields"),
        (lambda: [("image", IMAGE)], {"sigmas": str([1] * 8193)}, "at most 8192 values"),
        (lambda: [("image", IMAGE)], {"guidance_scale": "1001"}, "less than or equal to 1000"),
    ],
    ids=["a file's size", "files", "fields", "values", "guidance"],
)
def test_a_fixed_limit_holds(files, fields, cause, api):
    response = api.http.post("/v1/images/edits", data={"prompt": "a cat"} | fields, files=files())
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_request_at_every_limit_is_served(api):
    assert len(api.generate(prompt="猫" * 200, n=3, num_inference_steps=20, size="128x64").json()["data"]) == 3


def test_a_body_over_the_limit_is_a_413(api):
    with api.connect(api.head("/v1/images/edits", MOST_BYTES + 1)) as client:
        status, _, body = read_answer(client)
    assert (status, "--max-body-size" in body["error"]["message"]) == (413, True)
    for path in ("/v1/images/edits", "/admin/replicas"):
        content = iter([b" " * 2**20] * 97)
        assert api.http.post(path, content=content, headers={"Content-Type": "application/json"}).status_code == 413


def test_a_forms_fields_share_one_limit_on_items(api):
    half = (None, "[" + "0," * (MAX_ITEMS // 2) + "0]")
    response = api.http.post("/v1/images/edits", files=[("image", half), ("image", half)])
    assert response.status_code == 400
    assert "commas and opening brackets" in response.json()["error"]["message"]


@pytest.mark.parametrize("filling", [b"[],", slow(b"AAA")])
def test_health_answers_while_big_json_is_read(filling, api):
    """Read in one call, the lists would keep the interpreter for many seconds. Those are the server's CPU seconds."""
    opening, closing = (b"[", b"[]]") if b"[" in filling else (b'"', b'"')
    body = b'{"prompt": "a", "image": ' + opening + filling * 25_000_000 + closing + b"}"
    front, waits = psutil.Process(api.process.pid), []
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(api.http.post, "/v1/images/edits", content=body, headers={"Content-Type": "text/json"})
        while not waits or not answer.done():
            before = front.cpu_times().user
            assert api.health() == 200
            waits.append(front.cpu_times().user - before)
            time.sleep(0.02)
    assert answer.result().status_code == 400
    assert max(waits) < 2, waits


def test_a_chat_client_that_streams_gets_the_same_answer_in_one_chunk(api):
    ask = dict(model="any", messages=[dict(role="user", content="a cat")], extra_body=SMALL)
    (whole,) = api.openai.chat.completions.create(**ask).choices[0].message.content
    (chunk,) = api.openai.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert (chunk.object, chunk.choices[0].finish_reason) == ("chat.completion.chunk", "stop")
    assert [part["image_url"] for part in chunk.choices[0].delta.content] == [whole["image_url"]]


@pytest.mark.parametrize(
    ("path", "body", "kind", "advice"),
    [
        ("/v1/images/generations", '{"prompt": "a",\n "n": 1 "seed": 2}', "json", """Expecting ',' delimiter at"""),
        ("/v1/images/edits", '{"prompt": "a", "image": "AA=="}', "x-www-form-urlencoded", "add the header"),
        ("/images/generations", '{"prompt": "a"}', "json", "no route '/images/generations'; a client's base URL"),
    ],
)
def test_a_slip_with_curl_is_named(path, body, kind, advice, api):
    answer = api.http.post(path, content=body, headers={"Content-Type": f"application/{kind}"})
    assert advice in answer.json()["error"]["message"]


def test_a_probe_may_ask_for_the_head_only(api):
    assert [httpx.head(f"{api.url}/health{end}").status_code for end in ("", "/live", "/ready")] == [200] * 3


def test_a_pictures_address_stays_out_of_the_log(api):
    (link,) = call(api, "generate", response_format="url", extra_body=SMALL).data
    assert (httpx.get(link.url).status_code, httpx.post(link.url).status_code) == (200, 405)
    assert "URL may have expired" in httpx.get(link.url + "x").text
    later = api.http.post("/v1/images/generations").headers["x-request-id"]
    wait_until(lambda: later in api.log)
    assert link.url.rpartition("/")[2] not in api.log


@pytest.mark.parametrize("route", ["generate", "edit"])
def test_settings_may_stand_in_a_literal_extra_body_as_in_chat(route, api):
    settings = SMALL | {"size": "48x32"}
    assert call(api, route, extra_body={"extra_body": settings}).data == call(api, route, extra_body=settings).data


def test_cors_is_for_the_named_sites_only(api):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in ((SITE, SITE), ("https://other.example", None)):
        preflight = httpx.options(f"{api.url}/v1/images/generations", headers=asking | {"Origin": origin})
        refusal = httpx.get(f"{api.url}/v1/models", headers={"Origin": origin})
        assert [each.headers.get("access-control-allow-origin") for each in (preflight, refusal)] == [allowed] * 2


LITELLM = """
import io, json, sys, litellm
litellm.telemetry = False
common = dict(prompt="a cat", api_base=sys.argv[1], api_key="k", size="32x32", n=2)
answers = [
    litellm.image_generation(model="openai/tiny", seed=3, **common),
    litellm.image_generation(model="gpt-image-1", seed=3, quality="high", **common),
    litellm.image_edit(model="gpt-image-1", image=io.BytesIO(sys.stdin.buffer.read()), **common),
]
print(json.dumps([[each.b64_json for each in answer.data] for answer in answers]))
"""


@pytest.mark.slow
def test_litellm_draws_and_edits(api, stock):
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
    command = [sys.executable, "-c", LITELLM, f"{api.url}/v1"]
    result = subprocess.run(command, input=IMAGE, capture_output=True, env=offline)
    assert result.returncode == 0, result.stderr.decode()
    *drawn, edited = json.loads(result.stdout.splitlines()[-1])
    for pictures in drawn:
        assert_same_picture(decode_picture(pictures[1]), stock("flux2-klein").pixels("a cat", 4, **DEFAULTS))
    assert [decode_picture(each).shape for each in edited] == [(32, 32, 3)] * 2


def test_the_schema_has_this_servers_limits_settings_and_forms(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    assert "/v1/videos" not in paths
    edits = paths["/v1/images/edits"]["post"]
    fields = edits["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    steps = fields["num_inference_steps"]
    assert (steps["maximum"], steps["default"], fields["n"]["maximum"], fields["image"]["maxItems"]) == (20, 2, 3, 2)
    assert (fields["prompt"]["maxLength"], fields["guidance_scale"]["maximum"]) == (200, 1000)
    assert "text_encoder_out_layers" in fields and "true_cfg_scale" not in fields
    assert "422" not in edits["responses"] and edits["security"] and "security" not in paths["/health"]["get"]


def test_the_docs_page_opens_with_no_key_and_has_its_files_here(api):
    links = re.findall(r'(?:src|href)="(?!data:)(.*?)"', httpx.get(f"{api.url}/docs").text)
    assert [httpx.get(f"{api.url}/{link}").status_code for link in links] == [200, 200]


@pytest.mark.slow
def test_schemathesis_finds_no_fault(api, tmp_path):
    assert_keeps_to_its_schema(api, tmp_path)


def test_a_shutdown_ends_a_stream_with_an_error_that_the_sdk_raises(checkpoint):
    with Server(checkpoint("flux2-klein"), "--enforce-eager") as api, api.paused():
        stream = call(api, "generate", stream=True)
        api.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match=r"the server stopped|the engine is closed"):
            list(stream)
