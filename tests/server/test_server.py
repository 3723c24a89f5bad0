"""The HTTP routes, through a real server and the OpenAI SDK."""

import asyncio
import io
import json
import re
import zipfile

import httpx
import openai
import psutil
import pytest
from PIL import Image

from tests.support.server import Server, impasto, wait_until_idle
from tests.support.stock import assert_same_picture, decode_picture

SETTINGS = dict(negative_prompt="blurry", num_inference_steps=3, true_cfg_scale=3.0)
SMALL = dict(prompt="a cat", size="32x32", num_inference_steps=2)


@pytest.fixture(scope="module")
def server(checkpoint):
    """As a user starts it: with the default flags, so it compiles, and with a worker that is not forked."""
    flags = ["--omni", "--strict-settings", "--dtype", "float32", "--served-model-name", "tiny"]
    with Server(checkpoint("qwen-image"), *flags, env={"OMP_DISPLAY_ENV": "verbose"}, cold=True) as running:
        yield running


def test_images_through_the_sdk_are_stock_with_seed_plus_i(server, stock):
    response = server.openai.images.generate(
        model="tiny",
        prompt="a cat",
        size="64x48",
        n=3,
        user="me",
        style="vivid",
        quality="high",
        extra_body=SETTINGS | {"seed": 0},
    )
    assert (response.size, response.output_format) == ("64x48", "png")
    assert [item.seed for item in response.data] == [0, 1, 2]
    for item in response.data:
        expected = stock("qwen-image").pixels("a cat", item.seed, width=64, height=48, **SETTINGS)
        assert_same_picture(decode_picture(item.b64_json), expected)


def test_a_drawn_seed_is_reported_and_repeats_the_picture(server):
    first, second = (server.generate(**SMALL, seed=None, negative_prompt=None).json()["data"][0] for _ in range(2))
    assert first["seed"] != second["seed"]
    assert server.generate(**SMALL, seed=first["seed"]).json()["data"][0] == first


def test_64_requests_released_together_each_get_their_own_stock_picture(server, stock):
    bodies = [
        dict(
            prompt=f"picture {index} " + "of a cat " * (index % 5),
            negative_prompt="blurry" if index % 3 else None,
            width=32 + 16 * (index % 4),
            height=32 + 16 * (index % 3),
            num_inference_steps=2 + index % 4,
            true_cfg_scale=2 + index / 16,
            seed=index,
        )
        for index in range(64)
    ]
    responses = release_together(server, bodies)
    assert len({response.headers["x-request-id"] for response in responses}) == 64
    assert len({response.json()["data"][0]["b64_json"] for response in responses}) == 64
    for body, response in zip(bodies, responses, strict=True):
        expected = stock("qwen-image").pixels(**body | {"negative_prompt": body["negative_prompt"] or " "})
        assert_same_picture(decode_picture(response.json()["data"][0]["b64_json"]), expected)


def test_equal_requests_with_equal_client_ids_are_all_answered(server):
    responses = release_together(server, [SMALL | {"seed": 1}] * 32, headers={"X-Request-Id": "same"})
    assert [response.status_code for response in responses] == [200] * 32
    assert {response.headers["x-request-id"] for response in responses} == {"same"}
    assert len(set(re.findall(r"\[same\] Request (\w+) .* took", server.log))) == 32


def release_together(server, bodies, headers=None):
    async def send():
        async with httpx.AsyncClient(base_url=server.url, timeout=300, headers=headers) as client:
            return await asyncio.gather(*(client.post("/v1/images/generations", json=body) for body in bodies))

    return asyncio.run(send())


def test_chat_takes_settings_wherever_clients_put_them(server, stock):
    settings = SETTINGS | {"seed": 5, "width": 64, "height": 48}
    expected = stock("qwen-image").pixels("a cat in a hat", **settings)
    messages = [
        {"role": "system", "content": "not part of the prompt"},
        {"role": "user", "content": "a dog"},
        {"role": "assistant", "content": None},
        {"role": "user", "content": "a cat"},
        {"role": "user", "content": [{"type": "text", "text": "in a"}, {"text": "hat"}]},
    ]
    renamed = {"negative_prompt": "blurry", "cfg_scale": 3, "size": "64X48", "extra_args": {"num_inference_steps": "3"}}
    for extra in (settings, {"extra_body": settings}, renamed | {"extra_body": {"seed": 5}}):
        completion = server.openai.chat.completions.create(
            model="default", messages=messages, temperature=0, extra_body=extra
        )
        (part,) = completion.choices[0].message.content
        assert_same_picture(decode_picture(part["image_url"]["url"]), expected)
        assert (completion.model, completion.usage.prompt_tokens, part["seed"]) == ("tiny", 5, 5)
        assert part["stage_durations"]["denoise"] > 0 < part["peak_memory_mb"]


@pytest.mark.parametrize(("name", "kind"), [("png", "PNG"), ("jpeg", "JPEG"), ("jpg", "JPEG"), ("webp", "WEBP")])
def test_output_formats_and_compression(name, kind, server):
    files = [
        server.generate(
            **SMALL | {"size": "128x128"}, seed=1, output_format=name, output_compression=level, response_format="file"
        )
        for level in (0, 100)
    ]
    assert {(Image.open(io.BytesIO(file.content)).format, file.headers["content-type"]) for file in files} == {
        (kind, f"image/{kind.lower()}")
    }
    assert len(files[0].content) < len(files[1].content)


def test_several_files_come_as_a_zip(server):
    archive = zipfile.ZipFile(io.BytesIO(server.generate(**SMALL, n=2, seed=4, response_format="file").content))
    assert archive.namelist() == ["image_0.png", "image_1.png"]
    alone = server.generate(**SMALL, seed=5).json()["data"][0]["b64_json"]
    assert_same_picture(decode_picture(archive.read("image_1.png")), decode_picture(alone))


def test_a_size_off_the_grid_is_rounded_down_and_reported(server):
    body = server.generate(**SMALL | {"size": "50x70"}).json()
    assert (body["size"], decode_picture(body["data"][0]["b64_json"]).shape) == ("48x64", (64, 48, 3))


def test_another_models_guidance_name_is_harmless_beside_this_models(server):
    plain = server.generate(**SMALL, seed=1, negative_prompt="x", true_cfg_scale=2).json()["data"]
    assert (
        server.generate(**SMALL, seed=1, negative_prompt="x", true_cfg_scale=2, guidance_scale=7).json()["data"]
        == plain
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": "x" * 100_000}, "at most 32000 characters"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"model": "other"}, "'other' is not served here; this server has 'tiny'"),
        ({"size": "big"}, "size must be WIDTHxHEIGHT"),
        ({"size": "8x64"}, "width must be at least 16"),
        ({"size": "16000x16000"}, "over the limit of 33177600 pixels"),
        ({"width": 64}, "'width' is given twice"),
        ({"n": 0}, "n: "),
        ({"n": 11}, "n: "),
        ({"extra_params": {"n": 200}}, "n: "),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"num_inference_steps": 201}, "num_inference_steps"),
        ({"extra_params": {"num_inference_steps": 3}}, "given twice"),
        ({"extra_params": "x"}, "must be JSON objects"),
        ({"true_cfg_scale": float("nan")}, "true_cfg_scale"),
        ({"guidance_scale": 5}, "no guidance_scale; its guidance is set with true_cfg_scale"),
        ({"seed": 2**63}, "seed"),
        ({"generator_device": "abacus"}, "generator_device"),
        ({"generator_device": "cuda"}, "this model runs on a CPU"),
        ({"negative_promt": "x"}, "'negative_promt' is not a supported setting (did you mean 'negative_prompt'?)"),
        ({"lora": {"name": "a", "path": "b"}}, "lora needs an engine that was started with --lora-dir"),
        ({"boundary_ratio": 0.5}, "'boundary_ratio' is not a supported setting"),
        ({"num_frames": 9}, "num_frames"),
        ({"response_format": "link"}, "response_format"),
        ({"output_format": "gif"}, "output_format"),
        ({"background": "transparent"}, "background"),
        ({"partial_images": 2}, "partial_images needs stream"),
        ({"stream": True, "partial_images": 4}, "partial_images"),
        ({"stream": True, "response_format": "file"}, "stream"),
        ({"svg": {"model": "x"}}, "svg"),
        ({"frame_count": 9}, "frame_count"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(fields, message, server):
    response = server.http.post(
        "/v1/images/generations", content=json.dumps(SMALL | fields), headers={"content-type": "application/json"}
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "Bad Request")
    sent = {*fields, *fields.get("extra_params", ())}
    assert error["param"] in sent or (error["param"], sent) == ("size", {"width"})  # which contradicts the size
    assert message in error["message"]
    assert len(error["message"]) < 400


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\xfd"])
def test_a_body_that_is_no_json_object_is_a_400(content, server):
    response = server.http.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)


@pytest.mark.parametrize(
    ("content", "extra", "message"),
    [
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}], {}, "image is not a picture"),
        ("a cat", {"seed": 1, "extra_body": {"seed": 2}}, "given twice"),
        ("a cat", {"stream": "often"}, "stream"),
    ],
)
def test_the_sdk_raises_on_a_bad_chat(content, extra, message, server):
    with pytest.raises(openai.BadRequestError, match=message):
        server.openai.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": content}], extra_body=extra
        )


def test_models_health_and_unknown_routes(server, checkpoint):
    (card,) = server.openai.models.list()
    assert (card.id, card.object, card.root) == ("tiny", "model", str(checkpoint("qwen-image")))
    assert server.http.get("/health").json() == {"status": "healthy"}
    assert server.http.get("/v1/nothing").json()["error"]["code"] == 404


def test_the_default_is_compiled_and_on_loopback(server):
    assert "float32, compiled" in server.log
    listening = [each.laddr for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.port)]


def test_an_idle_worker_does_not_run(server):
    (worker,) = server.workers()
    wait_until_idle(worker)


def test_a_workers_threads_soon_stop_spinning(server):
    """OpenMP prints what it read as it loaded. With its default, a busy machine makes a picture ten times slower."""
    assert "GOMP_SPINCOUNT = '10000'" in server.log


def test_a_cpu_worker_starts_without_the_allocators_thread_cache(server):
    (worker,) = server.workers()
    assert worker.environ()["GLIBC_TUNABLES"].startswith("glibc.malloc.tcache_count=0")


def test_a_port_in_use_gets_one_line(server):
    result = impasto("serve", "--port", server.port)
    assert result.stderr.startswith(f"impasto: cannot listen on 127.0.0.1:{server.port}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
