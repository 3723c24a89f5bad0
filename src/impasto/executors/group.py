"""What the engine needs from a group of ranks, wherever they run."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.executors.folder import SharedFolder
from impasto.executors.local import LocalGroup
from impasto.executors.ray import RayGroup
from impasto.executors.ray_connection import import_ray
from impasto.messages import Command, Done, Lane, Ready


class WorkerGroup(Protocol):
    """One life of a replica or of a pool's worker. Only the engine's event loop uses it, so nothing blocks.

    A wait raises an ImpastoError as soon as any rank is lost, because the others may be stuck in a collective. That is
    the error of the rank's `Fatal` if it sent one, and otherwise a WorkerLostError.
    """

    @property
    def pids(self) -> list[int]:
        """The process ids by rank, as far as they are known."""

    @property
    def description(self) -> str:
        """Where the ranks run, for logs and the status."""

    async def start(self, samples: dict[str, bytes]) -> Ready:
        """Returns when every rank is warm. It may wait for room, and may be cancelled. `samples` go in the launch."""

    def send(self, lane: Lane, command: Command) -> None:
        """Sends a command to every rank. Each lane has at most one pending."""

    async def receive(self) -> list[Done]:
        """Every rank's answer to whichever command ends next. An idle engine waits here too, to hear of a loss."""

    async def close(self) -> None:
        """Kills every rank, and waits a limited time for its device. Called once, however far `start` came."""


def group_maker(config: EngineConfig, model: Model) -> Callable[[int], WorkerGroup]:
    """A function from a place in `config.groups` to a new group. The backend is imported at once."""
    if config.distributed_executor_backend == "ray":
        import_ray()
        return partial(RayGroup, config, model)
    return partial(LocalGroup, config, model, SharedFolder())
