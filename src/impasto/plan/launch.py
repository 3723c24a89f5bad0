"""From a model's name to its plans, and from `num_gpus` to the engine's settings."""

import logging
from typing import Any

from impasto.catalog.model import Model, open_model
from impasto.config.build import build_config, gather_settings
from impasto.config.engine import EngineConfig
from impasto.config.vae_default import with_default_bands
from impasto.costs.census import Census
from impasto.costs.devices import GIB, Device
from impasto.errors import ConfigError
from impasto.host import available_host_bytes
from impasto.plan.census import Workload, take_census
from impasto.plan.hardware import find_device
from impasto.plan.layout import Plan
from impasto.plan.search import rank_layouts, unpooled_count

logger = logging.getLogger(__name__)

_MOST_DEVICES = 4096
_LAYOUT = {"num_replicas", "min_replicas", "max_replicas", "world_size", "hsdp_shard_size", "allgather_degree"}
_LAYOUT |= {"ulysses_degree", "ring_degree", "sequence_parallel_size", "cfg_parallel_size"}
_LAYOUT |= {"tensor_parallel_size", "data_parallel_size"}


def device_count(name: str, given: Any) -> int:
    """The number of devices that the setting `name` gives."""
    if not str(given).isdecimal() or not 1 <= int(given) <= _MOST_DEVICES:
        raise ConfigError(f"{name} must be a whole number from 1 to {_MOST_DEVICES} (got {given!r:.60})")
    return int(given)


def count_model(model: Model, config: EngineConfig, device: Device) -> Census:
    """The model's census, in the dtype that it would have on this device."""
    usual = "float32" if device.is_cpu else "bfloat16"
    return take_census(model, usual if config.dtype == "auto" else config.dtype)


def planned_config(num_gpus: Any = None, gpu: str | None = None, **given: Any) -> EngineConfig:
    """The engine's settings. A layout must agree with `num_gpus`, and the planner supplies a missing one."""
    if num_gpus is None:
        if gpu is not None:
            raise ConfigError("gpu names the card for the planner, so it needs num_gpus")
        return with_default_bands(build_config(**given))
    count = device_count("num_gpus", num_gpus)
    own = gather_settings(given)
    if not own.keys() & _LAYOUT:
        own |= _choose(own, count, gpu)
    elif gpu is not None:
        raise ConfigError("gpu names the card for the planner, which a given layout leaves nothing to choose")
    config = build_config(**own)
    if config.device_count != count:
        pools = f", and {len(config.pool_devices)} in pools" if config.pool_devices else ""
        raise ConfigError(
            f"num_gpus is {count}, but the layout uses {config.device_count} ({config.most_replicas} x"
            f" {config.parallel_config.describe()}{pools}); make them agree, or leave one out"
        )
    return with_default_bands(config)


def _choose(own: dict[str, Any], count: int, gpu: str | None) -> dict[str, Any]:
    """The layout's settings for `count` devices, of which the operator's pools take some."""
    unpooled = unpooled_count(count, own)
    replicas = dict(num_replicas=unpooled)
    config = build_config(**own | replicas)
    model = open_model(config, weights=False)
    if config.elastic or not model.has_family:
        logger.info("The layout is --num-replicas %d, since each replica must be one device", unpooled)
        return replicas
    if gpu is None and config.distributed_executor_backend == "ray":
        raise ConfigError("on Ray the cards are on other machines, so num_gpus needs gpu to name them, such as h100")
    device = find_device(gpu, count)
    work = Workload.of(model, config, {})
    plans = rank_layouts(count_model(model, config, device), work, device, count, "both", own, exact=True)
    best = plans[0] if config.distributed_executor_backend == "ray" else _first_that_the_host_holds(plans)
    logger.info(
        "The planner chose %s for %d x %s. It predicts %.3g GiB on a device, and %.3g s at %s",
        " ".join(best.flags) or "no flags",
        count,
        device.name,
        best.memory / GIB,
        best.latency,
        work.describe(),
    )
    if best.offloaded:
        logger.info("Offload keeps about %.0f GiB of weights in the host's memory", best.offloaded / GIB)
    if quickest := best.chosen_over:
        logger.info(
            "Memory decided: %s would need %.1f GiB, and its time is within the planner's error of that",
            " ".join(quickest.flags),
            quickest.memory / GIB,
        )
    return best.settings


def _first_that_the_host_holds(plans: list[Plan]) -> Plan:
    """The best plan whose offloaded weights fit this machine's memory; failing that, the best."""
    available = available_host_bytes()
    best = next((plan for plan in plans if plan.offloaded <= available), plans[0])
    if best is not plans[0]:
        logger.info(
            "The planner passes over %s, which would offload %.0f GiB to a host that has %.0f GiB available",
            " ".join(plans[0].flags),
            plans[0].offloaded / GIB,
            available / GIB,
        )
    return best
