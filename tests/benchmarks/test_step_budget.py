"""The step's budget at released widths, with two blocks of each kind."""

import pytest

from benchmarks.step_budget import count_apart
from tests.support.released import write_released

BLOCKS = 4
TOKENS = 4096 + 512
ACTIVATION = TOKENS * 3072 * 2  # bytes
COPIES_OUTSIDE_BLOCKS = 4


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.slow
def test_ulysses_copies_a_blocks_tokens_once_and_sends_what_it_must(ranks, checkpoint, tmp_path):
    folder = write_released("flux1", checkpoint("flux1"), tmp_path / "flux", shallow=True)
    for budget in count_apart(folder, "flux1", ranks).values():
        assert budget.copies == BLOCKS + COPIES_OUTSIDE_BLOCKS
        assert budget.exchanged == pytest.approx(BLOCKS * 4 * ACTIVATION * (ranks - 1) / ranks**2, rel=0.02)
        assert budget.by_host < 30 < budget.launches
