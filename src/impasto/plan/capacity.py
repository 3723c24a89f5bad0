"""Finds the fewest devices that serve a rate of requests within a deadline."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, floor
from typing import NamedTuple

from impasto.errors import ConfigError
from impasto.plan.layout import Plan, Settings, describe, with_pools, with_replicas
from impasto.plan.queueing import Station, wait_at
from impasto.plan.ranking import TIME_ERROR, best_first
from impasto.plan.search import NODE, POOL_CHOICES, Search

_SERVER_DEVICES = 2048  # a rate that would keep more busy is split among equal servers
_SPARE_POOL_DEVICES = 2  # the most to try, since a shorter wait at the pool may save a replica


class Demand(NamedTuple):
    rate: float  # requests a second
    deadline: float  # seconds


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
        slower = 1 + TIME_ERROR
        demand = Demand(self.demand.rate * slower, self.demand.deadline / slower)  # the same, on a slower clock
        return _smallest(self.unit, demand).devices if self.unit.plan.latency <= demand.deadline else None


@dataclass(frozen=True)
class Capacity:
    """The answer to a demand, for each of `servers` that share it equally."""

    servers: int
    deployments: list[Deployment]  # the smallest for each size of a replica, with the fewest devices first
    baseline: Deployment | Plan  # plain replicas; or one of them, if it does not fit or is too slow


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
    deployments.sort(key=lambda each: (each.devices, not each.unit.is_plain, each.loaded_latency))
    plain = next((unit for unit in in_time if unit.is_plain), None)
    return Capacity(servers, deployments, _smallest(plain, demand) if plain else search.baseline(1))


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
    by_pools = [alike for pools in [(), *POOL_CHOICES] if (alike := [unit for unit in units if unit.pools == pools])]
    quickest = [min(alike, key=lambda unit: unit.replica_seconds) for alike in by_pools]
    smallest = min((_smallest(unit, demand) for unit in quickest), key=lambda each: each.devices)

    # A simpler or a lighter layout may do as well on the same devices.
    rivals = [unit for unit in units if unit.pools == smallest.unit.pools]
    for plan in best_first([unit.plan for unit in rivals], "latency"):
        unit = next(unit for unit in rivals if unit.plan.settings == plan.settings)
        if (deployment := replace(smallest, unit=replace(unit, plan=plan))).is_on_time:
            return deployment
    return smallest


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
