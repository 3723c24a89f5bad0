"""Compiled regions stay compiled, and say so when they do not. Dynamo traces them; no kernel is built."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from impasto.accel.compiler import Compiler
from impasto.accel.regions import Regions
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import plain_request
from tests.support.selection import slow_except


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    return Compiler(enabled=True)


def test_a_call_that_no_graph_serves_is_counted_and_logged_once(compiler, caplog):
    def double(tokens):
        return tokens * 2

    compiler.run(double, torch.ones(2, 3))
    with torch.compiler.set_stance("eager_on_recompile"):
        compiler.run(double, torch.ones(9, 3))
        assert compiler.fallbacks.take() == {}
        for _ in range(2):
            assert_close(compiler.run(double, torch.ones(2, 4)), torch.full((2, 4), 2.0))
    assert compiler.fallbacks.take() == {"no_graph": 2}
    assert caplog.text.count("double") == 1


def test_one_graph_serves_a_view_wherever_it_starts(compiler):
    def add_to(total, tokens):
        total += tokens

    whole = torch.zeros(12, 3)
    compiler.run(add_to, whole[4:8], torch.ones(9, 3)[5:])
    with torch.compiler.set_stance("fail_on_recompile"):
        compiler.run(add_to, whole[:5], torch.ones(5, 3))
    assert whole[:, 0].tolist() == [1] * 4 + [2] + [1] * 3 + [0] * 4
    assert compiler.enabled


def test_a_forward_under_an_adapter_is_one_fall_back(compiler):
    with compiler.eagerly("lora", "slow"), compiler.eagerly("lora", "slow"):
        assert not compiler.run(lambda _: torch.compiler.is_compiling(), torch.ones(2))
    assert compiler.run(lambda _: torch.compiler.is_compiling(), torch.ones(2))
    assert compiler.fallbacks.take() == {"lora": 1}


@given(tokens=st.integers(1, 50), most=st.integers(4, 20))
def test_chunks_are_small_enough_and_change_nothing(tokens, most):
    regions = Regions(Compiler(enabled=False))
    regions.most_tokens = most

    def region(values, table, rows):
        assert len(values) <= most
        return values * table[rows], rows + 1

    arguments = torch.randn(tokens, 2), torch.randn(3, 2), torch.arange(tokens) % 3
    assert_close(regions.run(region, *arguments), (arguments[0] * arguments[1][arguments[2]], arguments[2] + 1))


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "flux1", "wan22"))
def test_a_picture_is_the_same_in_chunks(family, checkpoint):
    rank = Rank(checkpoint(family))
    whole = rank.one(**plain_request(family), decode=False)
    rank.family.denoiser.attention.regions.most_tokens = 11
    assert_close(rank.one(**plain_request(family), decode=False), whole, atol=1e-4, rtol=0)


def test_no_tensor_of_a_guided_720p_clip_outgrows_32_bits(checkpoint, tmp_path):
    folder = write_released("wan22", checkpoint("wan22"), tmp_path / "wan", shallow=True)
    rank = Rank(folder, device=torch.device("meta"), dtype="bfloat16", diffusion_load_format="dummy")
    most = rank.family.denoiser.attention.regions.most_tokens
    assert 75_600 < most < 151_200  # one branch is whole, and two are cut
    assert most * 3 * 5120 < 2**31
