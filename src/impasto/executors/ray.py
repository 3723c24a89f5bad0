"""Runs the ranks of one replica as actors in a Ray placement group.

Ray is optional and slow to import, so it is imported only once `import_ray` has loaded it.
"""

import asyncio
import logging
import pickle
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError, WorkerLostError
from impasto.executors.ray_connection import join_cluster
from impasto.executors.ray_placement import ClusterLaunch, Seat, rank_order, ranks_per_bundle, visible_gpus
from impasto.messages import Command, Done, Fatal, Ready

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 3  # of waiting for room, before the log says so
_CLOSE_SECONDS = 5  # a lost node never answers


class RayGroup:
    """The placement group and the actors belong to this process, so Ray removes them if it dies."""

    def __init__(self, config: EngineConfig, model: Model, replica: int) -> None:
        self._config = config
        self._model = model
        self._replica = replica
        self.pids: list[int] = []  # each on its own node
        self.description = "a Ray cluster"
        self._placement: Any = None
        self._actors: list[Any] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._answers: dict[int, Any] = {}
        self._loss: ImpastoError | None = None
        self._news = asyncio.Event()

    async def start(self) -> Ready:
        resource = await join_cluster(self._config.ray_address)
        from ray.exceptions import RayError

        try:
            await self._place(resource)
            await self._launch(resource)
        except RayError as error:
            raise WorkerLostError(f"Ray could not start replica {self._replica}: {_cause(error)}") from None
        readies: list[Any] = await self.receive()
        return max(readies, key=lambda ready: ready.weight_bytes)

    def send(self, command: Command) -> None:
        message = pickle.dumps(command, pickle.HIGHEST_PROTOCOL)
        for actor in self._actors:
            actor.send.remote(message)

    async def receive(self) -> list[Done]:
        while len(self._answers) < self._config.parallel_config.world_size:
            if self._loss is not None:
                raise self._loss
            self._news.clear()
            await self._news.wait()
        return [self._answers.pop(rank) for rank in sorted(self._answers)]

    async def close(self) -> None:
        for listener in self._listeners:
            listener.cancel()
        if not self._is_placed():
            return
        import ray
        from ray.exceptions import RayError

        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                for ended in [actor.close.remote() for actor in self._actors]:
                    with suppress(RayError):
                        await ended
        except TimeoutError:
            logger.warning("A node of replica %d did not confirm that its worker ended", self._replica)
        finally:
            ray.util.remove_placement_group(self._placement)  # and with it the actors
            self._placement, self._actors, self.pids = None, [], []

    def _is_placed(self) -> bool:
        if self._placement is None:
            return False
        import ray

        return ray.is_initialized()  # a script may call `ray.shutdown` before it closes its engine

    async def _place(self, resource: str) -> None:
        """Waits for room. Meanwhile an autoscaler sees the demand."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from impasto.executors.ray_actor import RankActor

        layout = self._config.parallel_config
        size = ranks_per_bundle(layout)
        count = layout.world_size // size
        self._placement = ray.util.placement_group([{"CPU": size, resource: size}] * count, strategy="PACK")
        placed = asyncio.ensure_future(self._placement.ready())
        try:
            if not (await asyncio.wait([placed], timeout=_QUIET_SECONDS))[0]:
                together = f", {size} together on a node" if size > 1 else ""
                cpus = ", and a CPU for each" if resource == "GPU" else ""
                self.description = f"waiting for room on Ray: {layout.world_size} {resource}{together}{cpus}"
                free, total = (view().get(resource, 0) for view in (ray.available_resources, ray.cluster_resources))
                logger.warning("Replica %d is %s; %d of %d are free", self._replica, self.description, free, total)
            await placed
        finally:
            placed.cancel()
        actor_class = ray.remote(num_cpus=1, num_gpus=int(resource == "GPU"))(RankActor)
        for rank in range(layout.world_size):
            bundle = PlacementGroupSchedulingStrategy(self._placement, rank // size)
            self._actors.append(actor_class.options(scheduling_strategy=bundle).remote())

    async def _launch(self, resource: str) -> None:
        config = self._config
        if resource == "CPU" and config.dtype == "auto":  # which depends on the processor, and nodes may differ
            config = config.model_copy(update={"dtype": "float32"})
        seats: list[Seat] = await asyncio.gather(*(actor.seat.remote() for actor in self._actors))
        order = rank_order(seats)
        self._actors, seats = [self._actors[place] for place in order], [seats[place] for place in order]
        self.description = ", ".join(f"{seat.host} node {seat.node[:8]}" + _gpu_name(seat) for seat in seats)
        store = seats[0].host, await self._actors[0].reserve_port.remote(seats[0].host)

        async def launch(rank: int) -> int:
            gpus, device = visible_gpus(seats, seats[rank])
            message = ClusterLaunch(config, self._model, self._replica, rank, "", store=store, gpus=gpus, device=device)
            outcome = await self._actors[rank].launch.remote(message, version("impasto"))
            if isinstance(outcome, Fatal):
                raise outcome.error
            return outcome

        self.pids = await asyncio.gather(*map(launch, range(len(seats))))
        self._listeners = [asyncio.create_task(self._listen(rank, seat)) for rank, seat in enumerate(seats)]

    async def _listen(self, rank: int, seat: Seat) -> None:
        try:
            while not isinstance(message := pickle.loads(await self._actors[rank].receive.remote()), Fatal):
                self._answers[rank] = message
                self._news.set()
            self._lose(message.error)
        except Exception as error:
            where = f"rank {rank} of replica {self._replica} on {seat.host}"
            self._lose(WorkerLostError(f"Ray lost {where}: {_cause(error)}"))

    def _lose(self, error: ImpastoError) -> None:
        self._loss = self._loss or error
        self._news.set()


def _gpu_name(seat: Seat) -> str:
    return "" if seat.gpu is None else f" GPU {seat.gpu}"


def _cause(error: Exception) -> str:
    """Ray's messages run to many lines, and end with the reason."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300]
