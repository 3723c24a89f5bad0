"""Joins a running Ray cluster. Ray allows a process one connection, which all its engines share."""

import asyncio
import logging
import os
import socket
import threading
from concurrent.futures import Future
from functools import cache
from importlib import import_module
from urllib.parse import urlsplit

from impasto.errors import ConfigError, one_line

_DIAL_SECONDS = 5
_JOIN_SECONDS = 90
_JOINING = threading.Lock()


def import_ray() -> None:
    """With the settings that Ray reads as it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it prints a stack trace for an orderly SIGTERM
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a call after `ray.shutdown` would start a cluster
    try:
        import_module("ray")
    except ImportError as error:
        raise ConfigError(f"the ray backend needs Ray: pip install 'impasto[ray]' ({one_line(error)})") from None


async def join_cluster(address: str | None) -> str:
    """The resource that serves as a device there: GPU, or else CPU."""
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    joined: Future[str] = Future()
    joined.set_running_or_notify_cancel()

    def join() -> None:
        try:
            with _JOINING:
                joined.set_result(_join(address))
        except Exception as error:
            joined.set_exception(error)

    # Not an executor's thread, for which Ctrl-C would have to wait. Off the main one, Ray leaves SIGTERM to us.
    threading.Thread(target=join, name="impasto-ray", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(joined), _JOIN_SECONDS)
    except TimeoutError:
        raise ConfigError(f"no Ray cluster answered at {address!r:.80} within {_JOIN_SECONDS} s") from None


@cache  # a replica that has lost every GPU node must wait for another, and not settle for CPUs
def _join(address: str) -> str:
    import ray

    if not ray.is_initialized():
        if address != "auto":
            _dial(address)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            raise ConfigError(
                f"cannot join the Ray cluster at {address!r:.80}; this machine must be one of its nodes, started with"
                f" `ray start` ({one_line(error.__cause__ or error)})"
            ) from None
    return "GPU" if ray.cluster_resources().get("GPU") else "CPU"


def _dial(address: str) -> None:
    """Ray would retry a closed port for minutes, and would take `local` as an order to start a cluster."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _DIAL_SECONDS).close()
    except ValueError:
        raise ConfigError(f"ray_address must be auto or the head node's HOST:PORT (got {address!r:.80})") from None
    except OSError as error:
        raise ConfigError(f"no Ray cluster answers at {address!r:.80} ({error.strerror or error})") from None
