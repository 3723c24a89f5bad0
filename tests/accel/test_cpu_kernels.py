"""oneDNN's layers against PyTorch's own. The tiny checkpoints are too narrow to reach them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from impasto.accel.linear import use_own_linears
from impasto.attention.cpu import attend_by_head
from impasto.models.layers import GeluLinear
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import assert_same_picture


@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(1, 2))
def test_attention_by_head_is_attention(queries, keys, heads):
    torch.manual_seed(queries)
    query, (key, value) = 4 * torch.randn(queries, heads, 16), torch.randn(keys, 2, heads, 16).unbind(1)
    scores = torch.einsum("qhd,khd->qhk", query, key) / 4
    expected = torch.einsum("qhk,khd->qhd", scores.softmax(-1), value)
    output, lse = attend_by_head(query, key, value, with_lse=True)
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(lse, scores.logsumexp(-1))


def test_the_log_sum_exp_is_right_where_the_first_key_has_no_weight():
    query = torch.full((3, 1, 4), 10.0)
    key = torch.tensor([-10.0, 10.0, 10.0]).view(3, 1, 1).expand(-1, -1, 4)
    _, lse = attend_by_head(query, key, key, with_lse=True)
    torch.testing.assert_close(lse, torch.full((3, 1), 200 + math.log(2)))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 37])
@torch.no_grad()
def test_a_onednn_linear_is_a_linear(tokens, pack):
    layer, features = nn.Linear(256, 300), torch.randn(tokens, 2, 256)[:, 0]
    expected = layer(features)
    use_own_linears(layer, pack)
    assert layer.uses_onednn
    torch.testing.assert_close(layer(features), expected)


@pytest.mark.parametrize("fuses_gelu", [False, True])
@torch.no_grad()
def test_a_compiled_gelu_is_fused_only_where_that_is_faster(fuses_gelu):
    layer, features = nn.Linear(256, 300), 3 * torch.randn(37, 256)
    expected = nn.functional.gelu(layer(features), approximate="tanh")
    use_own_linears(layer, pack=True)
    layer.fuses_gelu = fuses_gelu
    operators = []

    def record(graph, _inputs):
        operators.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(GeluLinear(layer), backend=record, fullgraph=True)(features), expected)
    assert (torch.ops.impasto.linear_gelu in operators) == fuses_gelu


@pytest.mark.slow
def test_a_wide_model_compiles_with_them_and_gives_stocks_picture(checkpoint, stock):
    torch.compiler.reset()  # other tests' graphs count towards the limit on recompiling
    request = plain_request("qwen-image-bench", height=384, width=384, num_inference_steps=2)
    rank = Rank(checkpoint("qwen-image-bench"), compiled=True)
    assert_same_picture(rank.one(**request), stock("qwen-image-bench").pixels(**request))
    assert rank.compiler.enabled
