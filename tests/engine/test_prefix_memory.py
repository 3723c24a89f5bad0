"""The keys and values that a job keeps of its prompt and pictures count in admission, in batches and in CUDA graphs."""

from dataclasses import replace

import pytest

from impasto.accel.graphs import Graphs
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.costs.devices import GIB
from impasto.costs.memory import MemoryModel
from impasto.costs.vae import VaeMemory
from impasto.engine.scheduler import Scheduler
from impasto.engine.task import Task
from impasto.messages import Ready, Room
from impasto.parallel.group import SequenceGroup
from impasto.worker.startup import with_prefix_budget
from impasto.worker.warm_up import Measurements
from tests.engine.test_cost_limits import Deployment
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import plain_request, sample_picture

EDIT = plain_request("qwen21", true_cfg_scale=1.0)


@pytest.fixture(scope="module")
def rank(checkpoint):
    return Rank(checkpoint("qwen21"))


def test_the_estimate_of_a_prefix_is_near_what_is_kept(rank):
    request = EDIT | dict(output_resolution=512, true_cfg_scale=2.0)
    extent = rank.job("only", **request).settings.extent
    kept = sum(condition.text.nbytes for condition in rank.state(**request).conditions)
    census = Census.estimate(rank.model, item_bytes=4)
    assert extent.prefix_tokens * 2 * census.blocks * census.width * 4 == pytest.approx(kept, rel=0.05)
    assert MemoryModel(census, VaeMemory(), rank.config).prefix(extent) > kept


def test_pictures_whose_keys_and_values_do_not_fit_a_card_are_refused(checkpoint, tmp_path):
    folder = write_released("qwen21", checkpoint("qwen21"), tmp_path / "m", shallow=False)
    model = open_model(build_config(model=folder), weights=False)
    census = replace(Census.estimate(model, item_bytes=2), denoiser_bytes=14.2e9, text_bytes=16.3e9)
    request = dict(pictures=[sample_picture()] * 8, output_resolution=1280, true_cfg_scale=2.0)
    assert Deployment(model, census).refusal(**request).param == "image"
    assert Deployment(model, census).refusal(**request | dict(true_cfg_scale=1.0)) is None


def test_a_batch_holds_only_the_prefixes_that_half_of_the_room_does(rank):
    row = rank.family.denoiser.branches(rank.state(**EDIT))[0]
    job = rank.job("only", **EDIT)
    job_bytes = job.settings.extent.prefix_tokens * row.condition.text.nbytes / row.condition.prefix_tokens
    ready = Ready("cuda", "bfloat16", True, 10**6, 0, rooms=(Room("node", GIB, 5 * job_bytes),))
    scheduler = Scheduler(max_jobs=8, token_budget=ready.token_budget)
    scheduler.prefix_budget = with_prefix_budget(ready, Measurements(row=row)).prefix_budget
    for name in "abcd":
        scheduler.waiting.add(Task.of(replace(job, id=name)))
    assert scheduler.next_command().ids == ["a", "b"]


@pytest.mark.parametrize(("resolution", "replays"), [(64, 1), (512, 0)])
def test_no_graph_keeps_a_copy_of_a_long_prefix(resolution, replays, rank):
    rows = rank.family.denoiser.branches(rank.state(**EDIT | dict(output_resolution=resolution)))
    graphs = Graphs(lambda *_: [], most_tokens=4096, recorder=lambda work: (work, []))
    graphs.serve(group := SequenceGroup())
    graphs(rows, group)
    graphs(rows, group)
    assert graphs.replays == replays
