"""Named keys, on a real server."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, GenerationError, StorageError, UnavailableError
from impasto.server.app import build_app
from impasto.server.customers.customer import Customer
from impasto.server.customers.keys_file import KeysFile, read_keys
from impasto.server.errors import without_paths
from impasto.server.events import error_event
from impasto.server.guards.admission import AdmissionControl
from impasto.server.job_store import JobStore
from impasto.server.service import Service
from impasto.server.video_jobs import VideoJobs
from tests.server.test_video_jobs import CLIP, FAMILY, create, finished, serve
from tests.support.recipes import blocks, run_against, section, served_by
from tests.support.server import Server, read_answer, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

KEYS = """\
ops: {key: sk-ops, admin: true}
acme: {key: sk-acme}
zed: {key: sk-zed, max_open_requests: 2}
"""


def bearer(name):
    return {"Authorization": f"Bearer sk-{name}"}


def client_of(server, name):
    return server.openai.with_options(api_key=f"sk-{name}")


def samples(server, name, metric):
    families = text_string_to_metric_families(server.http.get("/metrics", headers=bearer(name)).text)
    found = (sample for family in families for sample in family.samples if sample.name == metric)
    return {tuple(sample.labels.values()): sample.value for sample in found}


def begin(server, name, path="/v1/videos/sync", **body):
    content = json.dumps(dict(CLIP, prompt="a cat") | body).encode()
    return server.connect(server.head(path, len(content), **bearer(name)) + content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zoë K:\n  key: 007\n  admin: yes\n  max-open-requests: 3\n", "utf-8"),
        ("Zoë K:\r\n  key: '007'\r\n  admin: True\r\n  max_open_requests: 3\r\n", "utf-8-sig"),
        ('{"Zoë K": {"key": "007", "admin": true, "max_open_requests": 3}}', "utf-16"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    (file := tmp_path / "keys.yaml").write_text(text, encoding)
    (tmp_path / "plain.yaml").write_text("other: {key: '007'}")
    assert read_keys(file) == dict.fromkeys(read_keys(tmp_path / "plain.yaml"), Customer("Zoë K", True, 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no customer"),
        ("a: hush", "line 1: each name needs a line such as"),
        ("hush:", "line 1: each name needs"),
        ("a:\n  hush: b", "line 2: this is an unknown field"),
        ("a:\n  key:", "line 2: key has no value"),
        ("hush:\n  admin: true", "line 1: this customer has no key"),
        ("hush:\n  name: a", "line 2: this is an unknown field"),
        ("a:\n\tkey: hush", r"line 2: found character '\\t'"),
        ("a:\n  key: ${HUSH}", "line 2: the key is a template"),
        ("a:\n  key: {{ hush }}", "fill in a template"),
        ("a:\n  key: hush hush", "line 2: key must be printable ASCII"),
        ("a:\n  key: *hush", "put quotes round the key"),
        ("a:\n  key: !hush", "put quotes round the key"),
        ("a:\n  key: hush\n  admin: hush", "line 3: admin must be true or false"),
        ("a:\n  key: hush\n  max_open_requests: -1", "line 3: .* must be a whole number"),
        ("a: {key: hush}\nb: {key: hush}", "line 2: this customer has the same key"),
        ("hush: {key: a}\nhush: {key: b}", "line 2: a name or a field is given twice"),
        ("a: {key: hush-api}", "also an --api-key"),
        ('"a\\nb": {key: hush}', "a name has up to 64"),
    ],
)
def test_a_faulty_file_is_named_by_its_line_and_no_key_is_quoted(tmp_path, text, message):
    (file := tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as refusal:
        read_keys(file, ["hush-api"])
    assert "hush" not in str(refusal.value)


def test_only_a_change_that_is_settled_and_good_is_applied(tmp_path):
    (file := tmp_path / "keys.yaml").write_text("a: {key: one}")
    keys = KeysFile(file)

    def names_after(looks):
        for _ in range(looks):
            keys.refresh()
        return [customer.name for customer in keys.customers.values()], keys.is_current

    file.write_text("half:\n  key: s")
    assert names_after(1) == (["a"], True)
    file.write_text("")
    assert names_after(2) == (["a"], False)
    file.unlink()
    assert names_after(2) == (["a"], False)
    file.write_text("b: {key: two}")
    assert names_after(2) == (["b"], True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("customers") / "keys.yaml").write_text(KEYS)
    return file


@pytest.fixture(scope="module")
def wan(checkpoint, keys):
    flags = ("--keys-file", keys, "--max-queued-requests=24", "--enable-sleep-mode", "--log-format=json")
    with serve(checkpoint, keys.parent / "videos", *flags, key="sk-operator") as running:
        yield running


def test_a_job_is_its_customers_alone(wan):
    jobs = {name: client_of(wan, name).videos.create(prompt=name, extra_body=CLIP) for name in ("acme", "operator")}
    for job in jobs.values():
        assert "customer" not in finished(wan, job).model_dump()
    own = {"acme": {"acme"}, "zed": set(), "ops": {"operator"}, "operator": {"acme", "operator"}}
    for name, makers in own.items():
        videos = client_of(wan, name).videos
        assert {job.prompt for job in videos.list()} & jobs.keys() == makers
        for maker, job in jobs.items():
            paths = [f"/v1/videos/{job.id}{end}" for end in ("", "/content", "/content?variant=thumbnail")]
            statuses = {wan.http.get(path, headers=bearer(name)).status_code for path in paths}
            assert statuses == {200 if maker in makers else 404}
    with pytest.raises(openai.NotFoundError):
        client_of(wan, "zed").videos.delete(jobs["acme"].id)
    assert client_of(wan, "acme").videos.delete(jobs["acme"].id).deleted


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("no start: cannot read '/srv/my models/a': gone", "no start: cannot read "),
        ("it failed twice: OSError: no file in models/a", "it failed twice: OSError: no file in "),
        ("the job database failed: disk I/O error", None),
        ("it could not be stored: Input/output error", None),
    ],
)
def test_a_failure_is_cut_where_it_names_a_path(message, shown):
    assert without_paths(message) == (f"{shown}... (the server's log has the details)" if shown else message)


def test_only_an_admin_is_told_a_path_on_the_server(checkpoint, keys, tmp_path, monkeypatch, caplog):
    cause = "cannot read '/srv/hush/a'"

    def fail(*arguments, **options):
        raise failure

    async def scenario(app, jobs):
        nonlocal failure
        upkeep = asyncio.create_task(jobs.maintain())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as http:

            async def ask(method, path, name, status):
                body = dict(CLIP, prompt="a cat") if method == "POST" else None
                answer = await http.request(method, path, json=body, headers=bearer(name))
                assert answer.status_code == status, answer.text
                return answer

            job = "/v1/videos/" + (await ask("POST", "/v1/videos", "acme", 200)).json()["id"]
            while (await ask("GET", job, "acme", 200)).json()["status"] != "failed":
                await asyncio.sleep(0.01)
            for name, is_told in (("acme", False), ("operator", True)):
                reads = (job, 200), ("/v1/videos", 200), (f"{job}/content", 422)
                answers = [await ask("GET", path, name, status) for path, status in reads]
                for kind, status in ((GenerationError, 500), (UnavailableError, 503), (StorageError, 507)):
                    failure = kind(cause)
                    answers.append(await ask("POST", "/v1/videos/sync", name, status))
                assert {("cannot read" in each.text, "hush" in each.text) for each in answers} == {(True, is_told)}
            monkeypatch.setattr(engine, "check_room", fail)  # which refuses a request before its body is read
            assert "hush" not in (await ask("POST", "/v1/videos", "acme", 507)).text
            monkeypatch.setattr(engine, "trouble", lambda: cause)
            assert (await ask("GET", "/health", "nobody", 503)).json()["reason"] == without_paths(cause)
        upkeep.cancel()

    failure = GenerationError(cause)
    monkeypatch.setattr("impasto.engine.driver.Driver.run", lambda driver, shut: driver.started.set_result(None))
    with closing(Engine(build_config(model=checkpoint(FAMILY)))) as engine, caplog.at_level("INFO", "impasto"):
        engine.started.result()  # with no worker, since every request fails as it is submitted
        monkeypatch.setattr(engine, "submit", fail)
        admission = AdmissionControl(engine)
        jobs = VideoJobs(engine, admission, JobStore(tmp_path, "wan", "here"), "wan", 60)
        service = Service(engine, admission, ["wan"], frozenset(), jobs)
        asyncio.run(scenario(build_app(service, ["sk-operator"], keys_file=KeysFile(keys)), jobs))
    assert f"of 'acme' to '/v1/videos/sync' was refused with 503: {cause}" in caplog.text
    assert b"hush" not in error_event(GenerationError(cause), Customer("acme"))


def test_only_an_admin_opens_the_admin_routes(wan):
    for path in ("/admin/replicas", "/admin/models", "/v1/omni/sleep", "/v1/omni/wakeup", "/start_profile"):
        assert wan.http.post(path, headers=bearer("acme")).status_code == 403
        assert wan.http.post(path, headers=bearer("nobody")).status_code == 401
    assert wan.http.get("/admin/replicas", headers=bearer("ops")).status_code == 200
    assert wan.http.post("/v1/omni/wakeup", headers=bearer("ops")).status_code == 200
    assert "--models-file" in wan.http.get("/admin/models", headers=bearer("ops")).json()["error"]["message"]


def test_a_keys_limit_counts_its_jobs_and_its_name_is_in_the_log_and_its_own_metrics(wan):
    videos = client_of(wan, "zed").videos
    before = samples(wan, "zed", "impasto:customer_outputs_total").get(("zed",), 0)
    with wan.paused():
        jobs = [videos.create(prompt="a cat", extra_body=CLIP) for _ in range(2)]
        with pytest.raises(openai.RateLimitError, match="may have 2 open requests"):
            videos.create(prompt="a cat", extra_body=CLIP)
        assert samples(wan, "zed", "impasto:customer_open_requests") == {("zed",): 2}
        assert samples(wan, "ops", "impasto:customer_open_requests").keys() >= {("zed",), ("acme",)}
    wait_until(lambda: samples(wan, "zed", "impasto:customer_outputs_total") == {("zed",): before + 2})
    lines = [json.loads(line) for line in wan.log.splitlines()]
    (line,) = (line for line in lines if line.get("id") == jobs[0].id and "outcome" in line)
    assert (line["customer"], "of 'zed'" in line["message"]) == ("zed", True)
    assert "sk-" not in wan.log


def test_a_flood_of_urgent_requests_leaves_room_and_is_overtaken(wan):
    wait_until(lambda: wan.open_requests() == 0)
    with wan.paused():
        flood = [begin(wan, "acme", priority=-1000) for _ in range(12)]
        wait_until(lambda: wan.open_requests() == 12)
        with begin(wan, "acme") as one_more:
            status, _, answer = read_answer(one_more)
        assert (status, "its share" in answer["error"]["message"]) == (429, True)
        quiet = begin(wan, "ops", priority=1000, seed=777)
        wait_until(lambda: wan.open_requests() == 13)
        assert samples(wan, "ops", "vllm_omni:num_requests_waiting")[()] >= 10
        earlier = len(wan.log)
    for client in (*flood, quiet):
        with client:
            assert client.recv(12) == b"HTTP/1.1 200"

    def ended():
        lines = [json.loads(line) for line in wan.log[earlier:].splitlines(keepends=True) if line.endswith("\n")]
        return [line["customer"] for line in lines if "seeds" in line]

    wait_until(lambda: len(ended()) == 13)
    assert ended().index("ops") <= 3


def test_a_request_that_is_given_up_in_the_queue_leaves_it(wan):
    with wan.paused():
        clients = [begin(wan, "acme") for _ in range(5)]
        wait_until(lambda: wan.open_requests() == 5)
        for client in clients:
            client.close()
        wait_until(lambda: wan.open_requests() == 0)
    assert finished(wan, client_of(wan, "acme").videos.create(prompt="a cat", extra_body=CLIP)).status == "completed"


def test_the_file_can_be_changed_while_serving(wan, keys):
    def status(name):
        return wan.http.get("/v1/models", headers=bearer(name)).status_code

    (draft := keys.with_suffix(".new")).write_text(KEYS + "new: {key: sk-new}\n")
    draft.rename(keys)
    wait_until(lambda: status("new") == 200)
    keys.write_text(KEYS)
    wait_until(lambda: status("new") == 401)
    assert status("acme") == 200


@pytest.mark.slow
def test_jobs_keep_their_customers_over_a_kill_and_older_ones_go_to_the_admins(checkpoint, keys, tmp_path):
    with serve(checkpoint, tmp_path) as server:
        older = finished(server, create(server))
    with serve(checkpoint, tmp_path, "--keys-file", keys) as server, server.paused():
        flood = [client_of(server, "acme").videos.create(prompt="a cat", extra_body=CLIP) for _ in range(12)]
        quiet = client_of(server, "zed").videos.create(prompt="a dog", extra_body=CLIP)
        server.process.kill()
    with serve(checkpoint, tmp_path, "--keys-file", keys) as server:
        for job in flood:
            assert client_of(server, "acme").videos.poll(job.id, poll_interval_ms=20).status == "completed"
        assert [(job.id, job.status) for job in client_of(server, "zed").videos.list()] == [(quiet.id, "completed")]
        # Any of the flood may end first: a job that was being taken in at the kill is a suspect.
        ends = sorted(server.log.index(f"{job.id} of 'acme'") for job in flood)
        assert server.log.index(f"{quiet.id} of 'zed'") < ends[-2]
        assert [job.id for job in client_of(server, "ops").videos.list()] == [older.id]
        assert client_of(server, "ops").videos.download_content(older.id).content[4:8] == b"ftyp"


@pytest.mark.slow
def test_a_backlog_in_front_of_the_engine_adds_a_replica(keys):
    flags = ("--min-replicas=1", "--max-replicas=2", "--scale-up-delay=2", "--enforce-eager", "--keys-file", keys)
    with Server("demo", *flags) as server, ThreadPoolExecutor(48) as pool:

        def flood(_):
            while len(server.readiness()["replicas"]) < 2:
                assert client_of(server, "acme").images.generate(prompt="a ring").data

        list(pool.map(flood, range(48)))
        server.wait_for_replicas(2)


@pytest.mark.slow
def test_the_recipe(tmp_path):
    recipe = section("recipes.md", "Give each customer a key")
    (tmp_path / "keys.yaml").write_text(blocks(recipe, "yaml")[0])
    words, variables = served_by(blocks(recipe, "sh")[0])
    with Server(*words, "--enforce-eager", env=variables, cwd=tmp_path) as server:
        assert run_against(server, recipe, tmp_path) == 'impasto:customer_outputs_total{customer="acme"} 1.0\n'
    assert Image.open(tmp_path / "circle.png").size == (128, 128)
