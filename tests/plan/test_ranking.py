"""When memory decides the first place."""

from itertools import permutations

import pytest

from impasto.plan.layout import Plan
from impasto.plan.ranking import GOALS, best_first

QUICKEST = Plan(dict(ulysses_degree=8), memory=60, room=70, latency=1, throughput=1)
ONE_MORE = dict(ulysses_degree=4, tensor_parallel_size=2)


def rival(settings=ONE_MORE, memory=30, latency=1.05, throughput=1):
    return Plan(settings, memory, 70, latency, throughput)


def test_far_less_memory_wins_a_near_tie():
    first, second = best_first([QUICKEST, rival()], "latency")
    assert (first.settings, first.chosen_over, second) == (ONE_MORE, QUICKEST, QUICKEST)


@pytest.mark.parametrize(
    "other",
    [
        rival(latency=1.11),
        rival(memory=46),
        rival(ONE_MORE | dict(ring_degree=2)),
        rival(dict(ulysses_degree=7, encoder_devices="7")),
        rival(dict(ulysses_degree=8, quantization="fp8")),
        rival(dict(ulysses_degree=8, enable_cpu_offload=True)),
    ],
)
def test_it_does_not_if_it_is_slower_no_lighter_or_stranger(other):
    assert best_first([other, QUICKEST], "latency") == [QUICKEST, other]


def test_half_of_very_little_is_no_gain():
    small = rival(QUICKEST.settings, memory=2, latency=1)
    assert best_first([rival(memory=1), small], "latency")[0] == small


def test_the_goal_says_which_times_must_be_near():
    plans = [QUICKEST, rival(throughput=0.8)]
    assert [bool(best_first(plans, goal)[0].chosen_over) for goal in ("latency", "both")] == [True, False]


def test_near_ties_do_not_chain():
    chain = [QUICKEST, rival(memory=40, latency=1.08), rival(memory=20, latency=1.16), rival(memory=10, latency=1.25)]
    orders = {tuple(plan.memory for plan in best_first(list(plans), "latency")) for plans in permutations(chain)}
    assert orders == {(40, 60, 20, 10)}


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize(("speed_up", "wins"), [(1.08, False), (1.12, True)])
def test_offload_wins_only_by_more_than_the_error(goal, speed_up, wins):
    offloaded = rival(dict(enable_cpu_offload=True), memory=60, latency=1 / speed_up, throughput=speed_up)
    assert best_first([offloaded, QUICKEST], goal)[0] == (offloaded if wins else QUICKEST)


@pytest.mark.parametrize("goal", GOALS)
def test_quantization_comes_last_however_quick(goal):
    quantized = rival(dict(quantization="fp8"), memory=1, latency=0.1, throughput=10)
    offloaded = rival(dict(enable_layerwise_offload=True), memory=60, latency=9, throughput=0.1)
    assert best_first([quantized, offloaded, QUICKEST], goal) == [QUICKEST, offloaded, quantized]
