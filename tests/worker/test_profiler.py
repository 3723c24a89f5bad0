"""Real workers' traces, through the routes and through Python."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch

from impasto import AsyncOmni, Omni
from impasto.config.profiler import ProfilerConfig
from impasto.errors import ConfigError, RequestError
from impasto.messages import Drop, StartProfile, StopProfile
from impasto.worker.profiler import Profiler
from tests.support.server import Server
from tests.support.traces import marks_of, operators_in, read_trace

SMALL = dict(prompt="a cat", width=32, height=32, num_inference_steps=2, seed=1)
STEPS = ["step 1/2", "step 2/2"]


def light(folder, **more):
    options = dict(torch_profiler_with_stack=False, torch_profiler_dump_cuda_time_total=False)
    return dict(profiler="torch", torch_profiler_dir=str(folder)) | options | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "traces"


@pytest.fixture(scope="module")
def profiled(checkpoint, folder):
    layout = "--usp=2", "--encoder-devices=2", "--vae-patch-parallel-size=1"  # so that the decoder keeps its lane
    flags = "--enforce-eager", *layout, "--profiler-config", json.dumps(light(folder))
    with Server(checkpoint("qwen-image"), *flags, key="key") as server:
        yield server


def test_every_rank_and_pool_worker_writes_a_trace_with_its_stages_and_steps(profiled, folder):
    unprofiled = profiled.generate(**SMALL).json()["data"]
    for body in (None, dict(stages=[0])):
        assert profiled.http.post("/start_profile", json=body).json() == dict(status="SUCCESS")
    assert profiled.generate(**SMALL).json()["data"] == unprofiled
    answer = profiled.http.post("/stop_profile").json()
    assert (answer["status"], answer["lost"]) == ("SUCCESS", [])
    names = [Path(path).relative_to(folder).parts[1:] for path in answer["traces"]]
    assert names == [("pool_device2", "trace_rank0.json.gz"), *(("replica0", f"trace_rank{n}.json.gz") for n in "01")]
    encoder, first, second = map(read_trace, answer["traces"])
    assert list(marks_of(encoder)) == ["stage: encode", "encode"]
    for trace in (first, second):
        assert {"stage: denoise", "admit", *STEPS, "stage: decode"} <= marks_of(trace).keys()
        assert all(operators_in(trace, step) for step in STEPS)
    assert marks_of(first)["decode"]["tid"] != marks_of(first)["step 1/2"]["tid"]
    assert "aten::convolution" in operators_in(first, "decode")
    assert profiled.http.post("/stop_profile").json() == dict(status="SUCCESS", traces=[], lost=[])


def test_the_routes_need_the_key_and_know_one_stage(profiled):
    for path in ("/start_profile", "/stop_profile"):
        assert profiled.http.post(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        refused = profiled.http.post(path, json=dict(stages=[1]))
        assert refused.status_code == 400 and "stages" in refused.text


def test_without_a_config_there_are_no_routes(server):
    assert server.http.post("/start_profile").status_code == 404


@pytest.mark.parametrize("failing", ["/start_profile", "/stop_profile"])
def test_a_folder_that_cannot_be_written_fails_the_call_and_no_worker(failing, profiled, folder):
    if failing == "/stop_profile":
        profiled.http.post("/start_profile").raise_for_status()
    workers = profiled.workers()
    shutil.rmtree(folder, ignore_errors=True)
    folder.touch()
    try:
        answer = profiled.http.post(failing)
    finally:
        folder.unlink()
    assert answer.status_code == 500 and str(folder) in answer.json()["error"]["message"]
    assert profiled.generate(**SMALL).is_success
    assert profiled.workers() == workers


@pytest.mark.slow
def test_omni_records_what_the_config_asks_for(checkpoint, tmp_path):
    config = dict(profiler="torch", torch_profiler_dir=tmp_path, torch_profiler_use_gzip=False)
    config |= dict(torch_profiler_with_memory=True, torch_profiler_record_shapes=True, torch_profiler_with_flops=True)
    with Omni(checkpoint("z-image"), enforce_eager=True, profiler_config=config) as omni:
        for arguments, message in (("../up", None), "profile_prefix"), (("a", [1]), "stages"):
            with pytest.raises(RequestError, match=message):
                omni.start_profile(*arguments)
        assert omni.start_profile("mine", stages=[0]) == [None]
        omni.generate(**SMALL, use_tqdm=False)
        (result,) = omni.stop_profile()
    (path,) = tmp_path.glob("*_mine/replica0/trace_rank0.json")
    assert result == dict(traces=[str(path)], lost=[])
    trace = read_trace(path)
    assert all(operators_in(trace, mark) for mark in ("encode", *STEPS, "decode"))
    assert any(event["name"] == "[memory]" for event in trace)
    assert any(event.get("cat") == "python_function" for event in trace)
    assert any("Input Dims" in event.get("args", {}) for event in trace)
    assert "FLOPs" in path.with_name("profiler_out_0.txt").read_text()


def test_async_omni_profiles_a_stock_pipeline(checkpoint, tmp_path):
    async def profile(omni):
        await omni.start_profile()
        async for _ in omni.generate(**SMALL):
            pass
        return await omni.stop_profile()

    with AsyncOmni(checkpoint("sdxl"), dtype="float32", enforce_eager=True, profiler_config=light(tmp_path)) as omni:
        (result,) = asyncio.run(profile(omni))
    trace = read_trace(*result["traces"])
    assert all("aten::convolution" in operators_in(trace, mark, any_thread=True) for mark in (*STEPS, "decode"))
    with pytest.raises(ConfigError, match="torch_profiler_with_memory"):
        Omni(checkpoint("sdxl"), profiler_config=light(tmp_path, torch_profiler_with_memory=True))


def test_outside_a_profile_nothing_is_marked():
    with torch.profiler.profile() as profile, Profiler(torch.device("cpu"), 0, {}.get).marking(Drop([])):
        pass
    assert not [event for event in profile.events() if "drop" in event.name]


def test_the_profiler_cuda_opens_a_range_with_marks_and_needs_a_gpu(monkeypatch):
    calls = []
    start = StartProfile(ProfilerConfig(profiler="cuda"), "")
    assert "needs a GPU" in Profiler(torch.device("cpu"), 0, {}.get).execute(start).profile_error
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: calls.append("wait"))
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append("stop"))
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: None)
    profiler = Profiler(torch.device("cuda", 0), 0, {}.get)
    profiler.execute(start)
    with profiler.marking(Drop([])):
        pass
    assert profiler.execute(StopProfile()).trace is None
    assert calls == ["wait", "start", "stage: denoise", "drop", "wait", "stop"]
