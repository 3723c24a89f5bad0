"""What CUDA graphs rest on, as far as a CPU can show it. The GPU tests replay real ones."""

import pytest
import torch

from impasto.accel.graphs import _holding, _signature
from impasto.parallel.group import SequenceGroup
from tests.support.checkpoints import MATRIX
from tests.support.rank import Rank
from tests.support.requests import mixed_requests
from tests.support.selection import slow_except


@pytest.mark.parametrize(
    "family", slow_except([*MATRIX, "omnigen2", "dreamid"], "qwen-image", "z-image", "flux1", "wan22")
)
@torch.no_grad()
def test_rows_of_one_signature_differ_only_in_the_tensors_that_are_copied_in(family, checkpoint):
    rank, (request, other, *_) = Rank(checkpoint(family)), mixed_requests(family)
    captured, later, unlike = (
        rank.family.denoiser.branches(rank.state(**each))
        for each in (request, request | dict(seed=1, prompt="a cow"), other)
    )
    tensors = []
    assert hash(_signature(captured, [])) == hash(_signature(later, tensors)) != hash(_signature(unlike, []))
    replayed = rank.family.denoiser(_holding(captured, iter(tensors)), SequenceGroup())
    torch.testing.assert_close(replayed, rank.family.denoiser(later, SequenceGroup()), atol=0, rtol=0)
