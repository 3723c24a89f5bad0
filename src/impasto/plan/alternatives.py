"""Ranks the layouts of some GPUs, and finds the better uses of them that no such layout shows."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from impasto.costs.census import Census
from impasto.costs.devices import Device
from impasto.errors import ConfigError
from impasto.plan.census import Workload
from impasto.plan.layout import Plan, Settings
from impasto.plan.ranking import is_clearly_better
from impasto.plan.search import NODE, Search, cluster_settings, unpooled_count


class Server(NamedTuple):
    devices: int
    plan: Plan


@dataclass(frozen=True)
class Ranking:
    """The answer for a number of devices."""

    plans: list[Plan]  # best first
    baseline: Plan  # plain replicas, whether or not they fit
    offloaded_baseline: Plan | None  # the same with offload, where only that makes them fit
    fewer: Server | None  # on only some of the devices, if that is clearly better
    separate: list[Server]  # one on each machine, if that keeps the elastic replicas that Ray lacks


def rank_with_alternatives(
    census: Census, work: Workload, device: Device, count: int, goal: str, own: Settings
) -> Ranking:
    on_one_machine = Search(census, work, device, own)
    cluster = cluster_settings(device, count)
    on_all = Search(census, work, device, own | cluster) if cluster else on_one_machine
    plans = on_all.ranked(count, goal)

    @cache
    def server_of(devices: int) -> Server | None:
        search = on_all if devices > NODE else on_one_machine
        try:
            return Server(devices, search.ranked(devices, goal, exact=not plans[0].adds_quantization)[0])
        except ConfigError:  # nothing fits so few
            return None

    smaller = filter(None, map(server_of, _smaller_counts(count, goal)))
    better = [server for server in smaller if is_clearly_better(server.plan, plans[0], goal)]
    separate: list[Server] = []
    if cluster and goal == "both" and (full := server_of(NODE)) and full.plan.settings.get("elastic"):
        separate = [full] * (count // NODE)
        if count % NODE and (rest := server_of(count % NODE)):
            separate.append(rest)
    unpooled = unpooled_count(count, own)
    baselines = on_one_machine.baseline(unpooled), on_one_machine.offloaded_baseline(unpooled)
    return Ranking(plans, *baselines, _best_of(better, goal), separate)


def _smaller_counts(count: int, goal: str) -> list[int]:
    """The numbers of devices that may do better than `count`, which not every size of replica divides."""
    if goal == "latency":
        return list(range(1, min(count, NODE + 2)))  # one replica, with a device for its pools
    nearly_all = range(max(1, count - NODE), count)
    return sorted({*nearly_all, NODE}) if count > NODE else list(nearly_all)


def _best_of(servers: list[Server], goal: str) -> Server | None:
    """The first that no other clearly beats."""
    unbeaten = (one for one in servers if not any(is_clearly_better(other.plan, one.plan, goal) for other in servers))
    return next(unbeaten, None)
