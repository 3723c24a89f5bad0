"""What a replica needs from its ranks, wherever they run."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.executors.local import LocalGroup
from impasto.executors.ray import RayGroup
from impasto.executors.ray_connection import import_ray
from impasto.messages import Command, Done, Ready


class WorkerGroup(Protocol):
    """One life of one replica: a restart makes a new group. Only the engine's event loop uses it, so nothing blocks.

    A wait raises an ImpastoError as soon as any rank is lost, because the others may be stuck in a collective. That is
    the error of the rank's `Fatal` if it sent one, and otherwise a WorkerLostError.
    """

    @property
    def pids(self) -> list[int]:
        """By rank, as far as they are known."""

    @property
    def description(self) -> str:
        """Where the ranks run, for logs and the status."""

    async def start(self) -> Ready:
        """Returns when every rank is warm. It may wait for room, and may be cancelled."""

    def send(self, command: Command) -> None:
        """To every rank. One command is in flight at most."""

    async def receive(self) -> list[Done]:
        """Every rank's answer to the next command. The engine also waits here while idle, to hear of a loss."""

    async def close(self) -> None:
        """Kills every rank, and waits a limited time for its device. Called once, however far `start` came."""


def group_maker(config: EngineConfig, model: Model) -> Callable[[int], WorkerGroup]:
    """Imports the backend at once. The maker takes a replica's index."""
    if config.distributed_executor_backend == "ray":
        import_ray()
        return partial(RayGroup, config, model)
    return partial(LocalGroup, config, model)
