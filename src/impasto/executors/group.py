"""What the engine needs from a group of ranks, wherever they run."""

from typing import Protocol

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.executors.folder import SharedFolder
from impasto.executors.local import LocalGroup
from impasto.executors.ray_backend import RayBackend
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
        """Sends a command to every rank. Each lane but the adapters' has at most one pending."""

    async def receive(self) -> list[Done]:
        """Every rank's answer to whichever command ends next. An idle engine waits here too, to hear of a loss."""

    async def close(self) -> None:
        """Kills every rank, and waits a limited time for its device. Called once, however far `start` came."""


class Backend(Protocol):
    """Where an engine's groups run."""

    def __call__(self, index: int) -> WorkerGroup:
        """A new group, for this place in `config.groups`."""

    def trouble(self) -> str | None:
        """Why no group can be relied on now, whatever each says of itself. Any thread may ask, and it never blocks."""

    def close(self) -> None:
        """Ends what the groups shared, once all are closed. It blocks for a limited time."""


class LocalBackend:
    """A `Backend` on this machine, where the groups depend on nothing but themselves."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self._config = config
        self._model = model
        self._folder = SharedFolder()

    def __call__(self, index: int) -> WorkerGroup:
        return LocalGroup(self._config, self._model, self._folder, index)

    def trouble(self) -> str | None:
        return None

    def close(self) -> None:
        """The folder has gone with the last group."""


def backend_for(config: EngineConfig, model: Model) -> Backend:
    """The configured backend. It starts nothing before its first group does."""
    if config.distributed_executor_backend == "ray":
        return RayBackend(config, model)
    return LocalBackend(config, model)
