"""From a model's name to its plans, and from `num_gpus` to the engine's settings."""

import logging
from typing import Any

from impasto.catalog.model import Model, open_model
from impasto.config.build import build_config, gather_settings
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError
from impasto.plan.census import Census, Workload
from impasto.plan.hardware import GIB, Device, find_device
from impasto.plan.search import rank_layouts

logger = logging.getLogger(__name__)

_MOST_DEVICES = 4096
_LAYOUT = {"num_replicas", "min_replicas", "max_replicas", "world_size", "hsdp_shard_size", "allgather_degree"}
_LAYOUT |= {"ulysses_degree", "ring_degree", "sequence_parallel_size", "cfg_parallel_size"}
_LAYOUT |= {"tensor_parallel_size", "data_parallel_size"}


def device_count(name: str, given: Any) -> int:
    if not str(given).isdecimal() or not 1 <= int(given) <= _MOST_DEVICES:
        raise ConfigError(f"{name} must be a whole number from 1 to {_MOST_DEVICES} (got {given!r:.60})")
    return int(given)


def count_model(model: Model, config: EngineConfig, device: Device) -> Census:
    usual = "float32" if device.is_cpu else "bfloat16"
    return Census.of(model, usual if config.dtype == "auto" else config.dtype)


def planned_config(num_gpus: Any = None, gpu: str | None = None, **given: Any) -> EngineConfig:
    """As `build_config`. With `num_gpus`, a layout must agree with it, and the planner supplies a missing one."""
    if num_gpus is None:
        if gpu is not None:
            raise ConfigError("gpu names the card for the planner, so it needs num_gpus")
        return build_config(**given)
    count, own = device_count("num_gpus", num_gpus), gather_settings(given)
    if not own.keys() & _LAYOUT:
        own |= _choose(own, count, gpu)
    elif gpu is not None:
        raise ConfigError("gpu names the card for the planner, which a given layout leaves nothing to choose")
    config = build_config(**own)
    if (used := config.most_replicas * config.parallel_config.world_size) != count:
        raise ConfigError(
            f"num_gpus is {count}, but the layout uses {used} ({config.most_replicas} x"
            f" {config.parallel_config.describe()}); make them agree, or leave one out"
        )
    return config


def _choose(own: dict[str, Any], count: int, gpu: str | None) -> dict[str, Any]:
    replicas = dict(num_replicas=count)
    config = build_config(**own | replicas)
    model = open_model(config, weights=False)
    if config.elastic or not model.has_family:
        logger.info("The layout is --num-replicas %d, since each replica must be one device", count)
        return replicas
    if gpu is None and config.distributed_executor_backend == "ray":
        raise ConfigError("on Ray the cards are on other machines, so num_gpus needs gpu to name them, such as h100")
    device, work = find_device(gpu, count), Workload.of(model, config, {})
    best = rank_layouts(count_model(model, config, device), work, device, count, "both", own, exact=True)[0]
    logger.info(
        "The planner chose %s for %d x %s. It predicts %.1f GiB on a device, and %.3g s at %s",
        *(" ".join(best.flags) or "no flags", count, device.name, best.memory / GIB, best.latency, work.describe()),
    )
    return best.settings
