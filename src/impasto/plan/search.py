"""Lists the layouts of some devices, and ranks those that fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import ceil, floor, log
from typing import Any

from impasto.config.build import build_config
from impasto.config.engine import EngineConfig
from impasto.config.parallel import vae_in_bands
from impasto.config.vae_default import with_default_bands
from impasto.costs.census import Census
from impasto.costs.devices import GIB, Device
from impasto.errors import ConfigError
from impasto.plan.census import Workload
from impasto.plan.predict import Forecast

GOALS = ("latency", "throughput", "both")
NODE = 8  # devices that share a fast link; no replica is planned across nodes
POOLS = ("encoder_devices", "decoder_devices")
_POOL_CHOICES = [("encoder_devices",), ("decoder_devices",), POOLS]  # the last puts both stages on the same devices
_VAE_SETTINGS = ("vae_patch_parallel_size", "vae_parallel_mode", "vae_use_tiling")
_NEAR_EQUAL = 1.005  # a ratio of costs that is too small to be worth a flag

Settings = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """One layout, and what is predicted of it."""

    settings: Settings  # to add to the operator's own
    memory: float  # bytes on the fullest device
    latency: float  # seconds, for a request alone
    throughput: float  # requests a second, with every replica busy
    fits: bool

    @property
    def flags(self) -> list[str]:
        """The settings as the words of a command line."""
        words = []
        for name, value in self.settings.items():
            words.append("--" + name.replace("_", "-"))
            if value is not True:
                words.append(str(value))
        return words

    @property
    def adds_a_pool(self) -> bool:
        return any(name in self.settings for name in POOLS)


def rank_layouts(
    census: Census, work: Workload, device: Device, count: int, goal: str, own: Settings, exact: bool = False
) -> list[Plan]:
    """The plans that fit `count` devices, best first.

    `own` has the operator's other settings. If those name any devices, no plan adds a pool. With `exact`, none adds
    quantization.
    """
    if goal not in GOALS:
        raise ConfigError(f"the goal must be one of {', '.join(GOALS)} (got {goal!r:.60})")
    search = _Search(census, work, device, count, own, elastic=goal == "both")
    plans = list(search.plans({}))
    if not any(plan.fits for plan in plans):
        plans += [plan for saving in _savings(device, exact) for plan in search.plans(saving)]
    if not plans:
        raise ConfigError(f"no layout of {count} devices agrees with the other settings")
    if not (fitting := [plan for plan in plans if plan.fits]):
        least = min(plan.memory for plan in plans)
        raise ConfigError(
            f"no layout fits {count} x {device.name}: at {work.describe()}, the smallest needs {least / GIB:.1f} GiB"
            f" on a device, which has {device.memory / GIB:.1f} GiB before gpu_memory_utilization"
        )
    return _best_first(fitting, goal)


def unpooled_count(count: int, own: Settings) -> int:
    """How many of `count` devices the operator's pools leave for the replicas."""
    pooled = len(_pools_of(own).pool_devices)
    if pooled >= count:
        raise ConfigError(f"encoder_devices and decoder_devices take {pooled} of {count} GPUs, so no replica has one")
    return count - pooled


def _pools_of(own: Settings) -> EngineConfig:
    """The operator's pools, read as the engine reads them, with no other setting."""
    return build_config(**{name: own.get(name) for name in POOLS})


class _Search:
    """The plans that use every device, and that agree with the operator's own settings."""

    def __init__(self, census: Census, work: Workload, device: Device, count: int, own: Settings, elastic: bool):
        self._census = census
        self._work = work
        self._device = device
        self._own = own
        self._count = unpooled_count(count, own)
        self._given_pools = tuple(name for name in POOLS if getattr(_pools_of(own), name))
        has_placed_devices = self._given_pools or own.get("devices") is not None
        self._pool_choices = [] if has_placed_devices else _POOL_CHOICES
        self._elastic = elastic
        # A VAE setting of the operator's turns the default off, so a plan must then ask for its bands.
        has_vae_setting = any(own.get(name) for name in _VAE_SETTINGS)
        self._names_bands = has_vae_setting and str(own.get("vae_patch_parallel_size")) != "1"

    def plans(self, saving: Settings) -> Iterator[Plan]:
        """Each layout with these settings for saving memory, if the two can work together."""
        for layout in self._layouts(saving):
            settings = layout | saving
            if any(self._own.get(name, value) != value for name, value in settings.items()):
                continue
            if forecast := self._forecast(settings):
                memory = forecast.memory
                fits = memory <= self._device.memory * forecast.config.gpu_memory_utilization
                yield Plan(settings, memory, forecast.latency, forecast.throughput, fits)

    def _forecast(self, settings: Settings) -> Forecast | None:
        """The forecast for these settings and the operator's, or None if the engine would refuse them."""
        try:
            config = with_default_bands(build_config(**self._own | settings))
        except ConfigError:
            return None
        return Forecast(self._census, self._work, self._device, config)

    def _layouts(self, saving: Settings) -> Iterator[Settings]:
        """For each size of a replica: the layouts that add no pool, and then those that add one."""
        for size in range(1, min(NODE, self._count) + 1):
            if self._count % size == 0:
                for replica in self._replicas(size, self._given_pools):
                    yield from self._repeated(replica, size, self._count)
            for pools in self._pool_choices:
                yield from self._pooled_layouts(size, pools, saving)

    def _pooled_layouts(self, size: int, pools: tuple[str, ...], saving: Settings) -> Iterator[Settings]:
        """The layouts in which `pools` have the last devices, and replicas of `size` have the rest."""
        for replica in self._replicas(size, pools):
            for pool_size in self._pool_sizes(replica | saving, size, pools):
                unpooled = self._count - pool_size
                ids = ",".join(map(str, range(unpooled, self._count)))
                for layout in self._repeated(replica, size, unpooled):
                    yield layout | dict.fromkeys(pools, ids)

    def _repeated(self, replica: Settings, size: int, devices: int) -> Iterator[Settings]:
        """As many of this replica as fill the devices: fixed, and where they can be, elastic."""
        if devices == size:
            yield replica
            return
        replicas = dict(num_replicas=devices // size) | replica
        yield replicas
        if self._elastic and size == 1 and devices <= NODE:
            yield replicas | dict(elastic=True)

    def _pool_sizes(self, replica: Settings, size: int, pools: tuple[str, ...]) -> list[int]:
        """The pool sizes that leave whole replicas, and are nearest to the size that just keeps up with them."""
        possible = [pooled for pooled in range(1, self._count) if (self._count - pooled) % size == 0]
        if not possible or not (one_of_each := self._forecast(replica | dict.fromkeys(pools, size))):
            return []
        device_seconds = one_of_each.pool_seconds + size * one_of_each.replica_seconds  # of one request
        needed = self._count * one_of_each.pool_seconds / device_seconds
        smaller = [pooled for pooled in possible if pooled < needed]
        larger = [pooled for pooled in possible if needed <= pooled <= ceil(needed) + 1]  # one device may be spare
        return smaller[-1:] + larger[:1]

    def _replicas(self, size: int, pools: tuple[str, ...]) -> Iterator[Settings]:
        """The layouts of one replica of `size` devices, for which `pools` encode or decode."""
        census = self._census
        if size == 1:
            yield {}
            return
        has_large_encoder = "encoder_devices" not in pools and census.text_bytes > census.denoiser_bytes / 10
        vae = vae_in_bands(size) if self._names_bands and "decoder_devices" not in pools else {}
        for cfg, ring, tensor in product(range(1, size + 1), repeat=3):
            ulysses, left_over = divmod(size, cfg * ring * tensor)
            if left_over or self._work.branches % cfg or tensor > census.heads:
                continue
            degrees = dict(cfg_parallel_size=cfg, ulysses_degree=ulysses, ring_degree=ring, tensor_parallel_size=tensor)
            layout = {name: degree for name, degree in degrees.items() if degree > 1} | vae
            yield layout
            if tensor == 1:
                yield layout | dict(use_hsdp=True)
            if tensor < size and has_large_encoder:
                yield layout | dict(text_encoder_tp_size=size)
            if census.expert_bytes:
                yield layout | dict(enable_expert_parallel=True)


def _best_first(plans: list[Plan], goal: str) -> list[Plan]:
    """The plans in the goal's order. Of near equals, the simpler comes first."""
    least = min(_cost(plan, goal) for plan in plans)

    def order(plan: Plan) -> tuple[float, ...]:
        tier = floor(log(_cost(plan, goal) / least, _NEAR_EQUAL))
        return tier, plan.adds_a_pool, len(plan.settings), plan.memory

    return sorted(plans, key=order)


def _cost(plan: Plan, goal: str) -> float:
    """What the goal wants to be least."""
    costs = dict(latency=plan.latency, throughput=1 / plan.throughput, both=plan.latency / plan.throughput)
    return costs[goal]


def _savings(device: Device, exact: bool) -> list[Settings]:
    """The ways to save memory. With `exact`, only those that leave the picture as it is."""
    offloads: list[Settings] = [dict(enable_cpu_offload=True), dict(enable_layerwise_offload=True)]
    offloads = [] if device.is_cpu else offloads
    eight_bits = dict(quantization="fp8" if device.has_fp8 else "int8")
    return offloads if exact else [*offloads, eight_bits, *(eight_bits | offload for offload in offloads)]
