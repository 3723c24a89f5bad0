"""Attention and splitting, on drawn shapes."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from impasto import DiffusionParallelConfig
from impasto.accel.compiler import Compiler
from impasto.accel.regions import Regions
from impasto.attention.kernel import Heads
from impasto.parallel.attention import Attention, Keys, Source
from impasto.parallel.branches import place_rows, run_rows
from impasto.parallel.group import Group, SequenceGroup, even_split
from impasto.parallel.tensor import TensorSplit
from impasto.parallel.tokens import TokenLayout
from impasto.weights.formats import stored_weights
from impasto.weights.placeholders import narrow
from impasto.weights.reader import attach, fill
from tests.support import rank
from tests.support.selection import slow


def mesh_for(**layout):
    return rank.mesh_for(DiffusionParallelConfig(**layout), "cpu", dist.group.WORLD)


def plain_attention(query, key, value):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    weights = torch.einsum("qhd,khd->hqk", query.double(), key.double()).div(query.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.double()).flatten(1).float()


def query_key_value(_, tokens):
    """The tokens are (tokens, key heads, a group of queries + key + value, head size)."""
    return tokens[:, :, :-2].flatten(1, 2), tokens[:, :, -2], tokens[:, :, -1]


def check_attention(ulysses, ring, heads, lengths, least_wave, most_tokens, has_prefix):
    group = mesh_for(ulysses_degree=ulysses, ring_degree=ring).sequence
    attention = Attention(Regions(Compiler(enabled=False)))
    attention.least_wave = least_wave
    attention.regions.most_tokens = most_tokens
    torch.manual_seed(0)
    shape = (heads.keys, heads.group + 2, heads.size)
    streams = [[2 * torch.randn(length, *shape) for length in stream] for stream in zip(*lengths, strict=True)]
    layouts = [TokenLayout.of(stream, group) for stream in streams]
    local = [layout.take(stream) for stream, layout in zip(streams, layouts, strict=True)]
    sources = [Source(query_key_value, (None, own), layout) for own, layout in zip(local, layouts, strict=True)]
    texts = [torch.randn(row + 1, 2, heads.keys, heads.size) for row in range(len(lengths))]
    keys = Keys(torch.cat(texts), tuple(map(len, texts)))

    attended = attention(heads, *sources, prefix=keys if has_prefix else None)
    outputs = [layout.gather(output) for output, layout in zip(attended, layouts, strict=True)]
    for row, parts in enumerate(zip(*streams, strict=True)):
        query, key, value = query_key_value(None, torch.cat(parts))
        if has_prefix:
            key, value = torch.cat([torch.stack([key, value], dim=1), texts[row]]).unbind(1)
        ours = torch.cat([output[row] for output in outputs])
        torch.testing.assert_close(ours, plain_attention(query, key, value), atol=2e-5, rtol=0)

    crossed = layouts[0].gather(attention.cross(query_key_value(None, local[0])[0], layouts[0], keys))
    for ours, tokens, text in zip(crossed, streams[0], texts, strict=True):
        expected = plain_attention(query_key_value(None, tokens)[0], *text.unbind(1))
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("ulysses", "ring"), [(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (1, 4), (2, 2), slow(2, 3)]
)
@settings(max_examples=50)
@given(
    heads=st.builds(Heads, st.integers(1, 9), st.just(8), st.integers(1, 3)),
    lengths=st.lists(st.tuples(st.integers(1, 17), st.integers(0, 6)), min_size=1, max_size=6),
    least_wave=st.sampled_from([0, 10**6, None]),
    most_tokens=st.sampled_from([10**6, 5]),
    has_prefix=st.booleans(),
)
def test_attention_equals_the_formula_for_any_tokens_and_heads(
    ulysses, ring, heads, lengths, least_wave, most_tokens, has_prefix, world
):
    world(ulysses * ring).run(check_attention, ulysses, ring, heads, lengths, least_wave, most_tokens, has_prefix)


def check_rows(size, lengths):
    rows = [torch.full((length, 2), float(row)) for row, length in enumerate(lengths)]

    def forward(own, group):
        layout = TokenLayout.of(own, group)
        return layout.gather(layout.take(own) + 1)

    for row, result in zip(rows, run_rows(forward, rows, lengths, mesh_for(cfg_parallel_size=size)), strict=True):
        assert torch.equal(result, row + 1)


@pytest.mark.parametrize("size", [2, 3, 4])
@settings(max_examples=25)
@given(lengths=st.lists(st.integers(8, 10), min_size=1, max_size=8))
def test_any_number_of_branches_comes_back_in_order(size, lengths, world):
    world(size).run(check_rows, size, lengths)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=12), st.integers(1, 4))
def test_rows_are_placed_once_each_and_evenly_or_not_at_all(lengths, parts):
    if placed := place_rows(lengths, parts):
        assert sorted(row for part in placed for row in part) == list(range(len(lengths)))
        assert max(sum(lengths[row] for row in part) for part in placed) <= 1.15 * sum(lengths) / parts
    assert place_rows(lengths[:1] * parts, parts) == [[row] for row in range(parts)]


@given(st.integers(0, 200), st.integers(1, 9), st.integers(0, 50))
def test_splits_are_complete_and_even(count, parts, first):
    sizes = even_split(count, parts, first)
    assert sum(sizes) == count
    assert max(sizes) - min(sizes) <= 1


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 8))
def test_every_token_is_on_one_rank_and_the_ranks_are_level(lengths, size):
    rows = list(torch.arange(sum(lengths)).split(lengths))
    held = [TokenLayout.of(rows, SequenceGroup(Group(size, index))).take(rows) for index in range(size)]
    assert sorted(torch.cat(held).tolist()) == list(range(sum(lengths)))
    assert max(map(len, held)) - min(map(len, held)) <= 1


@given(heads=st.integers(1, 7), size=st.integers(1, 7), cut=st.tuples(st.integers(0, 40), st.integers(0, 40)))
def test_a_rank_reads_exactly_its_heads_of_fused_layers(heads, size, cut, tmp_path_factory):
    layers = nn.ModuleList(nn.Linear(3, heads * 2) for _ in range(3))
    whole = [layer.weight.detach().clone() for layer in layers]
    save_file(layers.state_dict(), file := tmp_path_factory.getbasetemp() / "fused.safetensors")
    attach(layers, stored_weights([file]), lambda _: torch.float32)
    parts = []
    for index in range(size):
        fused = TensorSplit(Group(size, index)).columns(*layers, unit=2)
        fused.again = narrow(fused.weight, 0, range(*cut))
        fill(fused, torch.device("cpu"))
        assert torch.equal(fused.again, fused.weight[slice(*cut)])
        parts.append(fused.weight.unflatten(0, (3, -1)) if len(fused.weight) else torch.empty(3, 0, 3))
    assert torch.equal(torch.cat(parts, dim=1), torch.stack(whole))
