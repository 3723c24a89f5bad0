"""One workload, measured on a fresh server for each layout and replica count."""

import asyncio
import re
import secrets
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from impasto.bench.load import run_benchmark
from impasto.bench.own_server import own_server
from impasto.config.build import build_config, gather_settings
from impasto.errors import ConfigError, ImpastoError

Row = dict[str, Any]  # a point, then `impasto bench`'s figures if it ran, and `error` if anything failed


@dataclass(frozen=True)
class Point:
    layout: str
    replicas: int
    devices: int
    words: list[str]  # for `impasto serve`
    takes_urgency: bool = True

    @property
    def name(self) -> str:
        return f"{self.layout}, {count_replicas(self.replicas)}"


def count_replicas(count: int) -> str:
    return "1 replica" if count == 1 else f"{count} replicas"


def plan_point(layout: str, settings: dict[str, Any]) -> Point:
    """Checks the settings, and takes from their device list as many as this point needs."""
    given = {name: value for name, value in settings.items() if value is not None}
    merged = gather_settings(given)
    listed = merged.pop("devices", None)
    try:
        config = build_config(**merged)
        if config.min_replicas or config.max_replicas:
            raise ConfigError("min_replicas and max_replicas cannot apply: a sweep holds the replica count still")
        needed = config.num_replicas * config.parallel_config.world_size
        if listed is not None:
            pooled = set(map(str, config.pool_devices))
            free = [device for device in re.findall(r"[^\s,\[\]'\"]+", str(listed)) if device not in pooled]
            given["devices"] = ",".join(free[:needed])
            build_config(**given)
    except ConfigError as error:
        raise ConfigError(f"{layout}: {error}") from None
    words = [word for name, value in given.items() for word in _words(name, value)]
    takes_urgency = config.scheduling_policy != "fifo"
    return Point(layout, config.num_replicas, config.device_count, words, takes_urgency)


def _words(name: str, value: Any) -> list[str]:
    """A setting as `impasto serve` takes it. The flag of a list is repeated for each item."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]


def measure(point: Point, args: Namespace) -> Row:
    """A point that fails, as one that does not fit in memory will, is a result too."""
    row: Row = dict(layout=point.layout, num_replicas=point.replicas, num_devices=point.devices, error=None)
    key = args.api_key or secrets.token_urlsafe()  # so that nobody else's requests are measured
    for_every_replica = {
        name: getattr(args, name) * point.replicas for name in ("warmup_requests", "warmup_concurrency")
    }
    try:
        with own_server(point.words, key) as address:
            urgency = args.send_urgency and point.takes_urgency
            target = dict(base_url=address, model="default", api_key=key, save_dir=None, send_urgency=urgency)
            figures, errors = asyncio.run(run_benchmark(Namespace(**vars(args) | target | for_every_replica)))
    except ImpastoError as error:
        return row | {"error": str(error)}
    return row | figures | {"error": f"{len(errors)} requests failed; the first: {errors[0]}" if errors else None}
