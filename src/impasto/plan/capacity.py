"""Finds the fewest devices that serve a rate of requests within a deadline."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, floor, inf
from typing import NamedTuple

from impasto.errors import ConfigError
from impasto.plan.layout import Plan, Settings, describe, with_pools, with_replicas
from impasto.plan.queueing import Station, wait_at
from impasto.plan.ranking import TIME_ERROR, best_first, handicap
from impasto.plan.search import NODE, POOL_CHOICES, Search

_SERVER_DEVICES = 2048  # a rate that would keep more busy is split among equal servers
_SPARE_POOL_DEVICES = 2  # the most to try, since a shorter wait at the pool may save a replica


class Demand(NamedTuple):
    rate: float  # requests a second
    deadline: float  # seconds

    def if_slower(self) -> "Demand":
        """The demand that is as hard to meet as this one would be, if all times were longer by the planner's error."""
        slower = 1 + TIME_ERROR
        return Demand(self.rate * slower, self.deadline / slower)


@dataclass(frozen=True)
class _Unit:
    """One replica, and one device for its pools if it has any. A deployment has several of each."""

    replica: Settings
    size: int  # devices in the replica
    pools: tuple[str, ...]
    plan: Plan
    replica_seconds: float  # for which a request keeps the replica busy
    pool_seconds: float

    @property
    def is_plain(self) -> bool:
        return not self.plan.settings

    @property
    def device_seconds(self) -> float:
        return self.size * self.replica_seconds + self.pool_seconds


@dataclass(frozen=True)
class Deployment:
    """So many replicas of one layout, and so many devices for their pools, under a demand."""

    unit: _Unit
    replicas: int
    pool_size: int
    demand: Demand

    @property
    def devices(self) -> int:
        return self.replicas * self.unit.size + self.pool_size

    @property
    def plan(self) -> Plan:
        unit = self.unit
        pooled = range(self.devices - self.pool_size, self.devices)
        settings = with_pools(with_replicas(unit.replica, self.replicas), unit.pools, pooled)
        throughput = min(station.workers / station.seconds for station in self._stations)
        return replace(unit.plan, settings=settings, throughput=throughput)

    @property
    def loaded_latency(self) -> float:
        """The seconds within which the on-time share of the requests are answered, with their wait."""
        return self.unit.plan.latency + wait_at(self.demand.rate, self._stations)

    @property
    def is_on_time(self) -> bool:
        return self.loaded_latency <= self.demand.deadline

    @property
    def _stations(self) -> list[Station]:
        pool = [Station(self.pool_size, self.unit.pool_seconds)] if self.unit.pools else []
        return [*pool, Station(self.replicas, self.unit.replica_seconds)]

    def devices_if_slower(self) -> int | None:
        """What this layout needs if its times are longer by the planner's error; None if no number would do."""
        demand = self.demand.if_slower()
        return _smallest(self.unit, demand).devices if self.unit.plan.latency <= demand.deadline else None

    def cautious_devices(self) -> float:
        """The devices by which it is ranked: with offload, those that it needs if it is slower than predicted."""
        if not self.unit.plan.adds_offload:
            return self.devices
        return self.devices_if_slower() or inf


@dataclass(frozen=True)
class Capacity:
    """The answer to a demand, for each of `servers` that share it equally."""

    servers: int
    deployments: list[Deployment]  # the smallest for each size of a replica, with the fewest devices first
    baseline: Deployment | Plan  # plain replicas; or one of them, if it does not fit or is too slow
    offloaded_baseline: Deployment | Plan | None  # the same with offload, where only that makes them fit
    if_slower: Deployment | None  # the smallest of any layout, if all times are longer by the planner's error


def find_capacity(search: Search, demand: Demand) -> Capacity:
    """Offload counts wherever it makes a layout fit, since it may save devices. Quantization is the last resort."""
    units = list(_units(search, exact=True))
    if not any(unit.plan.fits for unit in units):
        units += _units(search, exact=False)
    if not (fitting := [unit for unit in units if unit.plan.fits]):
        raise search.nothing_fits([unit.plan for unit in units], f"a replica of up to {NODE}")
    if not (in_time := [unit for unit in fitting if unit.plan.latency <= demand.deadline]):
        quickest = min(fitting, key=lambda unit: unit.plan.latency)
        layout = describe(quickest.plan.settings, marks=False)
        raise ConfigError(
            f"no number of GPUs meets a deadline of {demand.deadline:g} s. The least latency, with no queue, is"
            f" {ceil(100 * quickest.plan.latency) / 100:g} s ({layout}), since a replica has at most {NODE} devices."
            " Allow longer, or ask for a smaller picture, fewer steps or a faster card"
        )
    servers = ceil(demand.rate * min(unit.device_seconds for unit in in_time) / _SERVER_DEVICES)
    demand = demand._replace(rate=demand.rate / servers)
    sizes = sorted({unit.size for unit in in_time})
    deployments = [_best_of([unit for unit in in_time if unit.size == size], demand) for size in sizes]
    deployments.sort(key=_place)

    def deployed(alone: Plan) -> Deployment | Plan:
        unit = next((unit for unit in in_time if unit.plan.settings == alone.settings), None)
        return _smallest(unit, demand) if unit else alone

    offloaded = search.offloaded_baseline(1)
    return Capacity(
        servers,
        deployments,
        baseline=deployed(search.baseline(1)),
        offloaded_baseline=deployed(offloaded) if offloaded else None,
        if_slower=_smallest_of_all(in_time, demand.if_slower()),
    )


def _place(deployment: Deployment) -> tuple[float, ...]:
    """Of deployments with as many devices, plain replicas come first, and then the one that answers soonest."""
    unit = deployment.unit
    soon = deployment.loaded_latency * handicap(unit.plan)
    return deployment.cautious_devices(), deployment.devices, not unit.is_plain, soon


def _units(search: Search, exact: bool) -> Iterator[_Unit]:
    """Each layout of a replica; and where that does not fit, the same with each way to save memory."""
    for size in range(1, NODE + 1):
        for pools in [(), *POOL_CHOICES]:
            for replica in search.replicas(size, pools):
                if not (unit := _unit(search, replica, size, pools)):
                    continue
                yield unit
                if not unit.plan.fits:
                    savers = (_unit(search, replica | saving, size, pools) for saving in search.savings(exact))
                    yield from filter(None, savers)


def _unit(search: Search, replica: Settings, size: int, pools: tuple[str, ...]) -> _Unit | None:
    settings = with_pools(replica, pools, range(size, size + 1))
    if not (forecast := search.forecast(settings)):
        return None
    return _Unit(replica, size, pools, search.plan(settings, forecast), forecast.replica_seconds, forecast.pool_seconds)


def _best_of(units: list[_Unit], demand: Demand) -> Deployment:
    """The smallest deployment of replicas of one size. It has a pool only if that saves a device."""
    candidates = [_smallest(unit, demand) for unit in _quickest_of_each_kind(units)]
    smallest = min(candidates, key=lambda each: (each.cautious_devices(), each.devices))

    # A simpler or a lighter layout may do as well on the same devices.
    most = smallest.cautious_devices()
    rivals = [unit for unit in units if unit.pools == smallest.unit.pools]
    for plan in best_first([unit.plan for unit in rivals], "latency"):
        unit = next(unit for unit in rivals if unit.plan.settings == plan.settings)
        deployment = replace(smallest, unit=replace(unit, plan=plan))
        if deployment.is_on_time and deployment.cautious_devices() <= most:
            return deployment
    return smallest


def _smallest_of_all(units: list[_Unit], demand: Demand) -> Deployment | None:
    """The deployment with the fewest devices, of any size of replica; None if none is quick enough."""
    in_time = [unit for unit in units if unit.plan.latency <= demand.deadline]
    deployments = [_smallest(unit, demand) for unit in _quickest_of_each_kind(in_time)]
    return min(deployments, key=lambda each: (each.devices, each.loaded_latency), default=None)


def _quickest_of_each_kind(units: list[_Unit]) -> list[_Unit]:
    """One unit for each size and choice of pools, with offload and without. Those with no pool come first."""
    kinds: dict[tuple[object, ...], list[_Unit]] = {}
    for unit in units:
        kinds.setdefault((unit.size, unit.pools, unit.plan.adds_offload), []).append(unit)
    quickest = [min(alike, key=lambda unit: unit.replica_seconds) for alike in kinds.values()]
    return sorted(quickest, key=lambda unit: len(unit.pools))


def _smallest(unit: _Unit, demand: Demand) -> Deployment:
    """The fewest replicas and pool devices that are on time. A request alone must meet the deadline."""

    def with_pool_of(pool_size: int) -> Deployment:
        busy = demand.rate * unit.replica_seconds
        replicas = _fewest(busy, lambda count: Deployment(unit, count, pool_size, demand).is_on_time)
        return Deployment(unit, replicas, pool_size, demand)

    def pool_keeps_up(pool_size: int) -> bool:
        return unit.plan.latency + wait_at(demand.rate, [Station(pool_size, unit.pool_seconds)]) <= demand.deadline

    if not unit.pools:
        return with_pool_of(0)
    least = _fewest(demand.rate * unit.pool_seconds, pool_keeps_up)
    return min(map(with_pool_of, range(least, least + _SPARE_POOL_DEVICES + 1)), key=lambda each: each.devices)


def _fewest(busy: float, is_enough: Callable[[int], bool]) -> int:
    """The fewest workers that are enough, of more than the `busy` that the work alone fills."""
    low = high = floor(busy) + 1
    stride = 1
    while not is_enough(high):
        low = high + 1
        high += stride
        stride *= 2
    return bisect_left(range(high), True, low, key=is_enough)
