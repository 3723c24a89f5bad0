"""Which workers run without glibc's thread cache."""

import pytest

from impasto.executors import allocator
from impasto.executors.allocator import allocator_variables

NO_CACHE = "glibc.malloc.tcache_count=0"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """The device file of an accelerator, which does not exist yet."""
    monkeypatch.setattr(allocator, "_ACCELERATOR_FILES", [tmp_path / "nvidiactl"])
    return tmp_path / "nvidiactl"


def test_only_a_worker_that_has_no_card_goes_without(card):
    assert allocator_variables({}) == {"GLIBC_TUNABLES": NO_CACHE}
    card.touch()
    assert allocator_variables({}) == allocator_variables({"CUDA_VISIBLE_DEVICES": "0,1"}) == {}
    assert allocator_variables({"CUDA_VISIBLE_DEVICES": ""}) == {"GLIBC_TUNABLES": NO_CACHE}


def test_the_operators_tunables_stay_and_come_last(card):
    own = "glibc.malloc.tcache_count=7:glibc.malloc.perturb=1"
    assert allocator_variables({"GLIBC_TUNABLES": own}) == {"GLIBC_TUNABLES": f"{NO_CACHE}:{own}"}
