"""Rows with different adapters in one forward, against stock, on one rank and on several."""

from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from impasto.accel.compiler import Compiler, _compiled
from impasto.messages import Assist, Decode, Step, Team
from impasto.models import adapters
from impasto.models.joint_blocks import JointTransformer
from impasto.models.tokens import Tokens
from impasto.worker.team import Teams
from impasto.worker.warm_up import warm_up
from tests.support.adapter_kinds import KINDS, adapter_of_everything
from tests.support.checkpoints import MATRIX
from tests.support.loras import random_lora, save_lora
from tests.support.mixed_adapters import (
    LISTS,
    ListRank,
    merged_picture,
    stock_picture,
    with_lists,
    write_shelf,
    write_shelf_from_file,
)
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture, levels_apart

ALL_LISTS = set(map(tuple, LISTS))


@pytest.fixture(scope="module")
def case(checkpoint, stock, tmp_path_factory):
    """A family's folder, its adapters' folder, a batch, and the right pictures."""

    @cache
    def make(family):
        folder, shelf, requests = checkpoint(family), tmp_path_factory.mktemp("loras"), with_lists(family)
        if family == "omnigen2":
            write_shelf_from_file(shelf, folder)
            return folder, shelf, requests, [merged_picture(folder, shelf, request) for request in requests]
        write_shelf(shelf, stock(family).pipe)
        return folder, shelf, requests, [stock_picture(folder, shelf, request, stock(family)) for request in requests]

    return make


def assert_same_pictures(pictures, expected):
    for picture, right in zip(pictures, expected, strict=True):
        assert_same_picture(picture, right)


@pytest.mark.parametrize(
    "family", slow_except([*MATRIX, "wan22-5b", "ltx23", "omnigen2"], "qwen-edit-2511", "wan22-5b")
)
def test_rows_with_different_adapters_share_a_forward_whole_or_in_chunks(family, case):
    folder, shelf, requests, expected = case(family)
    rank = ListRank(folder, shelf)
    assert_same_pictures(rank.run(requests), expected)
    assert rank.forwards[0] == ALL_LISTS
    assert levels_apart(rank.one(**requests[1] | dict(loras=[])), expected[1]) > 5
    rank.family.denoiser.attention.regions.most_tokens = 23
    assert_same_pictures(rank.run(requests[::-1]), expected[::-1])


@pytest.mark.parametrize("family", ["z-image", "flux1", "sd3-medium", "wan21-i2v", "ltx23", "omnigen2"])
def test_every_kind_of_network_says_whose_tokens_each_layer_has(family, checkpoint, tmp_path):
    rank = Rank(checkpoint(family), lora_dir=tmp_path)
    rows = rank.family.denoiser.attention.regions.adapters
    layers = set(rows.layers)
    with rows.rehearsal():
        rank.one(**plain_request(family, num_inference_steps=2), decode=False)
    assert rows.layers == layers != set()


def test_a_network_that_does_not_say_so_takes_a_forward_for_each_list(case, monkeypatch):
    def embedded(self, branches, group):
        image = Tokens.of_images(branches, group)
        return image.holding(self.embed_image(image.values))

    monkeypatch.setattr(JointTransformer, "embedded", embedded)
    folder, shelf, requests, expected = case("qwen-edit-2511")
    rank = ListRank(folder, shelf)
    warm_up(rank.runner, rank.model)
    assert_same_pictures(rank.run(requests), expected)
    assert {len(lists) for lists in rank.forwards} == {1}


def run_on_ranks(folder, shelf, requests, settings):
    rank = ListRank(folder, shelf, **settings)
    return rank.run(requests), len(rank.forwards)


def gathered(results):
    """Each picture, from the rank that has it."""
    return [next(each for each in own if each is not None) for own in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("wan22-5b", 2, dict(ulysses_degree=2)),
        slow("qwen-edit-2511", 2, dict(tensor_parallel_size=2, enable_layerwise_offload=True)),
        slow("qwen-edit-2511", 2, dict(cfg_parallel_size=2, use_hsdp=True)),
        slow("qwen-edit-2511", 3, dict(ring_degree=3)),
        slow("flux1", 3, dict(tensor_parallel_size=3)),
        slow("flux1", 4, dict(ulysses_degree=2, ring_degree=2)),
        slow("sd3-medium", 2, dict(data_parallel_size=2)),
        slow("z-image", 2, dict(ulysses_degree=2, use_hsdp=True)),
        slow("omnigen2", 3, dict(ulysses_degree=3)),
        slow("wan21-i2v", 4, dict(tensor_parallel_size=2, cfg_parallel_size=2)),
        slow("ltx23", 4, dict(tensor_parallel_size=2, ulysses_degree=2)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_they_share_it_under_every_layout(family, ranks, settings, case, world):
    folder, shelf, requests, expected = case(family)
    pictures, forwards = zip(*world(ranks).run(run_on_ranks, folder, shelf, requests, settings), strict=True)
    assert set(forwards) == {2}
    assert_same_pictures(gathered(pictures), expected)


def run_as_team(folder, shelf, requests, places):
    rank, team = ListRank(folder, shelf), Team(places, 0)
    rank.runner.teams = Teams(places[dist.get_rank()], torch.device("cpu"))
    if dist.get_rank() == 1:
        for _ in range(2):
            rank.runner.execute(Assist(team))
        return len(rank.forwards)
    jobs = [rank.job(str(index), **request) for index, request in enumerate(requests)]
    ids = [job.id for job in jobs]
    rank.admit(*jobs)
    for _ in range(2):
        rank.runner.execute(Step(ids, team))
    outputs = rank.runner.execute(Decode(ids)).outputs
    return [outputs[job_id].data for job_id in ids]


@pytest.mark.parametrize("is_lost", [False, slow(True)])
def test_an_elastic_helper_needs_every_rows_adapters(is_lost, case, world, tmp_path):
    folder, shelf, requests, expected = case("qwen-edit-2511")
    order = [2, 0, 1, 3]  # the first row has none
    places = tuple(str(tmp_path / name) for name in "01")
    function = lose_on_the_helper if is_lost else run_as_team
    pictures, helped = world(2).run(function, folder, shelf, [requests[index] for index in order], places)
    assert helped == (0 if is_lost else 2)
    assert_same_pictures(pictures, [expected[index] for index in order])


def lose_on_the_helper(*arguments):
    """The helper cannot read `b`."""

    def read(file, *rest, read=adapters.read_adapter):
        if dist.get_rank() == 1 and file.path.stem == "b":
            raise FileNotFoundError
        return read(file, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapters, "read_adapter", read)
        return run_as_team(*arguments)


def test_an_adapter_that_overflows_harms_no_other_row(case, stock, tmp_path):
    folder, shelf, requests, expected = case("qwen-edit-2511")
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_bytes((shelf / f"{name}.safetensors").read_bytes())
    huge = {key: each * 1e30 for key, each in random_lora(stock("qwen-edit-2511").pipe).items()}
    save_lora(huge, tmp_path / "huge.safetensors")
    rank = ListRank(folder, tmp_path)
    bad = requests[0] | dict(loras=[("huge", 1.0)])
    jobs = [rank.job(str(index), **request) for index, request in enumerate([bad, *requests])]
    ids = [job.id for job in jobs]
    rank.admit(*jobs)
    for _ in range(2):
        rank.runner.execute(Step(ids))
    done = rank.runner.execute(Decode(ids))
    assert list(done.failures) == ids[:1]
    assert [len(lists) for lists in rank.forwards] == [5, 5]
    assert_same_pictures([done.outputs[job_id].data for job_id in ids[1:]], expected)


def write_kinds(shelf, pipe):
    """`a` and `b` have every kind on linear layers and patches, with biases. `c` and `d` change all the rest too."""
    layers = pipe.transformer.named_modules(prefix="transformer")
    linear = tuple(f"{name}." for name, layer in layers if isinstance(layer, nn.Linear | nn.Conv3d))
    for seed, name in enumerate("abcd"):
        tensors, _ = adapter_of_everything(pipe, original=False, kinds=KINDS[3 - seed :] + KINDS[: 3 - seed], seed=seed)
        if name in "ab":
            tensors = {key: each for key, each in tensors.items() if key.startswith(linear)}
        save_lora(tensors, shelf / f"{name}.safetensors")
    return shelf


STACKS = [[("a", 0.7), ("b", 0.6)], [("b", 0.6), ("a", 0.7)], [("c", 0.5), ("a", 0.4), ("d", 0.6)], []]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("wan21", {}), slow("flux1", dict(tensor_parallel_size=2)), slow("wan21", dict(use_hsdp=True, hsdp_shard_size=2))],
    ids=["one", "tensor", "hsdp"],
)
def test_every_kind_stacks_in_order_and_only_changed_norms_keep_a_row_apart(
    family, settings, checkpoint, stock, world, tmp_path
):
    folder, shelf, requests = checkpoint(family), write_kinds(tmp_path, stock(family).pipe), with_lists(family, STACKS)
    expected = [merged_picture(folder, shelf, request) for request in requests]
    assert levels_apart(merged_picture(folder, shelf, requests[0] | dict(loras=STACKS[1])), expected[0]) > 1
    arguments = folder, shelf, requests, settings
    results = world(2).run(run_on_ranks, *arguments) if settings else [run_on_ranks(*arguments)]
    pictures, forwards = zip(*results, strict=True)
    assert set(forwards) == {4}
    assert_same_pictures(gathered(pictures), expected)


def test_an_adapter_shares_the_cached_results_that_it_cannot_change(checkpoint, stock, tmp_path):
    pipe = stock("qwen-image").pipe
    save_lora(random_lora(pipe, wanted=lambda name: ".attn." in name), tmp_path / "attention.safetensors")
    save_lora(random_lora(pipe, ["transformer", "text_encoder"]), tmp_path / "all.safetensors")
    rank, request, calls = ListRank(checkpoint("qwen-image"), tmp_path), plain_request("qwen-image"), []
    rank.family.denoiser.branches(rank.state(**request))
    rank.family.denoiser.networks[0].modulation.register_forward_hook(lambda *_: calls.append("modulation"))
    rank.family.encoder.text_encoder.register_forward_hook(lambda *_: calls.append("prompt"))
    rank.one(**request, loras=[("attention", 1.0)], decode=False)
    assert calls == []
    rank.one(**request, loras=[("all", 1.0)], decode=False)
    assert set(calls) == {"modulation", "prompt"}


def run_compiled(folder, shelf, requests, settings, backend="inductor"):
    """The pictures, and the fall-backs."""
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        _compiled.cache_clear()
        rank = ListRank(folder, shelf, compiled=True, **settings)
        fallbacks = []
        patch.setattr(rank.compiler.fallbacks, "note", lambda reason, _: fallbacks.append(reason))
        for module in rank.family.decoder.modules():  # which no adapter concerns, and which is slow to compile
            if hasattr(module, "_compiler"):
                module._compiler = Compiler(enabled=False)
        warm_up(rank.runner, rank.model)
        with torch.compiler.set_stance("fail_on_recompile"):
            pictures = rank.run(requests)
            for request in requests:
                rank.one(**request)
        _compiled.cache_clear()
    return pictures, fallbacks


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "backend"),
    [
        ("qwen-edit-2511", 1, {}, "eager"),
        slow("qwen-edit-2511", 1, {}, "inductor"),
        slow("wan22-5b", 2, dict(tensor_parallel_size=2), "inductor"),
        slow("z-image", 2, dict(ulysses_degree=2, use_hsdp=True), "inductor"),
        slow("qwen-edit-2511", 1, dict(enable_layerwise_offload=True), "aot_eager"),
        *(slow(family, 1, {}, "aot_eager") for family in ["flux1", "sd3-medium", "wan21-i2v", "ltx23", "omnigen2"]),
        slow("wan-vace", 1, {}, "aot_eager"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_the_warm_ups_graphs_serve_every_mix(family, ranks, settings, backend, case, world):
    folder, shelf, requests, expected = case(family)
    arguments = folder, shelf, requests, settings, backend
    results = world(ranks).run(run_compiled, *arguments) if ranks > 1 else [run_compiled(*arguments)]
    pictures, fallbacks = zip(*results, strict=True)
    assert not any(fallbacks)
    assert_same_pictures(gathered(pictures), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_every_kind_is_compiled_beside_eight_bit_layers(method, checkpoint, stock, tmp_path):
    folder, shelf = checkpoint("wan21"), write_kinds(tmp_path, stock("wan21").pipe)
    requests = with_lists("wan21", STACKS)
    pictures, fallbacks = run_compiled(folder, shelf, requests, dict(quantization=method), "aot_eager")
    assert set(fallbacks) == {"lora"}  # for the request that changes norms
    for request, picture in zip(requests[:3], pictures, strict=False):
        adapted, plain = (merged_picture(folder, shelf, request | own).astype(int) for own in ({}, dict(loras=[])))
        assert np.abs(picture - adapted).mean() < 0.4 * np.abs(plain - adapted).mean()
