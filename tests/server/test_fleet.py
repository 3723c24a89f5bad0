"""Several models behind one port, on real servers."""

import asyncio
import base64
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from safetensors.torch import load_file, save_file

from impasto.batch.remote import RemoteMaker
from impasto.config.build import build_config
from impasto.delivery import Delivery
from impasto.errors import ConfigError
from impasto.server.app import build_app
from impasto.server.fleet.fleet import Fleet, FleetOptions
from impasto.server.fleet.models_file import ModelEntry, read_models
from impasto.server.options import HttpOptions
from impasto.server.publisher import Publisher
from impasto.server.site import Site
from tests.server.test_video_jobs import CLIP, FAMILY, content, create, finished, listed
from tests.support.recipes import blocks, run_against, section, served_by
from tests.support.server import Server, impasto, is_gone, read_answer, wait_until
from tests.support.stock import Stock, assert_same_clip, assert_same_picture, decode_picture, levels_apart

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

SMALL = dict(height=64, width=64, num_inference_steps=2)


def serve(folder, models, *flags, **options):
    (file := folder / "models.yaml").write_text(models)
    flags = ("--dtype=float32", "--enforce-eager", "--model-card=none", "--video-store", folder / "videos", *flags)
    return Server("--models-file", file, *flags, key="sk-ops", **options)


def pictures(server, model, **body):
    response = server.generate(model=model, prompt="a cat", seed=3, **SMALL | body)
    assert response.status_code == 200, response.text
    return [decode_picture(base64.b64decode(each["b64_json"])) for each in response.json()["data"]]


def described(server):
    return {each["name"]: each for each in server.http.get("/admin/models").json()["data"]}


def swap(server, name, **body):
    return server.http.post(f"/admin/models/{name}/swap", json={key: str(value) for key, value in body.items()})


def changed_copy(original, folder, change):
    shutil.copytree(original, folder)
    (file,) = (folder / "transformer").glob("*.safetensors")
    save_file({name: change(weight) for name, weight in load_file(file).items()}, file)
    return folder


@contextmanager
def under_load(request, clients=4):
    """Gives the list of answers, which grows until the block is left. Any failure is raised."""
    answers = []
    stop = threading.Event()

    def keep_asking():
        while not stop.is_set():
            answers.append(request())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            wait_until(lambda: answers or running[0].done())
            yield answers
        finally:
            stop.set()
    for each in running:
        each.result()


def configure(settings):
    return build_config(**settings)


def test_the_forms_of_an_entry(tmp_path):
    text = "a: demo\r\nOrg/B:\r\n  devices: 2,3\r\n  num-replicas: 2\r\n  aliases: [b, 1.10]\r\ndemo:\r\n"
    (file := tmp_path / "models.yaml").write_text(text, "utf-8-sig")
    configs = [(entry.names, entry.config(configure)) for entry in read_models(file)]
    assert [(names, config.model, config.replica_devices) for names, config in configs] == [
        (["a"], "demo", [(0,)]),
        (["Org/B", "b", "1.10"], "Org/B", [(2,), (3,)]),
        (["demo"], "demo", [(0,)]),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no model"),
        ("a: [demo]", "line 1: 'a' needs a checkpoint"),
        ("a:\n  model:", "line 2: model has no value"),
        ("a:\n  devises: 0", "line 2: 'devises' is not a supported setting .did you mean 'devices'"),
        ("a:\n  num-replicas: two", "the model 'a': .*line 2: num_replicas"),
        ("a: demo\nb:\n  aliases: a", "line 2: the name 'a' is given twice"),
        ("a b: demo", "no space"),
        ("a:\n  enable-sleep-mode: false", "needs enable_sleep_mode"),
        ("a:\n  distributed-executor-backend: ray", "cannot run on Ray"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, message):
    (file := tmp_path / "models.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        [entry.config(configure) for entry in read_models(file)]


def test_a_swap_keeps_what_it_does_not_name_and_never_hides_the_new_weights():
    entry = ModelEntry.read("a", dict(model="Org/A", revision="v1", dtype="float16", transformer_weights_path="t.gguf"))
    current = entry.config(configure)
    with pytest.raises(ConfigError, match="would hide the new model's"):
        entry.with_weights(dict(model="Org/B"), current)
    with pytest.raises(ConfigError, match="cannot change 'devices'"):
        entry.with_weights(dict(devices=1), current)
    swapped = entry.with_weights(dict(model="Org/B", transformer_weights_path=None), current)
    assert swapped.settings == dict(model="Org/B", dtype="float16", revision=None, transformer_weights_path=None)


@pytest.fixture(scope="module")
def shared(checkpoint, tmp_path_factory):
    """A picture model and a video model on one device, which change turns as soon as the other waits."""
    models = f"qwen: {{model: {checkpoint('qwen-image')}, aliases: q}}\nwan: {checkpoint(FAMILY)}\n"
    with serve(tmp_path_factory.mktemp("fleet"), models, "--model-turn-seconds=0") as running:
        yield running


def test_a_request_chooses_its_model_which_wakes_for_it(shared, stock):
    assert [model.id for model in shared.openai.models.list()] == ["qwen", "q", "wan"]
    for name in ("qwen", "q", None, "dall-e-3"):
        assert_same_picture(pictures(shared, name)[0], stock("qwen-image").pixels("a cat", 3, **SMALL))
    assert [each["state"] for each in described(shared).values()] == ["awake", "asleep"]
    job = finished(shared, create(shared, CLIP | dict(seed=3)))
    assert (job.model, job.id in listed(shared)) == ("wan", True)
    assert_same_clip(content(shared, job), stock(FAMILY).pixels("a cat", 3, **CLIP), job.fps)
    assert [each["replicas"][0]["state"] for each in described(shared).values()] == ["asleep", "ready"]
    assert shared.health() == 200
    metrics = shared.http.get("/metrics").text
    assert 'impasto:model_awake{model="qwen"} 0.0' in metrics
    assert re.search(r'vllm_omni:requests_success_total\{model="wan",version="1"\} [1-9]', metrics)
    assert {"/v1/videos", "/v1/images/edits", "/admin/models"} <= shared.http.get("/openapi.json").json()[
        "paths"
    ].keys()


def test_health_names_the_model_of_each_replica(shared):
    assert [(each["model"], each["index"]) for each in shared.readiness()["replicas"]] == [("qwen", 0), ("wan", 0)]


@pytest.mark.parametrize(("name", "suffix", "concurrency"), [("qwen", ".png", 16), ("wan", ".mp4", 2)])
def test_a_batch_learns_its_model_with_no_refused_request(shared, name, suffix, concurrency):
    refusals = shared.log.count("was refused")
    maker = RemoteMaker(shared.url, name, "sk-ops", 0, print)
    asyncio.run(maker.connect())
    assert (maker.suffix, maker.concurrency) == (suffix, concurrency)
    assert shared.log.count("was refused") == refusals


def test_the_card_of_a_model_that_is_loading_is_waited_for(tmp_path):
    site = Site("here", HttpOptions(), frozenset(), tmp_path, 60, Publisher(), Delivery(), has_customers=False)
    fleet = Fleet(FleetOptions([ModelEntry.read("a", "demo")], configure, turn_seconds=0), site)

    app = build_app(fleet)

    async def status_of(name):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as http:
            return (await http.get(f"/v1/models/{name}")).status_code

    assert [asyncio.run(status_of(name)) for name in ("a", "b")] == [503, 404]


def test_a_wrong_model_is_refused_by_name(shared):
    assert "has 'qwen', 'wan'" in shared.generate(model="flux", prompt="a").json()["error"]["message"]
    assert "makes video" in shared.generate(model="wan", prompt="a").json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="not served here"):
        shared.openai.chat.completions.create(model="flux", messages=[dict(role="user", content="a")])
    assert shared.http.post("/admin/models", json=dict(name="q", model="demo")).status_code == 409
    assert shared.http.post("/admin/models", json=dict(name="new", model="./missing")).status_code == 400
    assert "family" in swap(shared, "qwen", model=described(shared)["wan"]["model"]).json()["error"]["message"]
    assert list(described(shared)) == ["qwen", "wan"]


def test_neither_of_two_busy_models_starves(shared):
    def clip():
        return shared.http.post("/v1/videos/sync", json=dict(CLIP, prompt="a cat")).raise_for_status()

    with under_load(lambda: pictures(shared, "qwen")) as stills, under_load(clip) as clips:
        so_far = len(stills)
        wait_until(lambda: len(stills) >= so_far + 6 and len(clips) >= 6)


def test_the_operators_sleep_lasts_until_the_wake_up_and_spares_the_other_model(shared):
    pictures(shared, "qwen")
    assert shared.http.post("/v1/omni/sleep?model=qwen").json()["acks"][0]["state"] == "asleep"
    assert shared.generate(model="qwen", prompt="a").status_code == 503
    assert (shared.health(), finished(shared, create(shared)).status) == (200, "completed")
    assert shared.http.post("/v1/omni/wakeup?model=qwen").json()["acks"][0]["state"] == "ready"
    assert pictures(shared, "qwen")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["num-replicas: 1", "num-replicas: 3", "max-replicas: 2"])
def test_a_swap_under_load_loses_and_mixes_nothing_and_bad_weights_never_serve(checkpoint, stock, tmp_path, layout):
    old = checkpoint("qwen-image")
    new = changed_copy(old, tmp_path / "new", lambda weight: weight * 1.5)
    not_finite = changed_copy(old, tmp_path / "nan", lambda weight: weight * float("nan"))
    misshapen = changed_copy(old, tmp_path / "cut", lambda weight: weight[1:].clone())
    references = {
        name: [pipeline.pixels("a cat", seed, **SMALL) for seed in (3, 4)]
        for name, pipeline in dict(old=stock("qwen-image"), new=Stock(new)).items()
    }

    def weights_of_a_request():
        made = pictures(server, "m", n=2)
        (name,) = (name for name, pair in references.items() if max(map(levels_apart, made, pair)) <= 1)
        return name

    def places():
        return [each["place"] for each in described(server)["m"]["replicas"] if each["place"]]

    with serve(tmp_path, f"m:\n  model: {old}\n  {layout}\n") as server:
        count = len(places())
        with under_load(weights_of_a_request) as answers, under_load(places, clients=1) as seen:
            for bad in (not_finite, misshapen, tmp_path / "missing"):
                refusal = swap(server, "m", model=bad)
                assert (refusal.status_code, "the old ones serve on" in refusal.text) == (400, True)
                server.wait_for_replicas(count)
            assert set(answers) == {"old"}
            first_workers = server.workers()
            assert swap(server, "m", model=new).json()["version"] == 2
            assert weights_of_a_request() == "new"
            assert all(map(is_gone, first_workers))
            assert swap(server, "m", model=old).json()["version"] == 3
        assert (weights_of_a_request(), len(server.workers())) == ("old", count)
        if layout != "num-replicas: 1":  # where the old replica sleeps on the device meanwhile
            assert all(len(set(each)) == len(each) >= max(1, count - 1) for each in seen)


@pytest.mark.slow
def test_unloading_finishes_a_models_jobs_which_stay_with_its_name(checkpoint, tmp_path):
    entry = dict(name="org/wan", model=str(checkpoint(FAMILY)), devices=1)
    with serve(tmp_path, "first: demo\n") as server, ThreadPoolExecutor() as pool:
        assert server.http.post("/admin/models", json=entry).json()["state"] == "awake"
        with server.paused():
            jobs = [create(server, model="org/wan") for _ in range(3)]
            unloading = pool.submit(server.http.delete, "/admin/models/org/wan")
            wait_until(lambda: described(server)["org/wan"]["state"] == "unloading")
            assert server.http.post("/v1/videos", json=dict(CLIP, prompt="a")).status_code == 503
            assert swap(server, "org/wan", model="demo").status_code == 409
        assert unloading.result().json()["state"] == "unloaded"
        assert len(server.workers()) == 1
        clips = [content(server, job) for job in jobs]
        assert server.http.post("/admin/models", json=entry).status_code == 200
        assert swap(server, "org/wan", model=shutil.copytree(entry["model"], tmp_path / "v2")).status_code == 200
        with server.paused():
            unfinished = create(server)
            server.process.kill()
    with serve(tmp_path, f"org/wan: {tmp_path / 'v2'}\n") as server:
        assert [content(server, job) for job in jobs] == clips
        assert finished(server, unfinished).status == "completed"
        assert server.http.delete("/admin/models/org/wan").status_code == 200
        assert (server.health(), server.http.get("/health/live").status_code) == (503, 200)
        assert server.generate(prompt="a").status_code == 400


@pytest.mark.slow
def test_a_drain_answers_the_requests_of_a_sleeping_model(tmp_path):
    with serve(tmp_path, "a: demo\nb: demo\n") as server:
        with server.paused() as workers:
            clients = [server.begin(model=name, prompt="a ring", **SMALL) for name in "abab"]
            wait_until(lambda: server.open_requests() == 4)
            server.process.send_signal(signal.SIGTERM)
        assert [read_answer(client)[0] for client in clients] == [200] * 4
        assert server.process.wait(120) == 0
        assert all(map(is_gone, workers))


@pytest.mark.slow
def test_a_model_that_cannot_load_stops_the_start(tmp_path):
    (file := tmp_path / "models.yaml").write_text("a: demo\nb: ./missing\n")
    ended = impasto("serve", "--models-file", file, "--port=0", "--enforce-eager", timeout=120)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "the model 'b' cannot be loaded" in ended.stderr


@pytest.mark.slow
def test_a_sleeping_model_whose_workers_could_not_restart_comes_back_by_itself(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen-image"), tmp_path / "qwen")
    with serve(tmp_path, f"Qwen: {folder}\nother: demo\n") as server:
        pictures(server, "other")
        away = (folder / "transformer").rename(tmp_path / "away")
        os.kill(described(server)["Qwen"]["replicas"][0]["pids"][0], signal.SIGKILL)
        assert server.generate(model="Qwen", prompt="a cat", **SMALL).status_code == 503
        pictures(server, "other")
        assert "could not be restarted" in described(server)["Qwen"]["trouble"]
        assert "Replica 0 of 'Qwen' is down" in server.log
        away.rename(folder / "transformer")
        wait_until(lambda: server.generate(model="Qwen", prompt="a cat", **SMALL).is_success or time.sleep(0.5))


@pytest.mark.slow
def test_null_in_a_swap_removes_a_setting_of_the_command_line(checkpoint, stock, tmp_path):
    qwen = checkpoint("qwen-image")
    other = changed_copy(qwen, tmp_path / "other", lambda weight: weight * 1.5) / "transformer"
    plain = stock("qwen-image").pixels("a cat", 3, **SMALL)
    with serve(tmp_path, f"m: {qwen}\n", "--component-paths.transformer", other) as server:
        assert levels_apart(pictures(server, "m")[0], plain) > 1
        assert server.http.post("/admin/models/m/swap", json=dict(component_paths=None)).status_code == 200
        assert_same_picture(pictures(server, "m")[0], plain)


@pytest.mark.slow
def test_a_burst_for_one_model_leaves_room_for_other_customers_and_models(checkpoint, tmp_path):
    (tmp_path / "keys.yaml").write_text("a: {key: sk-a}\nb: {key: sk-b}")
    models = f"wan: {{model: {checkpoint(FAMILY)}, max-queued-requests: 8}}\nother: demo\n"

    def status(key):
        headers = {"Authorization": f"Bearer {key}"}
        return server.http.post("/v1/videos", json=dict(CLIP, prompt="a"), headers=headers).status_code

    with serve(tmp_path, models, "--keys-file", tmp_path / "keys.yaml") as server, ThreadPoolExecutor(16) as pool:
        with server.paused():
            statuses = list(pool.map(status, ["sk-a"] * 16))
            assert (set(statuses), statuses.count(200) <= 4, status("sk-b")) == ({200, 429}, True, 200)
        assert pictures(server, "other")
        cards = server.openai.with_options(api_key="sk-b").models.list()
        assert [card.root for card in cards] == ["wan", "other"]


@pytest.mark.gpu(1)
def test_two_models_take_turns_on_a_card_and_one_is_swapped(checkpoint, tmp_path):
    qwen = checkpoint("qwen-image")
    with serve(tmp_path, f"qwen: {qwen}\nz: {checkpoint('z-image')}\n") as server:
        first = {name: pictures(server, name)[0] for name in ("qwen", "z")}
        assert swap(server, "qwen", model=shutil.copytree(qwen, tmp_path / "copy")).status_code == 200
        for name, picture in first.items():
            assert_same_picture(pictures(server, name)[0], picture)


@pytest.mark.slow
def test_the_recipe(tmp_path):
    recipe = section("recipes.md", "Serve several models on one port")
    (tmp_path / "models.yaml").write_text(blocks(recipe, "yaml")[0])
    words, variables = served_by(blocks(recipe, "sh")[0])
    with Server(*words, "--enforce-eager", env=variables, cwd=tmp_path) as server:
        run_against(server, recipe, tmp_path)
        server.http.headers["Authorization"] = f"Bearer {variables['IMPASTO_API_KEY']}"
        assert {name: each["version"] for name, each in described(server).items()} == dict(shapes=2, third=1)
        draft = dict(prompt="a red ring on a white background", seed=1, num_inference_steps=4, response_format="file")
        expected = server.http.post("/v1/images/generations", json=draft).content
    assert (tmp_path / "draft.png").read_bytes() == expected
