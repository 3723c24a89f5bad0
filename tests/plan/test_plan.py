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
from impasto.catalog.families import FAMILIES
from impasto.catalog.model import open_model
from impasto.cli.engine_flags import engine_settings
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.errors import ConfigError
from impasto.plan.census import Census, Workload
from impasto.plan.hardware import GIB, NAMES, find_device
from impasto.plan.launch import planned_config
from impasto.plan.predict import Forecast
from impasto.plan.search import GOALS, rank_layouts
from impasto.worker.census import count
from tests.support import checkpoints
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import plain_request
from tests.support.selection import slow_except

H100 = find_device("h100", 8)
ONE_OF_EACH = {
    spec.pipeline: name for name, spec in reversed(checkpoints.FAMILIES.items()) if spec.pipeline in FAMILIES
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


@pytest.mark.parametrize("pipeline", slow_except(FAMILIES, "QwenImagePipeline", "WanPipeline"))
def test_every_family_gets_a_plan_that_counts_its_weights(pipeline, checkpoint):
    folder = checkpoint(ONE_OF_EACH[pipeline])
    census, work = measure(folder, "float32")
    loaded = set(Rank(folder).family.state_dict(keep_vars=True).values())  # its buffers take memory too
    assert Forecast(census, work, H100, build_config()).weight_bytes == sum(tensor.nbytes for tensor in loaded)
    assert work.branches == 4 or pipeline not in ("LTX2Pipeline", "DreamIDOmni")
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

    with (
        counting("all_to_all_single", lambda _, send, *__: send.nbytes),
        counting("batch_isend_irecv", lambda ops: sum(op.tensor.nbytes for op in ops if op.op is dist.isend)),
        counting("all_reduce", lambda tensor: tensor.nbytes),  # between two ranks, each sends as much as it holds
        counting("all_gather", lambda *_: 0),
    ):
        rank.runner._predict([state])
    branch, *_ = branches = rank.family.branches(state)
    shape = dict(branches=len(branches), tokens=len(branch.tokens), text_tokens=len(branch.condition.text))
    return calls.total(), sent.total(), shape, rank.runner.weight_bytes()


@pytest.mark.parametrize("axis", ["ulysses_degree", "ring_degree", "tensor_parallel_size"])
def test_collectives_and_bytes_in_a_step_follow_the_formula(axis, checkpoint, world):
    (calls, sent, shape, held), (_, other_sent, *_) = world(2).run(one_step_traffic, checkpoint("flux1"), {axis: 2})
    census, work = measure(checkpoint("flux1"), "float32")
    forecast = Forecast(census, replace(work, **shape), H100, build_config(**{axis: 2}))
    (traffic,) = forecast.traffic.values()
    assert calls == traffic.collectives + (axis != "tensor_parallel_size")  # which gathers no predictions
    assert (sent + other_sent) / 2 == traffic.sent
    assert held == pytest.approx(forecast.weight_bytes, rel=0.02)


def test_the_goal_decides(qwen):
    fastest, busiest, varied = (rank_layouts(*qwen, H100, 8, goal, {})[0] for goal in GOALS)
    assert busiest.settings == dict(num_replicas=8)
    assert fastest.settings["cfg_parallel_size"] == 2 and "num_replicas" not in fastest.settings
    assert varied.settings == dict(num_replicas=8, elastic=True)
    assert varied.latency < busiest.latency / 3 and varied.throughput == busiest.throughput


def test_a_slow_link_leads_to_replicas_and_cfg(qwen):
    best = rank_layouts(*qwen, replace(H100, link=1e9), 8, "latency", {})[0].settings
    assert (best["num_replicas"], best["cfg_parallel_size"]) == (4, 2)


def test_memory_is_saved_only_when_nothing_else_fits(qwen):
    small, savings = find_device("4090", 1), {"quantization", "enable_cpu_offload", "enable_layerwise_offload"}
    assert not any(plan.settings.keys() & savings for plan in rank_layouts(*qwen, small, 4, "both", {}))
    assert all(plan.settings.keys() & savings for plan in rank_layouts(*qwen, small, 1, "both", {}))
    (exact,) = rank_layouts(*qwen, small, 1, "both", {}, exact=True)
    assert exact.settings == dict(enable_layerwise_offload=True)
    with pytest.raises(ConfigError, match="no layout fits 1 x 4090"):
        rank_layouts(*qwen, replace(small, memory=GIB), 1, "both", {})


@pytest.mark.slow
def test_a_video_model_is_counted_as_released(released):
    census, work = released("wan21")
    assert (work.tokens, work.branches) == (21 * 30 * 52, 2)
    assert census.active_weights + census.context_weights == pytest.approx(30 * (8 * 1536 + 2 * 8960) * 1536, rel=0.01)


@settings(max_examples=15)
@given(gpus=st.integers(1, 24), card=st.sampled_from(NAMES[:-1]), goal=st.sampled_from(GOALS))
def test_the_best_plans_are_valid_flags_for_every_device(qwen, gpus, card, goal):
    for plan in rank_layouts(*qwen, device := find_device(card, gpus), gpus, goal, {})[:2]:
        config = build_config(**engine_settings(parse(["serve", *plan.flags])))
        assert config.num_replicas * config.parallel_config.world_size == gpus
        assert plan.memory <= 0.9 * device.memory


@pytest.mark.slow
def test_the_command_prints_one_to_run_and_imports_no_torch():
    code = "import sys; from impasto.cli.main import main; main(); assert 'torch' not in sys.modules"
    words = shlex.split("plan demo --gpus 4 --gpu H100 --goal throughput --size 256x128 --steps 7")
    output = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    assert "256x128, 7 steps, 2 guidance branches" in output and "predictions" in output
    assert output.splitlines()[-1] == "impasto serve demo --num-replicas 4"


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


def test_num_gpus_alone_asks_the_planner_and_keeps_the_other_settings(two_cards, caplog):
    logger = logging.getLogger("impasto.plan.launch")
    with patch.object(logger, "handlers", [caplog.handler]), caplog.at_level(logging.INFO, logger.name):
        config = planned_config(num_gpus=2, devices="1,0", max_num_seqs=3)
    assert (config.num_replicas, config.devices, config.max_num_seqs) == (2, (1, 0), 3)
    assert "chose --num-replicas 2 for 2 x a100-pcie" in caplog.text  # so small a model gains nothing from a team


def test_num_gpus_must_agree_with_a_layout():
    assert planned_config(num_gpus="4", ulysses_degree=2, num_replicas=2).num_replicas == 2
    for settings_given, message in [
        (dict(num_gpus=4, ulysses_degree=2), "num_gpus is 4, but the layout uses 2"),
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
