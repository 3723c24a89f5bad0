"""Lists the layouts of some devices, and ranks those that fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from impasto.config.build import build_config
from impasto.config.parallel import choose_layout
from impasto.errors import ConfigError
from impasto.plan.census import Census, Workload
from impasto.plan.hardware import GIB, Device
from impasto.plan.predict import Forecast

GOALS = ("latency", "throughput", "both")
NODE = 8  # devices that share a fast link; no replica is planned across nodes
_DEGREES = ("cfg_parallel_size", "ulysses_degree", "ring_degree", "tensor_parallel_size")


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]  # to add to the operator's own
    memory: float  # bytes on the fullest device
    latency: float  # seconds, for a request alone
    throughput: float  # requests a second, with every replica busy
    fits: bool

    @property
    def flags(self) -> list[str]:
        named = {"--" + name.replace("_", "-"): value for name, value in self.settings.items()}
        return [word for flag, value in named.items() for word in ([flag] if value is True else [flag, str(value)])]


def rank_layouts(
    model: Census, work: Workload, device: Device, count: int, goal: str, own: dict[str, Any], exact: bool = False
) -> list[Plan]:
    """Best first. `own` has the operator's other settings. With `exact`, none adds quantization."""
    if goal not in GOALS:
        raise ConfigError(f"the goal must be one of {', '.join(GOALS)} (got {goal!r:.60})")

    def forecast(settings: dict[str, Any]) -> Forecast:
        return Forecast(model, work, device, build_config(**own | settings))

    def judge(settings: dict[str, Any]) -> Iterator[Plan]:
        if any(own.get(name, value) != value for name, value in settings.items()):
            return
        try:
            alone = forecast(settings)
        except ConfigError:  # the settings themselves know which pairs cannot work
            return
        latency = alone.seconds
        if settings.get("elastic"):
            teams = ({"num_replicas": 1, "devices": None} | choose_layout(size) for size in range(1, count + 1))
            latency = min(forecast(team).seconds for team in teams)
        fits = alone.memory <= device.memory * alone.config.gpu_memory_utilization
        yield Plan(settings, alone.memory, latency, alone.config.num_replicas / alone.seconds, fits)

    layouts = list(_layouts(model, work, count, elastic=goal == "both"))
    plans = [plan for layout in layouts for plan in judge(layout)]
    if not any(plan.fits for plan in plans):
        plans += [
            plan for layout, saving in product(layouts, _savings(device, exact)) for plan in judge(layout | saving)
        ]
    if not (fitting := [plan for plan in plans if plan.fits]):
        least = min(plan.memory for plan in plans)
        raise ConfigError(
            f"no layout fits {count} x {device.name}: at {work.describe()}, the smallest needs {least / GIB:.1f} GiB"
            f" on a device, which has {device.memory / GIB:.1f} GiB before gpu_memory_utilization"
        )
    return sorted(fitting, key=lambda plan: (_cost(plan, goal), len(plan.settings), plan.memory))


def _cost(plan: Plan, goal: str) -> float:
    costs = dict(latency=plan.latency, throughput=1 / plan.throughput, both=plan.latency / plan.throughput)
    return float(f"{costs[goal]:.3g}")  # so that the simpler of two near equals wins


def _layouts(model: Census, work: Workload, count: int, elastic: bool) -> Iterator[dict[str, Any]]:
    """Each uses every device."""
    if elastic and 1 < count <= NODE:
        yield dict(num_replicas=count, elastic=True)
    for size in (size for size in range(1, NODE + 1) if count % size == 0):
        for cfg, ring, tensor in product(range(1, size + 1), repeat=3):
            if size % (cfg * ring * tensor) or work.branches % cfg or tensor > model.heads:
                continue
            degrees = zip(_DEGREES, (cfg, size // (cfg * ring * tensor), ring, tensor), strict=True)
            layout: dict[str, Any] = {name: n for name, n in (("num_replicas", count // size), *degrees) if n > 1}
            if size == 1:
                yield layout
                continue
            layout |= dict(vae_patch_parallel_size=size, vae_parallel_mode="spatial_shard_height")
            yield layout
            if tensor == 1:
                yield layout | dict(use_hsdp=True)
            if tensor < size and model.text_bytes > model.denoiser_bytes / 10:
                yield layout | dict(text_encoder_tp_size=size)
            if model.expert_bytes:
                yield layout | dict(enable_expert_parallel=True)


def _savings(device: Device, exact: bool) -> list[dict[str, Any]]:
    offloads: list[dict[str, Any]] = [dict(enable_cpu_offload=True), dict(enable_layerwise_offload=True)]
    offloads = [] if device.is_cpu else offloads
    eight_bits = dict(quantization="fp8" if device.has_fp8 else "int8")
    return offloads if exact else [*offloads, eight_bits, *(eight_bits | offload for offload in offloads)]
