"""Controlled and plain rows in one batch on real ranks, against one rank: in layouts, teams, pools and compiled."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist

from impasto import DiffusionParallelConfig
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.messages import Assist, Decode, Step, Team
from impasto.request import Request
from impasto.worker.team import Teams
from impasto.worker.warm_up import warm_up
from tests.parallel.test_parallel_matrix import assert_same_results, name_of
from tests.support.controlnets import (
    CASES,
    ONE_OF_EACH,
    ControlRank,
    base_folder,
    controlled_request,
    controlled_stock,
    controlnet_folder,
    mixed_batch,
)
from tests.support.mixed_adapters import ListRank, write_shelf
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture
from tests.support.world import World

LAYOUTS = [
    dict(ulysses_degree=2, tensor_parallel_size=2, vae_patch_parallel_size=2),
    dict(ring_degree=2, cfg_parallel_size=2, use_hsdp=True),
    dict(ulysses_degree=2, cfg_parallel_size=2),
    dict(ulysses_degree=2, ring_degree=2, use_hsdp=True),
    dict(use_hsdp=True, hsdp_shard_size=2),
    dict(tensor_parallel_size=3),
    dict(ring_degree=3),
]
QUICK = [("z-2.1", 1), ("flux-union", 0)]  # between them, every method


def generate(name, root, layout):
    """The last request has one token, so some ranks hold none of it."""
    rank = ControlRank.of(name, root, **layout)
    return rank.run(mixed_batch(name), join_at=(0, 0, 1, 1)), rank.latents


@pytest.fixture(scope="module")
def one_rank(run_folder):
    return cache(lambda name: generate(name, run_folder, {}))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (pytest.param if (name, index) in QUICK else slow)(name, layout, id=f"{name}-{name_of(layout)}")
        for index, layout in enumerate(LAYOUTS)
        for name in CASES
    ],
)
def test_every_layout_gives_one_ranks_result(name, layout, world, run_folder, one_rank):
    expected = one_rank(name)
    size = DiffusionParallelConfig(**layout).world_size
    assert_same_results(world(size).run(generate, name, run_folder, layout), expected)


def in_a_team(name, root, places):
    """The first rank leads a controlled job and a plain one, and the others help in every step."""
    rank = ControlRank.of(name, root)
    runner = rank.runner
    runner.teams = Teams(places[dist.get_rank()], rank.family.device)
    team = Team(places, 0)
    requests = [each | dict(num_inference_steps=3) for each in mixed_batch(name)[:2]]
    if dist.get_rank() > 0:
        for _ in range(3):
            runner.execute(Assist(team))
        return None
    jobs = [rank.job(str(index), **request) for index, request in enumerate(requests)]
    ids = [job.id for job in jobs]
    rank.admit(*jobs)
    for _ in range(3):
        assert not runner.execute(Step(ids, team)).failures
    outputs = runner.execute(Decode(ids)).outputs
    return [outputs[each].data for each in ids], rank.run(requests)


@pytest.mark.parametrize("name", slow_except(ONE_OF_EACH, "flux-union"))
def test_an_elastic_team_gives_one_ranks_pictures(name, world, run_folder, tmp_path):
    places = tuple(str(tmp_path / str(index)) for index in range(4))
    for picture, expected in zip(*world(4).run(in_a_team, name, run_folder, places)[0], strict=True):
        assert_same_picture(picture, expected)


@pytest.mark.slow
@pytest.mark.parametrize("pools", [{}, dict(encoder_devices="1", decoder_devices="1")], ids=["together", "pools"])
def test_an_engine_serves_a_control_picture(pools, run_folder):
    settings = controlled_request("flux-union")
    expected = ControlRank.of("flux-union", run_folder).one(**settings)
    inputs = dict(prompt=settings.pop("prompt"), seed=settings.pop("seed"), control=settings.pop("control_image"))
    paths = dict(model=base_folder("flux-union", run_folder), controlnet=controlnet_folder("flux-union", run_folder))
    with closing(Engine(build_config(**paths, dtype="float32", enforce_eager=True, **pools))) as engine:
        engine.started.result()
        (output,) = engine.submit(Request(settings=settings, previews=1, **inputs)).result(180).outputs
    assert_same_picture(output.data, expected)


def run_compiled(name, root, layout):
    """The latents, and how many graphs the ControlNet adds to those of the plain model."""
    counters = torch._dynamo.utils.counters
    plain = ControlRank.of(name, root, compiled=True, controlnet="none", **layout)
    warm_up(plain.runner, plain.model)
    plain_graphs = counters["stats"]["unique_graphs"]
    rank = ControlRank.of(name, root, compiled=True, **layout)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        rank.one(**mixed_batch(name)[1], decode=False)
        rank.run(mixed_batch(name), decode=False, join_at=(0, 0, 1, 1))
    assert rank.compiler.enabled
    return rank.latents, counters["stats"]["unique_graphs"] - plain_graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("z-2.1", dict(ulysses_degree=2, use_hsdp=True)), ("qwen", {}), ("flux-union", dict(tensor_parallel_size=2))],
    ids=str,
)
def test_a_controlnet_runs_on_the_transformers_graphs_and_one_more(name, layout, run_folder, one_rank):
    _, expected = one_rank(name)
    with closing(World(DiffusionParallelConfig(**layout).world_size)) as ranks:
        results, graphs = zip(*ranks.run(run_compiled, name, run_folder, layout), strict=True)
    for latents in results:
        for index, own in expected.items():
            np.testing.assert_allclose(latents[index], own, atol=1e-4, rtol=0)
    assert set(graphs) == {1}


class ControlListRank(ListRank, ControlRank):
    """A rank whose requests may have both a control picture and a list of adapters."""


def with_adapters(name, root, shelf, requests, layout):
    """The pictures, and the most different lists of adapters that one forward had."""
    rank = ControlListRank(base_folder(name, root), shelf, controlnet=controlnet_folder(name, root), **layout)
    warm_up(rank.runner, rank.model)  # which would find any layer that cannot tell whose tokens it has
    return rank.run(requests), max(map(len, rank.forwards))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("z-2.1", {}),
        *(slow(name, {}) for name in ("z-1.0", "qwen", "flux-union")),
        *(slow(name, layout) for name in ONE_OF_EACH for layout in LAYOUTS[:2]),
    ],
    ids=str,
)
def test_controlled_rows_with_different_adapters_share_a_forward(name, layout, world, run_folder, tmp_path):
    shelf = write_shelf(tmp_path, controlled_stock(name, run_folder).pipe)
    lists = [[("a", 1.0)], [("b", 0.8), ("a", -0.5)], [], [("b", 1.0)]]
    requests = [each | dict(loras=own) for each, own in zip(mixed_batch(name), lists, strict=True)]
    arguments = name, run_folder, shelf, requests, layout
    size = DiffusionParallelConfig(**layout).world_size
    results = world(size).run(with_adapters, *arguments) if layout else [with_adapters(*arguments)]
    pictures, shared = zip(*results, strict=True)
    assert max(shared) >= (2 if layout else 4)
    for index, (request, own) in enumerate(zip(mixed_batch(name), lists, strict=True)):
        paths = [shelf / f"{lora}.safetensors" for lora, _ in own]
        merged = ControlRank.of(name, run_folder, lora_path=paths, lora_scale=[scale for _, scale in own])
        picture = next(each[index] for each in pictures if each[index] is not None)
        assert_same_picture(picture, merged.one(**request))
