"""Lists the layouts of some devices, and ranks those that fit."""

from collections.abc import Iterator
from itertools import product
from math import ceil

from impasto.config.build import build_config
from impasto.config.engine import EngineConfig
from impasto.config.parallel import vae_in_bands
from impasto.config.vae_default import with_default_bands
from impasto.costs.census import Census
from impasto.costs.devices import GIB, Device
from impasto.errors import ConfigError
from impasto.plan.census import Workload
from impasto.plan.layout import OFFLOADS, POOLS, Plan, Settings, figure, with_pools, with_replicas
from impasto.plan.predict import Forecast
from impasto.plan.ranking import best_first

NODE = 8  # devices that share a fast link; no replica is planned across nodes
POOL_CHOICES = [("encoder_devices",), ("decoder_devices",), POOLS]  # the last puts both stages on the same devices
_VAE_SETTINGS = ("vae_patch_parallel_size", "vae_parallel_mode", "vae_use_tiling")


def rank_layouts(
    census: Census, work: Workload, device: Device, count: int, goal: str, own: Settings, exact: bool = False
) -> list[Plan]:
    """The plans that fit `count` devices, best first.

    `own` has the operator's other settings. If those name any devices, no plan adds a pool. With `exact`, none adds
    quantization.
    """
    return Search(census, work, device, own).ranked(count, goal, exact)


def cluster_settings(device: Device, count: int) -> Settings:
    """Ray, if one machine does not have so many cards."""
    return {} if count <= NODE or device.is_cpu else dict(distributed_executor_backend="ray")


def unpooled_count(count: int, own: Settings) -> int:
    """How many of `count` devices the operator's pools leave for the replicas."""
    pooled = len(_pools_of(own).pool_devices)
    if pooled >= count:
        raise ConfigError(f"encoder_devices and decoder_devices take {pooled} of {count} GPUs, so no replica has one")
    return count - pooled


def _pools_of(own: Settings) -> EngineConfig:
    """The operator's pools, read as the engine reads them, with no other setting."""
    return build_config(**{name: own.get(name) for name in POOLS})


class Search:
    """The layouts of one model on one kind of device that agree with the operator's own settings."""

    def __init__(self, census: Census, work: Workload, device: Device, own: Settings) -> None:
        self._census = census
        self._work = work
        self._device = device
        self._own = own
        self._forecasts: dict[frozenset[tuple[str, object]], Forecast | None] = {}
        self._given_pools = tuple(name for name in POOLS if getattr(_pools_of(own), name))
        has_placed_devices = self._given_pools or own.get("devices") is not None
        self._pool_choices = [] if has_placed_devices else POOL_CHOICES
        # A VAE setting of the operator's turns the default off, so a plan must then ask for its bands.
        has_vae_setting = any(own.get(name) for name in _VAE_SETTINGS)
        self._names_bands = has_vae_setting and str(own.get("vae_patch_parallel_size")) != "1"

    def ranked(self, count: int, goal: str, exact: bool = False) -> list[Plan]:
        """The plans that fit `count` devices, best first. Quantization is tried if none fits as it is."""
        unpooled = unpooled_count(count, self._own)
        elastic = goal == "both"
        plans = list(self.plans(unpooled, {}, elastic))
        fit_as_they_are = [plan.fits for plan in plans]
        if not plans or not all(fit_as_they_are):
            for saving in self.savings(exact or any(fit_as_they_are)):
                plans += self.plans(unpooled, saving, elastic)
        if not plans:
            raise ConfigError(f"no layout of {count} devices agrees with the other settings")
        if not (fitting := [plan for plan in plans if plan.fits]):
            raise self.nothing_fits(plans, str(count))
        return best_first(fitting, goal)

    def plans(self, count: int, saving: Settings, elastic: bool) -> Iterator[Plan]:
        """Each layout of `count` devices with these settings for saving memory, if it needs them and can take them."""
        for layout in self._layouts(count, saving, elastic):
            settings = layout | saving
            if any(self._own.get(name, value) != value for name, value in settings.items()):
                continue
            if saving and self._fits(layout):
                continue
            if forecast := self.forecast(settings):
                yield self.plan(settings, forecast)

    def baseline(self, count: int) -> Plan:
        """Plain replicas of one device each, whether or not they fit."""
        settings = with_replicas({}, count)
        config = build_config(**self._own | settings)
        return self.plan(settings, Forecast(self._census, self._work, self._device, config))

    def offloaded_baseline(self, count: int) -> Plan | None:
        """The quickest plain replicas that offload makes fit, if they need it."""
        if self.baseline(count).fits:
            return None
        layouts = [with_replicas(saving, count) for saving in self.savings(exact=True)]
        plans = [self.plan(layout, forecast) for layout in layouts if (forecast := self.forecast(layout))]
        return min((plan for plan in plans if plan.fits), key=lambda plan: plan.latency, default=None)

    def forecast(self, settings: Settings) -> Forecast | None:
        """The forecast for these settings and the operator's, or None if the engine would refuse them."""
        key = frozenset(settings.items())
        if key not in self._forecasts:
            try:
                config = with_default_bands(build_config(**self._own | settings))
            except ConfigError:
                self._forecasts[key] = None
            else:
                self._forecasts[key] = Forecast(self._census, self._work, self._device, config)
        return self._forecasts[key]

    def plan(self, settings: Settings, forecast: Forecast) -> Plan:
        room = self._device.memory * forecast.config.gpu_memory_utilization
        offloaded = forecast.offloaded_bytes
        return Plan(settings, forecast.memory, room, forecast.latency, forecast.throughput, offloaded=offloaded)

    def savings(self, exact: bool) -> list[Settings]:
        """The ways to save memory. With `exact`, only those that leave the picture as it is."""
        offloads: list[Settings] = [{name: True} for name in OFFLOADS]
        offloads = [] if self._device.is_cpu else offloads
        eight_bits = dict(quantization="fp8" if self._device.has_fp8 else "int8")
        return offloads if exact else [*offloads, eight_bits, *(eight_bits | offload for offload in offloads)]

    def nothing_fits(self, plans: list[Plan], how_many: str) -> ConfigError:
        """The error for plans of which none fits."""
        least = min(plans, key=lambda plan: plan.memory)
        plain = next((plan for plan in plans if plan.methods <= {"num_replicas"}), None)
        baseline = f" Plain replicas would need {figure(plain.memory / GIB)} GiB." if plain else ""
        return ConfigError(
            f"no layout fits {how_many} x {self._device.name}: at {self._work.describe()}, the smallest needs"
            f" {figure(least.memory / GIB)} GiB on a device, and {figure(least.room / GIB)} GiB of its"
            f" {figure(self._device.memory / GIB)} may be used.{baseline} {self._remedies(least.memory)}"
        )

    def _remedies(self, needed: float) -> str:
        remedies = ["a smaller size or fewer frames" if self._work.frames > 1 else "a smaller size"]
        if needed < self._device.memory:
            remedies.insert(0, f"--gpu-memory-utilization {ceil(100 * needed / self._device.memory) / 100:g}")
        if self._device.is_cpu:
            return f"Try {', or '.join(remedies)}. These are CPU cores: to plan for GPUs, name one, as in --gpu h100"
        return f"Try {', '.join(remedies)}, or more or larger GPUs"

    def _fits(self, settings: Settings) -> bool:
        forecast = self.forecast(settings)
        return forecast is not None and self.plan(settings, forecast).fits

    def _layouts(self, count: int, saving: Settings, elastic: bool) -> Iterator[Settings]:
        """For each size of a replica: the layouts that add no pool, and then those that add one."""
        for size in range(1, min(NODE, count) + 1):
            if count % size == 0:
                for replica in self.replicas(size, self._given_pools):
                    yield from _repeated(replica, size, count, elastic)
            for pools in self._pool_choices:
                for replica in self.replicas(size, pools):
                    for pool_size in self._pool_sizes(count, replica | saving, size, pools):
                        unpooled = count - pool_size
                        for layout in _repeated(replica, size, unpooled, elastic):
                            yield with_pools(layout, pools, range(unpooled, count))

    def _pool_sizes(self, count: int, replica: Settings, size: int, pools: tuple[str, ...]) -> list[int]:
        """The pool sizes that leave whole replicas, and are nearest to the size that just keeps up with them."""
        possible = [pooled for pooled in range(1, count) if (count - pooled) % size == 0]
        if not possible or not (one_of_each := self.forecast(replica | dict.fromkeys(pools, size))):
            return []
        device_seconds = one_of_each.pool_seconds + size * one_of_each.replica_seconds  # of one request
        needed = count * one_of_each.pool_seconds / device_seconds
        smaller = [pooled for pooled in possible if pooled < needed]
        larger = [pooled for pooled in possible if needed <= pooled <= ceil(needed) + 1]  # one device may be spare
        return smaller[-1:] + larger[:1]

    def replicas(self, size: int, pools: tuple[str, ...]) -> Iterator[Settings]:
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


def _repeated(replica: Settings, size: int, devices: int, elastic: bool) -> Iterator[Settings]:
    """As many of this replica as fill the devices: fixed, and where they may and can be, elastic."""
    replicas = with_replicas(replica, devices // size)
    yield replicas
    if elastic and size == 1 and 1 < devices <= NODE:
        yield replicas | dict(elastic=True)
