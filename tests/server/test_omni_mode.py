"""A server that is started as vLLM-Omni's would be: with `--omni`, and with the flags that it inherits from vLLM."""

import os
from contextlib import closing

import pytest

from impasto import Omni, OmniDiffusionSamplingParams
from tests.support import mock_hub
from tests.support.mock_hub import MockHub
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_picture, decode_picture

HEADER = "X-Settings-Set-Aside"
TOKEN = "hf_a_token_that_stays_private"
SMALL = dict(prompt="a cat", seed=1, num_inference_steps=2, size="64x64", input_resolution=64)
CLIP = dict(prompt="a cat", seed=1, num_inference_steps=2, size="32x32", num_frames=5)
PICTURE = as_file(sample_picture())
MIDDLEWARE = """
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers.append("X-Layers", f"function {request.app.title} {request.url.path}")
    return response


class Stamp:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def stamped(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-layers", b"class")]
            await send(message)

        await self.app(scope, receive, stamped)
"""


class _PrivateHub(mock_hub._Handler):
    def do_GET(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        return super().do_GET()

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("moving")
    (home / "operators_own.py").write_text(MIDDLEWARE)
    (media := home / "media").mkdir()
    (home / "media-2").mkdir()
    for path in ("media/a cat.png", "media-2/cat.png", "outside.png"):
        (home / path).write_bytes(PICTURE)
    (media / "inward.png").symlink_to("a cat.png")
    (media / "outward.png").symlink_to(home / "outside.png")
    (media / "up").symlink_to(home)
    (media / "loop").symlink_to("loop")
    os.mkfifo(media / "pipe")
    with (media / "huge.png").open("wb") as file:
        file.truncate(2**30)
    return home


@pytest.fixture(scope="module")
def api(checkpoint, home):
    flags = [
        *("--omni", "--enforce-eager", "--dtype=float32", "--seed=0", "--root-path=/paint/"),
        *("--hf-token", TOKEN, "--download-dir", home / "downloads", "--allowed-local-media-path", home / "media"),
        *("--middleware", "operators_own.stamp", "--middleware", "operators_own.Stamp", "--disable-fastapi-docs"),
        *("--uvicorn-log-level=info", "--disable-access-log-for-endpoints=/health,/metrics", "--log-level=debug"),
        *("--enable-request-id-headers", "--disable-log-stats", "--allowed-origins=*"),
        *("--profiler-config.profiler=torch", f"--profiler-config.torch_profiler_dir={home / 'profiles'}"),
    ]
    with closing(MockHub({"acme/private": {"main": checkpoint("qwen-edit")}})) as hub:
        hub.RequestHandlerClass = _PrivateHub
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home)]))
        with Server("acme/private", *flags, env=hub.environment(home / "hf") | {"PYTHONPATH": path}) as running:
            yield running


def edit(api, path="/v1/images/edits", **fields):
    return api.http.post(path, data=SMALL | fields, files={"image": PICTURE})


def edit_from(api, url):
    return api.http.post("/v1/images/edits", json=SMALL | {"image": url})


def picture_in(response):
    assert response.status_code == 200, response.text
    return response.json()["data"][0]["b64_json"]


def count_of(server, name):
    series = f'impasto:settings_set_aside_total{{setting="{name}"}} '
    return float(server.http.get("/metrics").text.partition(series)[2].partition("\n")[0] or 0)


def test_a_setting_is_set_aside_and_named_in_the_header_the_metric_and_once_in_the_log(api):
    before = count_of(api, "guidance_scale")
    plain = edit(api)
    assert HEADER not in plain.headers
    for _ in range(2):
        response = edit(api, guidance_scale=7.5, background="transparent")
        assert (picture_in(response), response.headers[HEADER]) == (picture_in(plain), "background, guidance_scale")
    assert count_of(api, "guidance_scale") == before + 2
    assert api.log.count("Setting aside 'guidance_scale'") == 1


def test_a_stream_and_a_chat_have_the_header(api, home):
    stream = edit(api, stream=True, fps=8)
    assert (stream.headers[HEADER], "image_edit.completed" in stream.text) == ("fps", True)
    content = [{"text": "a cat"}, {"image_url": {"url": (home / "media/a cat.png").as_uri()}}]
    settings = {name: value for name, value in SMALL.items() if name != "prompt"} | {"extra_args": {"use_norm": True}}
    body = {"messages": [{"role": "user", "content": content}], "extra_body": settings}
    chat = api.http.post("/v1/chat/completions", json=body, headers={"Origin": "http://page.test"})
    assert (chat.status_code, chat.headers[HEADER]) == (200, "use_norm")
    assert HEADER in chat.headers["Access-Control-Expose-Headers"]


def test_names_in_the_header_are_escaped_and_bounded(api):
    names = ["", "a\r\nSet-Cookie: x", "b" * 1000, "c,猫", *(f"name_{number}" for number in range(100))]
    response = api.http.post(
        "/v1/images/edits", json=SMALL | {"image": picture_in(edit(api))} | dict.fromkeys(names, 1)
    )
    assert response.status_code == 200, response.text
    items = response.headers[HEADER].split(", ")
    assert items[:4] == ['""', "a%0D%0ASet-Cookie%3A%20x", "b" * 64, "c%2C%E7%8C%AB"]
    assert (len(items), items[-1]) == (21, "+84")


def test_a_bad_value_is_refused_and_a_high_guidance_applied(api):
    refused = edit(api, guidance_scale=-1)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "guidance_scale")
    assert picture_in(edit(api, true_cfg_scale=30)) != picture_in(edit(api, true_cfg_scale=20))


def test_the_model_comes_with_the_token_into_the_download_folder(api, home):
    assert list((home / "downloads").glob("models--acme--private/snapshots/*/transformer/*.safetensors"))
    assert not list((home / "hf").rglob("models--*"))
    assert TOKEN not in api.log


def test_the_root_path_may_be_passed_on_or_taken_off(api):
    for path in ("/v1/images/edits", "/paint/v1/images/edits"):
        url = edit(api, path, response_format="url").json()["data"][0]["url"]
        assert url.startswith(f"{api.url}/paint/v1/")
        assert api.http.get(url).headers["Content-Type"] == "image/png"
    paths = ("/paint/admin/replicas", "/paint/paint/admin/replicas", "/painter/health", "/paint/")
    assert [api.http.get(path).status_code for path in paths] == [403, 404, 404, 200]


def test_the_operators_middleware_runs_with_the_last_outermost(api):
    headers = api.http.get("/paint/v1/models", headers={"X-Request-Id": "trace-abc"}).headers
    assert headers.get_list("X-Layers") == ["function Impasto /v1/models", "class"]
    assert headers["X-Request-Id"] == "trace-abc"


def test_the_docs_the_statistics_and_the_probes_lines_are_left_out(api):
    assert [api.http.get(path).status_code for path in ("/docs", "/openapi.json")] == [404, 404]
    assert "vllm_omni:" not in api.http.get("/metrics").text
    wait_until(lambda: '"GET /openapi.json HTTP/1.1" 404' in api.log)
    assert '"GET /health HTTP' not in api.log


def test_a_profile_is_written(api, home):
    assert [api.http.post(path).status_code for path in ("/start_profile", "/stop_profile")] == [200, 200]
    assert list((home / "profiles").rglob("*.json.gz"))


def test_a_local_file_inside_the_folder_is_read(api, home):
    expected = picture_in(edit(api))
    for url in (f"file://{home}/media/a%20cat.png", f"FILE://localhost{home}/media/inward.png"):
        assert picture_in(edit_from(api, url)) == expected
    assert "is larger than" in edit_from(api, f"file://{home}/media/huge.png").text


@pytest.mark.parametrize(
    "path",
    [
        *("outside.png", "missing.png", "media-2/cat.png", "media/../outside.png", "media/%2E%2E/outside.png"),
        *("media/outward.png", "media/up/outside.png", "media/loop", "media/pipe", "media", "media/a%00.png"),
    ],
)
def test_no_other_local_file_is_read_or_shown_to_exist(path, api, home):
    error = edit_from(api, f"file://{home}/{path}").json()["error"]
    assert (error["code"], error["param"]) == (400, "image")
    assert error["message"] == "image is not a readable file inside the folder of --allowed-local-media-path"


def test_a_server_without_the_flags_reads_no_file_and_sets_nothing_aside(server, home):
    assert "reads no local files" in edit_from(server, f"file://{home}/outside.png").text
    error = server.generate(prompt="a cat", guidance_scale=7.5).json()["error"]
    assert (error["param"], "With --omni" in error["message"]) == ("guidance_scale", True)


def test_pythons_output_names_what_was_set_aside():
    params = OmniDiffusionSamplingParams(width=32, height=32, num_inference_steps=1, fps=8)
    with Omni("demo", enforce_eager=True) as omni:
        assert omni.generate("a cat", params, use_tqdm=False)[0].set_aside == ("fps",)


@pytest.mark.slow
def test_a_stored_video_job_runs_the_same_under_a_strict_server(checkpoint, tmp_path):
    words = [checkpoint("wan21"), "--enforce-eager", "--video-store", tmp_path]
    sent = CLIP | dict(boundary_ratio=0.875, num_outputs_per_prompt=2, flow_shift=5)
    sent |= dict(size="70x40", width=96, height=96, extra_params='{"made_up": 1, "flow_shift": 5.0}')
    with Server(*words, "--omni") as first:
        made = first.http.post("/v1/videos/sync", data=sent)
        with first.paused():
            created = first.http.post("/v1/videos", data=sent)
            assert created.headers[HEADER] == made.headers[HEADER] == "boundary_ratio, made_up, num_outputs_per_prompt"
            assert count_of(first, "boundary_ratio") == 2
            assert created.json()["size"] == "64x32"
            first.process.kill()
    with Server(*words, "--omni", "--strict-settings") as second:
        path = f"/v1/videos/{created.json()['id']}"
        wait_until(lambda: second.http.get(path).json()["status"] in ("completed", "failed"))
        assert second.http.get(f"{path}/content").content == made.content
        assert second.http.post("/v1/videos", data=sent).status_code == 400


@pytest.mark.slow
def test_the_load_format_diffusers_runs_the_stock_pipeline(checkpoint, stock):
    settings = dict(num_inference_steps=2, width=64, height=48)
    flags = ["--omni", "--diffusion-load-format=diffusers", "--dtype=float32", "--enforce-eager"]
    with Server(checkpoint("z-image"), *flags) as server:
        response = server.generate(prompt="a cat", seed=3, true_cfg_scale=4, **settings)
        assert "ZImagePipeline runs as its stock pipeline" in server.log
    assert response.headers[HEADER] == "true_cfg_scale"
    assert_same_picture(decode_picture(picture_in(response)), stock("z-image").pixels("a cat", 3, **settings))
