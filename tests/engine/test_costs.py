"""The engine's estimates of how long a command takes."""

from itertools import pairwise
from typing import NamedTuple

import pytest

from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.costs.devices import CARDS
from impasto.costs.model import CostModel
from impasto.engine.costs import Costs
from impasto.messages import Admit, Decode, Encode, Preview, Ready, Step


class Load(NamedTuple):
    rows: int
    tokens: int


LOAD = Load(rows=2, tokens=2048)


def ready(seconds, device="cpu"):
    return Ready(device, "", False, 0, 0, [(kind, LOAD, each) for kind, each in seconds.items()])


def test_each_kind_is_calibrated_by_the_first_group_that_timed_it():
    costs = Costs(parameters=10**9)
    costs.calibrate(ready({Encode: 3}))
    costs.calibrate(ready({Admit: 0.1, Step: 2}))
    costs.calibrate(ready({Encode: 30, Decode: 5}))
    costs.calibrate(ready({Admit: 1, Step: 20}))
    expected = [costs.expected(kind, [LOAD]) for kind in (Encode, Admit, Step, Decode, Preview)]
    assert expected == pytest.approx([3, 0.1, 2, 5, 5])
    assert costs.nominal(LOAD, steps=10) == pytest.approx(3 + 0.1 + 20 + 5)
    assert costs.left(LOAD, steps=4) == pytest.approx(8 + 5)


def test_a_restart_keeps_what_was_measured_even_without_a_warm_up():
    costs = Costs(parameters=10**9)
    costs.calibrate(ready({}))
    nominal = costs.nominal(LOAD, steps=10)
    for _ in range(50):
        costs.record(Step, [LOAD], 1, 20)
    costs.calibrate(ready({}))
    assert costs.expected(Step, [LOAD]) == pytest.approx(20, rel=0.1)
    assert costs.nominal(LOAD, steps=10) == nominal


def test_cached_prompts_do_not_shorten_the_watchdogs_patience():
    costs = Costs(parameters=10**9)
    costs.calibrate(ready({Encode: 3, Step: 3}))
    for kind in [Encode, Step] * 5:
        costs.count_run(kind, [LOAD], 0.01)
    assert costs.at_worst(Step, [LOAD]) == 0.01
    assert costs.at_worst(Encode, [LOAD]) == pytest.approx(3)


@pytest.mark.parametrize("parameters", [10**6, 10**9, 10**11])
def test_a_model_that_is_only_guessed_at_gets_a_slow_device_whatever_its_card(parameters):
    costs = Costs(parameters)
    costs.calibrate(Ready("cuda", "bfloat16", True, 0, 0, device_name="NVIDIA B200"))
    assert costs.expected(Step, [LOAD]) > 2 * parameters * LOAD.tokens / 5e13


@pytest.mark.parametrize(
    "settings",
    [{}, dict(enforce_eager=True), dict(enable_layerwise_offload=True), dict(ring_degree=2, use_hsdp=True)],
)
def test_a_larger_step_costs_more_even_while_it_waits_for_launches_or_weights(settings):
    step = CostModel(Census.guess(10**10, item_bytes=2), CARDS[0], build_config(**settings)).step
    seconds = [step.rates[0], *(step.seconds([Load(1, 2**power)]) for power in range(18))]
    assert all(smaller < larger for smaller, larger in pairwise(seconds))
