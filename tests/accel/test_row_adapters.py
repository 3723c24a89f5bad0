"""Each row's adapters beside one layer, against the layer with those adapters added to its weight."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from impasto.accel.compiler import Compiler
from impasto.accel.graphs import Graphs
from impasto.accel.linear import use_own_linears
from impasto.accel.regions import Regions
from impasto.accel.row_adapters import LayerChange
from impasto.accel.side_path import SidePath
from impasto.models.family import Branch, Condition
from impasto.parallel.group import SequenceGroup
from impasto.weights.differences import LowRank, Zero, stacked

INPUTS = 512  # wide enough for oneDNN's products
OUTPUTS = 192


def low_rank(outputs, rank):
    return LowRank(torch.randn(outputs, rank) / rank, torch.randn(rank, INPUTS) / INPUTS**0.5)


def packed_layer():
    """A packed layer, its plain weight, and regions that give it each row's adapters."""
    torch.manual_seed(0)
    layer, regions = nn.Linear(INPUTS, OUTPUTS).requires_grad_(False), Regions(Compiler(enabled=False))
    weight = layer.weight.clone()
    use_own_linears(layer, pack=True)
    regions.adapters.attach(layer)
    return layer, weight, regions


@given(
    owners=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=6),
    most_tokens=st.integers(4, 60),
)
def test_each_run_of_tokens_gets_its_rows_adapters(owners, most_tokens):
    layer, weight, regions = packed_layer()
    regions.most_tokens = most_tokens
    third = OUTPUTS // 3
    whole = low_rank(OUTPUTS, 32)
    even = stacked([low_rank(third, 16) for _ in range(3)])
    uneven = stacked([low_rank(third, 2), Zero(third, INPUTS), low_rank(third, 5)])
    lists = [[(even, 0.5)], [], [(whole, -1.0), (uneven, 2.0)], [(even, 1.0), (even, 1.0)]]
    stacks = [[({layer: LayerChange(SidePath(each))}, scale) for each, scale in own] for own in lists]
    runs = [torch.randn(count, INPUTS) for _, count in owners]
    with regions.adapters.applied(stacks):
        output = regions.run(layer, torch.cat(runs), owners=owners)
    weights = [weight + sum(scale * each.matrix() for each, scale in own) for own in lists]
    expected = [F.linear(run, weights[row], layer.bias) for run, (row, _) in zip(runs, owners, strict=True)]
    assert_close(output, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_stay_in_their_row(value):
    layer, _, regions = packed_layer()
    bad, features = low_rank(OUTPUTS, 4), torch.randn(6, INPUTS)
    bad.up.fill_(value)
    bad.down.fill_(value)
    with regions.adapters.applied([[], [({layer: LayerChange(SidePath(bad))}, 1.0)], []]):
        output = regions.run(layer, features, owners=[(0, 2), (1, 2), (2, 2)])
    assert not output[2:4].isfinite().any()
    assert torch.equal(output[[0, 1, 4, 5]], layer(features)[[0, 1, 4, 5]])


def test_a_layer_never_guesses_whose_tokens_it_has():
    layer, _, regions = packed_layer()
    stack = [({layer: LayerChange(bias=torch.ones(OUTPUTS))}, 1.0)]
    with regions.adapters.applied([stack, []]), pytest.raises(RuntimeError, match="whose tokens"):
        layer(torch.randn(4, INPUTS))


def test_no_cuda_graph_holds_an_adapter_of_any_row():
    def record(work):
        raise AssertionError("a graph was captured")

    graphs, group = Graphs(lambda rows, _: [row.tokens for row in rows], 100, recorder=record), SequenceGroup()
    graphs.serve(group)
    tokens = torch.ones(2, 3)
    rows = [Branch(tokens, torch.ones(()), Condition(tokens, tokens), loras=own) for own in [(), ("ink",)]]
    for _ in range(3):
        graphs(rows, group)
    assert graphs.replays == 0
