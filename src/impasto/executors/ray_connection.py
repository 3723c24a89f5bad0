"""Finds a running Ray cluster and joins it. Only `cluster_to_join` is for the engine's own process."""

import logging
import os
import socket
import sys
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from impasto.errors import ConfigError, one_line

_DIAL_SECONDS = 5


def cluster_to_join(address: str | None) -> tuple[str, dict[str, Any] | None]:
    """The cluster's address and the workers' runtime environment. A script that has called `ray.init` gives both."""
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        context = ray.get_runtime_context()
        return context.gcs_address, dict(context.runtime_env)
    return address or os.environ.get("RAY_ADDRESS") or "auto", None


def import_ray() -> None:
    """Imports Ray, with the settings that it reads as it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it prints a stack trace for an orderly SIGTERM
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a call after `ray.shutdown` would start a cluster
    try:
        import_module("ray")
    except ImportError as error:
        raise ConfigError(f"the ray backend needs Ray: pip install 'impasto[ray]' ({one_line(error)})") from None


def join_cluster(address: str, runtime_env: dict[str, Any] | None) -> str:
    """The resource that serves as a device there: GPU, or else CPU. It blocks for as long as the head is silent."""
    if address != "auto":
        _dial(address)
    import_ray()
    import ray

    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        return "GPU" if ray.cluster_resources().get("GPU") else "CPU"
    except Exception as error:
        raise ConfigError(
            f"cannot join the Ray cluster at {address!r:.80}; this machine must be one of its nodes, started with"
            f" `ray start` ({one_line(error.__cause__ or error)})"
        ) from None


def reach_cluster() -> bool:
    """Whether the head answers, and this machine's node too. It blocks for as long as either is silent."""
    import ray

    try:
        ray.nodes()
        ray.put(None)  # into this node's object store, through which every large message passes
    except Exception:
        return False
    return True


def _dial(address: str) -> None:
    """Raises unless something listens at the address.

    Ray would retry a closed port for minutes, and would take `local` as an order to start a cluster.
    """
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _DIAL_SECONDS).close()
    except ValueError:
        raise ConfigError(f"ray_address must be auto or the head node's HOST:PORT (got {address!r:.80})") from None
    except OSError as error:
        raise ConfigError(f"no Ray cluster answers at {address!r:.80} ({error.strerror or error})") from None
