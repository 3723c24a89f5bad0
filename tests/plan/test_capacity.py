"""How many devices a rate and a deadline need."""

import heapq
from dataclasses import replace
from math import exp, factorial, floor, inf

import numpy as np
import pytest

from benchmarks.capacity import shares_on_time
from impasto.costs.census import Census
from impasto.errors import ConfigError
from impasto.plan.capacity import Demand, find_capacity
from impasto.plan.census import Workload
from impasto.plan.hardware import find_device
from impasto.plan.queueing import Station, wait_at, waits
from impasto.plan.search import Search, rank_layouts

H100 = find_device("h100", 8)
WORK = Workload(1024, 1024, frames=1, steps=30, branches=2, tokens=4096, text_tokens=64)
SMALL = Census.guess(8 * 10**9, item_bytes=2)
LARGE = Census.guess(25 * 10**9, item_bytes=2)  # which fits an H100, but not beside its encoder


@pytest.mark.parametrize("load", [0.1, 0.5, 0.8])
def test_one_replica_waits_as_erlangs_formula_says(load):
    wait = wait_at(load, [Station(1, 1.0)])
    terms = [(load * (k - wait)) ** k / factorial(k) * exp(load * (wait - k)) for k in range(floor(wait) + 1)]
    assert (1 - load) * sum(terms) == pytest.approx(0.95, abs=0.005)


def test_waits_are_those_of_a_queue_that_is_followed_request_by_request():
    stations = [Station(2, 0.6), Station(7, 2.2)]
    arrivals = np.sort(np.random.default_rng(3).uniform(0, 100, 300))
    free_at = [[0.0] * station.workers for station in stations]
    expected = []
    for arrival in arrivals:
        now = arrival
        for station, free in zip(stations, free_at, strict=True):
            now = max(now, heapq.heappop(free)) + station.seconds
            heapq.heappush(free, now)
        expected.append(now - arrival - 2.8)
    assert max(expected) > 1
    assert waits(arrivals, stations) == pytest.approx(expected, abs=1e-9)


def test_a_queue_that_hardly_drains_is_never_on_time():
    assert wait_at(99, [Station(100, 1.0)]) == wait_at(1, [Station(1, 2.0), Station(9, 1.0)]) == inf


@pytest.mark.slow
@pytest.mark.parametrize("case", [(1, 1, 2), (4, 1, 2)])
def test_the_dispatcher_is_on_time_about_as_often_as_the_arithmetic_says(case):
    _, arithmetic, *simulated = shares_on_time(*case, requests=400)
    assert min(simulated) > arithmetic - 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("census", "demand"), [(SMALL, Demand(0.3, 20)), (SMALL, Demand(0.2, 6)), (LARGE, Demand(0.2, 60))]
)
def test_no_layout_of_fewer_devices_is_on_time(census, demand):
    search = Search(census, WORK, H100, {})

    def is_on_time(plan):
        forecast = search.forecast(plan.settings)
        stations = [Station(forecast.config.num_replicas, forecast.replica_seconds)]
        if pooled := len(forecast.config.pool_devices):
            stations.insert(0, Station(pooled, forecast.pool_seconds))
        return plan.latency + wait_at(demand.rate, stations) <= demand.deadline

    best = find_capacity(search, demand).deployments[0]
    assert best.devices > 2 and is_on_time(best.plan)
    assert search.forecast(best.plan.settings).config.device_count == best.devices
    for count in range(1, best.devices):
        assert not any(map(is_on_time, rank_layouts(census, WORK, H100, count, "throughput", {}, exact=True)))


@pytest.mark.slow
def test_a_huge_rate_is_split_among_servers_that_are_nearly_full():
    search = Search(SMALL, WORK, H100, {})
    alone = search.baseline(1).latency
    capacity = find_capacity(search, Demand(1e6, 3 * alone))
    best = capacity.deployments[0]
    assert best == capacity.baseline and best.devices < 4096
    assert capacity.servers * best.devices == pytest.approx(1e6 * alone / 0.98, rel=0.001)
    assert best.devices_if_slower() == pytest.approx(1.1 * best.devices, rel=0.001)


@pytest.mark.slow
def test_the_least_latency_that_a_refusal_names_can_be_met():
    search = Search(SMALL, WORK, H100, {})
    with pytest.raises(ConfigError, match="no number of GPUs meets a deadline") as refusal:
        find_capacity(search, Demand(1, 0.1))
    least = float(str(refusal.value).partition("with no queue, is ")[2].split()[0])
    assert least == pytest.approx(rank_layouts(SMALL, WORK, H100, 8, "latency", {})[0].latency, rel=0.1)
    assert find_capacity(search, Demand(1, least)).deployments[0].devices_if_slower() is None


@pytest.mark.slow
def test_offload_counts_where_it_saves_devices():
    best = find_capacity(Search(LARGE, WORK, H100, {}), Demand(1e-4, 1000)).deployments[0]
    assert best.plan.settings == dict(enable_cpu_offload=True)


@pytest.mark.slow
@pytest.mark.parametrize("census", [SMALL, LARGE])
@pytest.mark.parametrize("demand", [Demand(0.02, 12), Demand(0.05, 25), Demand(0.2, 60)])
def test_no_listed_layout_needs_fewer_if_requests_take_longer(census, demand):
    capacity = find_capacity(Search(census, WORK, H100, {}), demand)
    assert capacity.if_slower.is_on_time and capacity.if_slower.demand == demand.if_slower()
    each_alone = filter(None, (each.devices_if_slower() for each in capacity.deployments))
    assert capacity.deployments[0].devices <= capacity.if_slower.devices <= min(each_alone)


@pytest.mark.slow
def test_a_card_that_holds_nothing_is_refused():
    with pytest.raises(ConfigError, match=r"no layout fits .* Plain replicas would need"):
        find_capacity(Search(LARGE, WORK, replace(H100, memory=1e6), {}), Demand(1, 1000))
