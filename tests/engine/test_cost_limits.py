"""Admission by cost: released models on simulated H100s, and tiny ones on real workers."""

import json
import re
from dataclasses import replace
from functools import cache
from math import inf

import pytest

from benchmarks.peak_memory import measure
from impasto import Omni
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.config.vae_default import with_default_bands
from impasto.costs.census import Census
from impasto.costs.devices import GIB
from impasto.engine.costs import Costs
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.messages import Ready, Room, Step
from impasto.plan.census import Workload
from impasto.plan.hardware import find_device
from impasto.plan.predict import Forecast
from impasto.request import Request
from impasto.worker.census import count
from tests.support.published import published
from tests.support.released import write_released
from tests.support.requests import sample_picture
from tests.support.selection import slow_except
from tests.support.server import Server, impasto
from tests.support.stock_variants import describing_here

H100 = find_device("h100", 8)
UHD = dict(width=3840, height=2160)
FULL_HD_20_S = dict(width=1920, height=1088, seconds=20)
HUGE = dict(width=7680, height=4320, num_frames=1025)
EIGHT = dict(cfg_parallel_size=2, ulysses_degree=4)
# The bytes of the models that the quick tests use, since counting them takes seconds.
WEIGHTS = {
    "wan-14b": dict(denoiser_bytes=28.6e9, text_bytes=11.4e9, vae_bytes=0.29e9),
    "flux1": dict(denoiser_bytes=23.8e9, text_bytes=9.8e9, vae_bytes=0.107e9),
}


class Deployment:
    """The front of an engine whose workers have reported what their weights leave of `memory`."""

    def __init__(self, model, census, memory=H100.memory, host=1000 * GIB, ready=None, **settings):
        config = with_default_bands(build_config(**settings))
        self.intake = Intake(model, config)
        self.costs = Costs(model.parameters)
        self.costs.use_configs(model, config)
        forecast = Forecast(census, Workload.of(model, config, {}), H100, config)
        self.card = Ready("cuda", "bfloat16", True, 0, 0, device_name="NVIDIA H100 80GB HBM3")
        for group in config.groups:
            rooms = (Room("node", host, memory - forecast.weight_bytes(group.stages) - GIB),) * len(group.devices)
            self.costs.calibrate(replace(self.card, stages=group.stages, rooms=rooms, **ready or {}))

    def jobs(self, count=1, decode=True, pictures=(), **settings):
        return self.intake.jobs("id", Request("a cat", settings, count, decode=decode, pictures=pictures))

    def refusal(self, **request):
        return self.costs.refusal(self.jobs(**request))


@pytest.fixture(scope="module")
def released(checkpoint, tmp_path_factory):
    @cache
    def opened(name):
        family = "wan21" if name == "wan-14b" else name
        folder = write_released(family, checkpoint(family), tmp_path_factory.mktemp("full") / "m", shallow=False)
        if name == "wan-14b":
            (folder / "transformer/config.json").write_text(
                json.dumps(published("Wan2.1-T2V-14B-Diffusers/transformer"))
            )
        return open_model(build_config(model=folder), weights=False)

    return opened


@pytest.fixture(scope="module")
def deploy(released):
    def deployed(name, **settings):
        model = released(name)
        if name not in WEIGHTS:
            return Deployment(model, Census(**count(model, "bfloat16")), **settings)
        return Deployment(model, replace(Census.estimate(model, item_bytes=2), **WEIGHTS[name]), **settings)

    return deployed


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_simulated_cards_hold_the_released_weights(name, released):
    counted = count(released(name), "bfloat16")
    assert {part: counted[part] for part in WEIGHTS[name]} == pytest.approx(WEIGHTS[name], rel=0.03)


@pytest.mark.parametrize("family", slow_except(["qwen-image", "flux1", "z-image", "ovis"], "flux1"))
def test_a_4k_picture_fits_one_h100(family, deploy):
    assert deploy(family).refusal(**UHD, count=10, negative_prompt="blurry") is None


def test_20_seconds_of_1080p_fit_eight_h100s_though_a_step_takes_minutes(deploy):
    wan = deploy("wan-14b", **EIGHT)
    assert wan.refusal(**FULL_HD_20_S) is None
    assert wan.costs.expected(Step, wan.jobs(**FULL_HD_20_S)) > 120


def test_on_one_h100_only_memory_stands_in_their_way(deploy):
    wan = deploy("wan-14b")
    assert wan.refusal(width=1280, height=720, seconds=5) is None
    refusal = wan.refusal(**FULL_HD_20_S)
    assert re.search(
        r"one step needs about 2\d\d\.\d GiB, and a worker has 4\d\.\d GiB.*--ulysses-degree", str(refusal)
    )
    assert wan.costs.expected(Step, wan.jobs(**FULL_HD_20_S)) > 1200
    assert deploy("wan-14b", memory=400 * GIB).refusal(**FULL_HD_20_S) is None


@pytest.mark.slow
def test_ltx_makes_20_seconds_of_1080p_on_eight_h100s(deploy):
    assert deploy("ltx2", ulysses_degree=8, use_hsdp=True).refusal(**FULL_HD_20_S) is None


@pytest.mark.parametrize(
    ("asked", "param"),
    [(HUGE, "size"), (dict(width=1280, height=720, seconds=60), "seconds"), (dict(num_frames=1025), "num_frames")],
)
def test_a_refusal_blames_what_is_furthest_above_its_default(asked, param, deploy):
    assert deploy("wan-14b").refusal(**asked).param == param


@pytest.mark.parametrize("override", [0, "100TiB"])
def test_an_operator_overrides_the_memory_and_the_step_still_has_its_bound(override, deploy):
    wan = deploy("wan-14b", max_request_memory=override)
    assert wan.refusal(**FULL_HD_20_S) is None
    assert re.search(
        r"would take about [\d,]+ s, over the limit of 3600 s \(--max-step-seconds\)", str(wan.refusal(**HUGE))
    )
    assert deploy("wan-14b", max_request_memory=override, max_step_seconds=0).refusal(**HUGE) is None


def test_a_decode_that_does_not_fit_names_the_flag_with_which_it_does(deploy):
    short = dict(width=2560, height=1440, num_frames=5)
    assert re.search("decoding needs about .*--vae-use-tiling", str(deploy("wan-14b").refusal(**short)))
    assert deploy("wan-14b").refusal(**short, decode=False) is None
    for settings in (dict(vae_use_tiling=True), dict(decoder_devices="1"), dict(ulysses_degree=2)):
        assert deploy("wan-14b", **settings).refusal(**short) is None, settings


def test_offload_and_a_measured_warm_up_make_room(deploy):
    asked = dict(width=1280, height=720, seconds=10)
    assert "--enable-layerwise-offload" in str(deploy("wan-14b").refusal(**asked))
    assert deploy("wan-14b", enable_layerwise_offload=True).refusal(**asked) is None
    assert deploy("wan-14b", ready=dict(step_bytes_per_token=100_000)).refusal(**asked) is None


@pytest.mark.slow
def test_an_input_picture_counts_where_the_encoder_is(deploy):
    asked = dict(width=2560, height=1440, num_frames=5, pictures=[sample_picture()])
    assert "encoding its input needs" in str(deploy("wan21-i2v", decoder_devices="1").refusal(**asked))


def test_all_outputs_of_a_request_must_fit_the_host(deploy):
    wan = deploy("wan-14b", host=8 * GIB)
    assert wan.refusal(count=10) is None
    refusal = wan.refusal(count=100)
    assert ("of the host's memory" in str(refusal), refusal.param) == (True, "n")


def test_cpu_workers_share_their_host(deploy):
    cpu = dict(memory=inf, host=24 * GIB, ready=dict(device="cpu"), max_step_seconds=0)
    assert deploy("flux1", **cpu).refusal(**UHD) is None
    assert "a worker has 12.0 GiB" in str(deploy("flux1", num_replicas=2, **cpu).refusal(**UHD))


def test_a_restart_under_load_does_not_shrink_the_room(deploy):
    flux = deploy("flux1")
    flux.costs.calibrate(replace(flux.card, rooms=(Room("node", GIB, GIB),)))
    assert flux.refusal(**UHD) is None


@pytest.mark.parametrize(("asked", "message"), [({}, None), (HUGE, "GiB"), (dict(width=2048, height=2048), "seconds")])
def test_a_stock_pipeline_is_priced_too(asked, message, checkpoint):
    config = build_config(model=checkpoint("cogvideo"), max_step_seconds=1)
    with describing_here():
        model = open_model(config)
    costs = Costs(model.parameters)
    costs.use_configs(model, config)
    costs.calibrate(Ready("cpu", "float32", False, 0, 0, rooms=(Room("node", 16 * GIB, inf),)))
    refusal = costs.refusal(Intake(model, config).jobs("id", Request("a cat", asked)))
    assert message in str(refusal) if message else refusal is None


@pytest.mark.slow
def test_the_server_refuses_a_huge_clip_on_both_routes_and_goes_on(checkpoint, tmp_path):
    with Server(checkpoint("wan21"), "--dtype=float32", "--enforce-eager", "--video-store", tmp_path) as server:
        for path in ("/v1/videos", "/v1/videos/sync"):
            response = server.http.post(path, data=dict(prompt="a cat", size="7680x4320", num_frames="1025"))
            assert response.status_code == 400
            assert re.search(r"7680x4320 with 1,025 frames.* GiB.*--max-request-memory", response.text)
        assert server.http.get("/v1/videos").json()["data"] == []
        small = dict(prompt="a cat", size="32x32", num_frames="5", num_inference_steps="1")
        assert server.http.post("/v1/videos/sync", data=small).status_code == 200


@pytest.mark.slow
def test_python_is_refused_too(checkpoint):
    with Omni(checkpoint("wan21"), enforce_eager=True) as omni, pytest.raises(RequestError, match="GiB") as refusal:
        omni.generate("a cat", **HUGE)
    assert refusal.value.param == "size"


def test_the_command_is_refused_though_it_asks_before_the_workers_are_ready(checkpoint, tmp_path):
    flags = ["--size=7680x4320", "--num-frames=1025", "--enforce-eager", "-o", tmp_path / "out.mp4"]
    result = impasto("generate", checkpoint("wan21"), "a cat", *flags)
    assert (result.returncode > 0, "--max-request-memory" in result.stderr) == (True, True), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "asked"),
    [("qwen-image", dict(width=2048, height=2048)), ("wan21", dict(width=1280, height=720, num_frames=9))],
)
@pytest.mark.usefixtures("cold_workers")  # a forked one misses the allocator's setting
def test_the_estimate_is_near_a_real_workers_peak(family, asked, checkpoint):
    figures = measure(checkpoint(family), asked)
    assert 2 / 3 < figures.predicted_bytes / figures.measured_bytes < 3 / 2
