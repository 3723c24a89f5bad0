"""The planner: its counts against real ranks, its choices, and its commands."""

import logging
import os
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planner import PAGE, cpu_figures
from impasto.catalog.model import open_model
from impasto.catalog.registry import installed
from impasto.cli.engine_flags import engine_settings
from impasto.cli.main import parse
from impasto.cli.plan import run
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.devices import GIB
from impasto.errors import ConfigError
from impasto.plan.alternatives import rank_with_alternatives
from impasto.plan.capacity import Demand, find_capacity
from impasto.plan.census import Workload
from impasto.plan.hardware import NAMES, find_device
from impasto.plan.launch import planned_config
from impasto.plan.layout import OFFLOADS
from impasto.plan.predict import Forecast
from impasto.plan.ranking import GOALS, is_clearly_better
from impasto.plan.search import Search, rank_layouts
from impasto.worker.census import count
from tests.support import checkpoints
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import plain_request
from tests.support.selection import slow_except

H100 = find_device("h100", 8)
ONE_OF_EACH = {
    spec.pipeline: name
    for name, spec in reversed(checkpoints.FAMILIES.items())
    if spec.pipeline in installed().families
}


def measure(folder, dtype="bfloat16", **request):
    config = build_config(model=folder)
    model = open_model(config, weights=False)
    return Census(**count(model, dtype)), Workload.of(model, config, request)


@pytest.fixture(scope="module")
def released(checkpoint, tmp_path_factory):
    @cache
    def counted(family, **request):
        folder = write_released(family, checkpoint(family), tmp_path_factory.mktemp("full") / "m", shallow=False)
        return measure(folder, **request)

    return counted


@pytest.fixture(scope="module")
def qwen(released):
    return released("qwen-image", negative_prompt=" ")


@pytest.mark.parametrize("pipeline", slow_except(installed().families, "QwenImagePipeline", "WanPipeline"))
def test_every_family_gets_a_plan_that_counts_its_weights(pipeline, checkpoint):
    folder = checkpoint(ONE_OF_EACH[pipeline])
    census, work = measure(folder, "float32")
    loaded = set(Rank(folder).family.state_dict(keep_vars=True).values())  # its buffers take memory too
    whole = Forecast(census, work, H100, build_config(offload_modulation=False)).weight_bytes()
    assert whole == sum(tensor.nbytes for tensor in loaded)
    by_time_alone = (
        pipeline.startswith(("QwenImage", "MiniMaxH3", "HunyuanVideo")) and pipeline != "QwenImage21Pipeline"
    )
    on_host = census.modulation_bytes if by_time_alone else 0
    assert Forecast(census, work, H100, build_config()).weight_bytes() == pytest.approx(whole - on_host)
    if branches := dict(DreamIDOmni=4, LTX2Pipeline=3).get(pipeline):  # this LTX-2 has no branch that perturbs
        assert work.branches == branches
    assert census.active_weights > 0 and census.sums >= census.blocks > 0
    assert rank_layouts(census, work, replace(H100, memory=1000 * GIB), 2, "latency", {})[0].latency > 0


def one_step_traffic(folder, layout):
    rank, calls, sent = Rank(folder, **layout), Counter(), Counter()
    state = rank.state(**plain_request("flux1"))

    def counting(name, size):
        real = getattr(dist, name)

        def call(*args, **kwargs):
            calls[name] += 1
            sent[name] += size(*args)
            return real(*args, **kwargs)

        return patch.object(dist, name, call)

    branch, *_ = branches = rank.family.denoiser.branches(state)  # which gathers the schedule's modulation
    with (
        counting("all_to_all_single", lambda _, send, __, sizes: send[0].nbytes * sizes[1 - dist.get_rank()]),
        counting("batch_isend_irecv", lambda ops: sum(op.tensor.nbytes for op in ops if op.op is dist.isend)),
        counting("all_reduce", lambda tensor: tensor.nbytes),  # between two ranks, each sends as much as it holds
        counting("all_gather", lambda *_: 0),
    ):
        rank.runner.denoising.predict([state])
    shape = dict(branches=len(branches), tokens=len(branch.tokens), text_tokens=len(branch.condition.text))
    return calls.total(), sent.total(), shape, rank.runner.weight_bytes()


@pytest.mark.parametrize("axis", ["ulysses_degree", "ring_degree", "tensor_parallel_size"])
def test_collectives_and_bytes_in_a_step_follow_the_formula(axis, checkpoint, world):
    (calls, sent, shape, held), (_, other_sent, *_) = world(2).run(one_step_traffic, checkpoint("flux1"), {axis: 2})
    census, work = measure(checkpoint("flux1"), "float32")
    forecast = Forecast(census, replace(work, **shape), H100, build_config(**{axis: 2}))
    (traffic,) = forecast.costs.traffic(forecast.load).values()
    assert calls == traffic.collectives + (axis != "tensor_parallel_size")  # which gathers no predictions
    assert (sent + other_sent) / 2 == traffic.sent
    assert held == pytest.approx(forecast.weight_bytes(), rel=0.02)


def test_the_goal_decides(qwen):
    fastest, busiest, varied = (rank_layouts(*qwen, H100, 8, goal, {})[0] for goal in GOALS)
    assert busiest.settings == dict(num_replicas=8)
    assert fastest.settings["cfg_parallel_size"] == 2 and "num_replicas" not in fastest.settings
    assert varied.settings == dict(num_replicas=8, elastic=True)
    assert varied.latency < busiest.latency / 3 and varied.throughput == busiest.throughput


def test_a_slow_link_leads_to_replicas_and_cfg(qwen):
    best = rank_layouts(*qwen, replace(H100, link=1e9), 8, "latency", {})[0].settings
    assert (best["num_replicas"], best["cfg_parallel_size"]) == (4, 2)


def test_memory_is_saved_only_by_layouts_that_need_it(qwen):
    small = find_device("4090", 1)
    search = Search(*qwen, small, {})
    plans = search.ranked(4, "latency")
    assert {plan.adds_offload for plan in plans} == {True, False} and not any(plan.adds_quantization for plan in plans)
    for plan in filter(lambda plan: plan.adds_offload, plans):
        without = {name: value for name, value in plan.settings.items() if name not in OFFLOADS}
        assert search.forecast(without).memory > plan.room
    assert [plan.adds_quantization for plan in search.ranked(1, "both")][:2] == [False, True]
    (exact,) = rank_layouts(*qwen, small, 1, "both", {}, exact=True)
    assert exact.settings == dict(enable_layerwise_offload=True)
    with pytest.raises(ConfigError, match="no layout fits 1 x 4090"):
        rank_layouts(*qwen, replace(small, memory=GIB), 1, "both", {})


def test_replicas_with_offload_beat_a_split_that_fits_without(qwen):
    small = find_device("4090", 1)
    one, three = (rank_layouts(*qwen, small, count, "throughput", {})[0] for count in (1, 3))
    assert three.settings == dict(num_replicas=3, enable_layerwise_offload=True)
    assert three.throughput == pytest.approx(3 * one.throughput)
    assert three.offloaded == one.offloaded == qwen[0].text_bytes + qwen[0].denoiser_bytes


@pytest.mark.parametrize(("host", "offloads"), [(256 * GIB, True), (32 * GIB, False)])
def test_num_gpus_offloads_only_what_the_host_can_hold(qwen, host, offloads):
    with (
        patch("impasto.plan.launch.take_census", return_value=qwen[0]),
        patch("impasto.plan.launch.Workload.of", return_value=qwen[1]),
        patch("impasto.plan.launch.available_host_bytes", return_value=host),
    ):
        assert planned_config(num_gpus=3, gpu="4090").offloads == offloads


@pytest.mark.slow
@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("card", ["h100", "4090"])
def test_fewer_gpus_are_named_exactly_where_they_are_clearly_better(qwen, card, goal):
    device = find_device(card, 1)
    rankings = {gpus: rank_with_alternatives(*qwen, device, gpus, goal, {}) for gpus in (*range(1, 13), 19)}
    for gpus, ranking in rankings.items():
        others = [other.plans[0] for fewer, other in rankings.items() if fewer < gpus]
        if any(is_clearly_better(other, ranking.plans[0], goal) for other in others):
            assert ranking.fewer
        if ranking.fewer:
            assert is_clearly_better(ranking.fewer.plan, ranking.plans[0], goal) and ranking.fewer.devices < gpus


@pytest.mark.slow
@pytest.mark.parametrize("card", ["4090", "l40s", "h100"])
def test_a_rate_finds_nothing_clearly_quicker_than_the_plan_for_as_many_gpus(qwen, card):
    search = Search(*qwen, find_device(card, 1), {})
    for deployment in find_capacity(search, Demand(1e-4, 1e4)).deployments:
        best = search.ranked(deployment.devices, "latency")[0]
        assert (best.chosen_over or best).latency <= 1.1 * 1.005 * deployment.plan.latency


@pytest.fixture(scope="module")
def flux2(released):
    return released("flux2-dev", text_encoder_out_layers=(0, 1, 2))


def test_flux2_is_busiest_with_seven_replicas_and_one_encoder(flux2):
    best = rank_layouts(*flux2, H100, 8, "throughput", {})
    assert best[0].settings == dict(num_replicas=7, encoder_devices="7")
    assert dict(num_replicas=8) not in [plan.settings for plan in best]  # each would hold both models
    assert best[0].throughput > max(plan.throughput for plan in best if not (plan.adds_a_pool or plan.adds_offload))
    offloaded = next(plan for plan in best if plan.adds_offload)
    assert offloaded.settings == dict(num_replicas=8, enable_cpu_offload=True)
    assert best[0].throughput < offloaded.throughput < 1.1 * best[0].throughput  # which is within the error


def test_flux2_gives_up_a_little_latency_for_half_the_memory(flux2):
    best, quickest, *_ = rank_layouts(*flux2, H100, 8, "latency", {})
    assert best.chosen_over == quickest and best.settings["tensor_parallel_size"] == 2
    assert best.memory < 0.6 * quickest.memory and quickest.latency < best.latency < 1.05 * quickest.latency


def test_the_flags_for_flux2_put_its_encoder_on_one_device_alone(flux2):
    plan = rank_layouts(*flux2, H100, 8, "throughput", {})[0]
    *replicas, encoder = build_config(**engine_settings(parse(["serve", *plan.flags]))).groups
    assert [group.devices for group in replicas] == [(device,) for device in range(7)]
    assert {group.stages for group in replicas} == {frozenset({Stage.DENOISE, Stage.DECODE})}
    assert (encoder.devices, encoder.stages) == ((7,), {Stage.ENCODE})


def test_no_pool_is_added_where_the_operator_lists_the_devices(flux2):
    plans = rank_layouts(*flux2, H100, 8, "throughput", dict(devices="8,9,10,11,12,13,14,15"))
    assert not any(plan.adds_a_pool for plan in plans)


def test_a_stock_pipeline_gets_replicas_and_no_pool(checkpoint):
    assert planned_config(num_gpus=3, model=checkpoint("sdxl")).num_replicas == 3
    with pytest.raises(ConfigError, match="stock pipeline, so decoder_devices cannot apply"):
        planned_config(num_gpus=3, model=checkpoint("sdxl"), decoder_devices=2)


def test_a_team_costs_what_the_same_fixed_layout_does(qwen):
    fixed = Forecast(*qwen, H100, build_config(world_size=4))
    elastic = Forecast(*qwen, H100, build_config(num_replicas=7, elastic=True))  # whose largest team is of four
    assert elastic.latency == pytest.approx(fixed.latency)


def test_each_kind_of_device_holds_only_its_own_stages(flux2):
    census, work = flux2
    forecast = Forecast(census, work, H100, build_config(tensor_parallel_size=4, encoder_devices=4, decoder_devices=5))
    assert forecast.replica_stages == {Stage.DENOISE}
    assert forecast.weight_bytes(forecast.replica_stages) < census.denoiser_bytes / 3
    assert forecast.memory == census.text_bytes  # the encoder's device is the fullest, and holds it whole


def test_the_slowest_stage_sets_the_throughput(qwen):
    def forecast(replicas, **pools):
        return Forecast(*qwen, H100, build_config(num_replicas=replicas, **pools))

    few = forecast(2, encoder_devices=0, decoder_devices=0)
    assert few.throughput == 2 / few.replica_seconds > forecast(2).throughput
    assert few.latency == forecast(2).latency
    encoder = forecast(10**5, encoder_devices=0).throughput
    decoder = forecast(10**5, decoder_devices=0).throughput
    assert forecast(10**5, encoder_devices="0,1").throughput == pytest.approx(2 * encoder)
    assert forecast(10**5, encoder_devices=0, decoder_devices=1).throughput == min(encoder, decoder)
    shared = forecast(10**5, encoder_devices=0, decoder_devices=0).throughput
    assert 1 / shared == pytest.approx(1 / encoder + 1 / decoder)


def test_a_pool_grows_with_the_replicas_that_it_serves(flux2):
    best = rank_layouts(*flux2, H100, 2048, "throughput", {})[0]
    forecast = Forecast(*flux2, H100, build_config(**best.settings))
    assert len(forecast.config.encoder_devices) > 1
    assert best.throughput == pytest.approx(2048 / (forecast.replica_seconds + forecast.pool_seconds), rel=0.01)


@pytest.mark.parametrize("pools", [dict(decoder_devices=0), dict(encoder_devices="2,3", decoder_devices="3")])
def test_the_operators_pools_are_the_only_ones(qwen, pools):
    plans = rank_layouts(*qwen, H100, 6, "latency", pools)
    assert not any(plan.adds_a_pool for plan in plans)
    assert {build_config(**pools | plan.settings).device_count for plan in plans} == {6}
    assert "num_replicas" not in plans[0].settings


@pytest.mark.slow
def test_a_video_model_is_counted_as_released(released):
    census, work = released("wan21")
    assert (work.tokens, work.branches) == (21 * 30 * 52, 2)
    assert census.active_weights + census.context_weights == pytest.approx(30 * (8 * 1536 + 2 * 8960) * 1536, rel=0.01)


@settings(max_examples=15)
@given(gpus=st.integers(1, 24), card=st.sampled_from(NAMES[:-1]), goal=st.sampled_from(GOALS))
def test_the_best_plans_are_valid_flags_for_every_device(qwen, gpus, card, goal):
    plans = rank_layouts(*qwen, device := find_device(card, gpus), gpus, goal, {})
    assert plans == sorted(plans, key=lambda plan: plan.adds_quantization)
    for plan in plans[:2]:
        config = build_config(**engine_settings(parse(["serve", *plan.flags])))
        assert config.device_count == gpus
        assert plan.memory <= 0.9 * device.memory


@pytest.mark.slow
def test_the_command_prints_one_to_run_and_imports_no_torch():
    code = "import sys; from impasto.cli.main import main; main(); assert 'torch' not in sys.modules"
    words = shlex.split("plan demo --gpus 4 --gpu H100 --goal throughput --size 256x128 --steps 7")
    output = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    assert "256x128, 7 steps, 2 guidance branches" in output and "predictions" in output
    assert output.splitlines()[-1].startswith("impasto serve demo --num-replicas 4 --default-sampling-params ")


@pytest.mark.slow
def test_the_command_prints_the_pools(capsys):
    run(parse(shlex.split("plan demo --gpus 4 --gpu h100 --goal throughput --encoder-devices 3 --decoder-devices 3")))
    output = capsys.readouterr().out
    assert "replicas 3*, encoder on device 3*, decoder on device 3*" in output
    assert output.splitlines()[-1] == "impasto serve demo --encoder-devices 3 --decoder-devices 3 --num-replicas 3"


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(
        "#!/bin/sh\necho '0, GPU-a, 40960, NVIDIA A100-PCIE-40GB\n1, GPU-b, 81559, NVIDIA H100 80GB HBM3'"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_the_smallest_visible_card_is_detected(two_cards, monkeypatch):
    assert find_device(None, 2) == replace(find_device("a100-pcie", 2), memory=40 * GIB)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert find_device(None, 1).name == "h100"
    with pytest.raises(ConfigError, match="1 are visible"):
        find_device(None, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_device(None, 2).is_cpu


@pytest.mark.parametrize(
    ("listed", "figures"),
    [("Tesla T4, 7.5", "t4"), ("NVIDIA GeForce RTX 2080 Ti, 7.5", "t4"), ("NVIDIA A10G, 8.6", "a100-pcie")],
)
def test_a_card_without_bfloat16_is_not_planned_as_if_it_had_it(listed, figures, two_cards, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '0, GPU-a, 15360, {listed}'")
    device = find_device(None, 1)
    assert (device.flops, device.memory) == (find_device(figures, 1).flops, 15 * GIB)
    assert find_device("t4", 1).flops < 10e12  # float32's rate, not that of its float16 tensor cores


def test_num_gpus_alone_asks_the_planner_and_keeps_the_other_settings(two_cards, caplog):
    logger = logging.getLogger("impasto.plan.launch")
    with patch.object(logger, "handlers", [caplog.handler]), caplog.at_level(logging.INFO, logger.name):
        config = planned_config(num_gpus=2, devices="1,0", max_num_seqs=3)
    assert (config.num_replicas, config.devices, config.max_num_seqs) == (2, (1, 0), 3)
    assert "chose --num-replicas 2 for 2 x a100-pcie" in caplog.text  # so small a model gains nothing from a team


def test_num_gpus_leaves_the_operators_pool_its_device():
    config = planned_config(num_gpus=3, gpu="h100", encoder_devices=0)
    assert (config.encoder_devices, config.replica_devices) == ((0,), [(1,), (2,)])


@pytest.mark.parametrize(("pool", "vae_ranks"), [("encoder_devices", 2), ("decoder_devices", 1)])
def test_world_size_alone_shares_the_vae_only_where_the_replica_has_it(pool, vae_ranks):
    layout = build_config(world_size=2, **{pool: 0}).parallel_config
    assert (layout.world_size, layout.vae_patch_parallel_size) == (2, vae_ranks)


def test_a_plan_counts_on_the_default_bands_and_needs_no_flag_for_them(qwen):
    plan = rank_layouts(*qwen, H100, 4, "latency", {})[0]
    assert not any(name.startswith("vae") for name in plan.settings)
    assert plan.latency == Forecast(*qwen, H100, planned_config(**plan.settings)).latency
    alone = rank_layouts(*qwen, H100, 4, "latency", dict(vae_patch_parallel_size="1"))[0]
    assert alone.settings == plan.settings
    assert alone.latency > plan.latency


@pytest.mark.parametrize("own", [dict(vae_use_tiling=True), dict(vae_patch_parallel_size=4)], ids=str)
def test_a_plan_asks_for_its_bands_where_a_setting_turns_the_default_off(own, qwen):
    plan = rank_layouts(*qwen, H100, 4, "latency", own)[0]
    layout = planned_config(**own | plan.settings).parallel_config
    assert (layout.vae_patch_parallel_size, layout.vae_parallel_mode) == (4, "spatial_shard_height")


def test_num_gpus_must_agree_with_a_layout():
    assert planned_config(num_gpus=3, num_replicas=2, encoder_devices=2, decoder_devices=2).device_count == 3
    assert planned_config(num_gpus="4", ulysses_degree=2, num_replicas=2).num_replicas == 2
    for settings_given, message in [
        (dict(num_gpus=4, ulysses_degree=2), "num_gpus is 4, but the layout uses 2"),
        (dict(num_gpus=2, num_replicas=2, encoder_devices=2), "the layout uses 3 .*and 1 in pools"),
        (dict(num_gpus=2, encoder_devices=0, decoder_devices=1), "no replica has one"),
        (dict(num_gpus=0), "whole number"),
        (dict(gpu="h100"), "needs num_gpus"),
        (dict(num_gpus=2, gpu="h1000"), "h100"),
        (dict(num_gpus=2, distributed_executor_backend="ray"), "needs gpu"),
    ]:
        with pytest.raises(ConfigError, match=message):
            planned_config(**settings_given)


def test_the_benchmark_reads_the_table_of_two_ranks():
    one, *two = cpu_figures(PAGE.read_text())
    assert len(two) == 5 and all(0 < figure.value < one.value for figure in two)
