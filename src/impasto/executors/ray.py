"""Runs the ranks of one group as actors in a Ray placement group.

This runs in the bridge. Ray is optional and slow to import, so it is imported only once `join_cluster` has loaded it.
"""

import asyncio
import logging
import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError, WorkerLostError
from impasto.executors.answers import Answers, merged_ready
from impasto.executors.ray_losses import as_loss, first_cause, may_be_an_echo
from impasto.executors.ray_placement import ClusterLaunch, Slot, rank_order, ranks_per_bundle, visible_gpus
from impasto.messages import Command, Done, Fatal, Lane, Ready

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 3  # of waiting for room, before the log says so
_CLOSE_SECONDS = 5  # a lost node never answers
_ROLL_CALL_SECONDS = 3


class RayGroup:
    """A `WorkerGroup` of actors. They and their placement belong to this process, so Ray removes them if it dies."""

    def __init__(
        self, config: EngineConfig, model: Model, index: int, resource: str, on_placed: Callable[[str, list[int]], None]
    ) -> None:
        """`on_placed` hears of each new `description` and `pids`."""
        self._config = config
        self._model = model
        self._index = index
        self._spec = config.groups[index]
        self._resource = resource
        self._on_placed = on_placed
        self.pids: list[int] = []  # each on its own node
        self.description = "a Ray cluster"
        self._placement: Any = None
        self._actors: list[Any] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._answers = Answers(len(self._spec.devices))
        self._answered: deque[list[Any]] = deque()
        self._losses: list[ImpastoError] = []
        self._news = asyncio.Event()

    async def start(self, samples: dict[str, bytes]) -> Ready:
        from ray.exceptions import RayError

        try:
            await self._place()
            await self._launch(samples)
        except RayError as error:
            raise as_loss(error, f"Ray could not start {self._spec.name}") from None
        readies: list[Any] = await self.receive()
        return merged_ready(readies)

    def send(self, lane: Lane, command: Command) -> None:
        message = pickle.dumps((lane, command), pickle.HIGHEST_PROTOCOL)
        for actor in self._actors:
            actor.send.remote(message)

    async def receive(self) -> list[Done]:
        while not self._answered:
            if self._losses:
                raise await self._cause_of_loss()
            self._news.clear()
            await self._news.wait()
        return self._answered.popleft()

    async def close(self) -> None:
        for listener in self._listeners:
            listener.cancel()
        if self._placement is None:
            return
        import ray
        from ray.exceptions import RayError

        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                for ended in [actor.close.remote() for actor in self._actors]:
                    with suppress(RayError):
                        await ended
        except TimeoutError:
            logger.warning("A node of %s did not confirm that its worker ended", self._spec.name)
        finally:
            ray.util.remove_placement_group(self._placement)  # and with it the actors
            self._placement = None
            self._actors = []
            self.pids = []

    def _describe(self, description: str) -> None:
        self.description = description
        self._on_placed(description, self.pids)

    async def _place(self) -> None:
        """Reserves the devices and makes the actors. While it waits for room, an autoscaler sees the demand."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from impasto.executors.ray_actor import RankActor

        resource = self._resource
        ranks = len(self._spec.devices)
        size = ranks_per_bundle(self._config.parallel_config) if self._spec.is_replica else 1
        count = ranks // size
        self._placement = ray.util.placement_group([{"CPU": size, resource: size}] * count, strategy="PACK")
        placed = asyncio.ensure_future(self._placement.ready())
        try:
            if not (await asyncio.wait([placed], timeout=_QUIET_SECONDS))[0]:
                together = f", {size} together on a node" if size > 1 else ""
                cpus = ", and a CPU for each" if resource == "GPU" else ""
                self._describe(f"waiting for room on Ray: {ranks} {resource}{together}{cpus}")
                free, total = (view().get(resource, 0) for view in (ray.available_resources, ray.cluster_resources))
                name = self._spec.title
                logger.warning("%s is %s; %d of %d are free", name, self.description, free, total)
            await placed
        finally:
            placed.cancel()
        actor_class = ray.remote(num_cpus=1, num_gpus=int(resource == "GPU"))(RankActor)
        for rank in range(ranks):
            bundle = PlacementGroupSchedulingStrategy(self._placement, rank // size)
            self._actors.append(actor_class.options(scheduling_strategy=bundle).remote())

    async def _launch(self, samples: dict[str, bytes]) -> None:
        config = self._config
        if self._resource == "CPU" and config.dtype == "auto":  # which depends on the processor, and nodes may differ
            config = config.model_copy(update={"dtype": "float32"})
        slots: list[Slot] = await asyncio.gather(*(actor.slot.remote() for actor in self._actors))
        order = rank_order(slots)
        self._actors = [self._actors[place] for place in order]
        slots = [slots[place] for place in order]
        self._describe(", ".join(f"{slot.host} node {slot.node[:8]}" + _gpu_name(slot) for slot in slots))
        store = slots[0].host, await self._actors[0].reserve_port.remote(slots[0].host)

        async def launch(rank: int) -> int:
            gpus, device = visible_gpus(slots, slots[rank])
            message = ClusterLaunch(
                config, self._model, self._index, rank, "", samples, store=store, gpus=gpus, device=device
            )
            outcome = await self._actors[rank].launch.remote(message, version("impasto"))
            if isinstance(outcome, Fatal):
                raise outcome.error
            return outcome

        self.pids = await asyncio.gather(*map(launch, range(len(slots))))
        self._on_placed(self.description, self.pids)
        self._listeners = [asyncio.create_task(self._listen(rank, slot)) for rank, slot in enumerate(slots)]

    async def _listen(self, rank: int, slot: Slot) -> None:
        try:
            while not isinstance(message := pickle.loads(await self._actors[rank].receive.remote()), Fatal):
                if complete := self._answers.add(rank, message):
                    self._answered.append(complete)
                    self._news.set()
            self._lose(message.error)
        except Exception as error:
            where = f"{self._spec.worker_name(rank)} on {slot.host}"
            self._lose(as_loss(error, f"Ray lost {where}"))

    def _lose(self, error: ImpastoError) -> None:
        self._losses.append(error)
        self._news.set()

    async def _cause_of_loss(self) -> ImpastoError:
        """Why the group ended. A rank's peers miss it long before Ray does, and their error would blame a request."""
        if len(self._actors) > 1 and may_be_an_echo(first_cause(self._losses)):
            await asyncio.gather(*map(self._call_roll, range(len(self._actors))))
        return first_cause(self._losses)

    async def _call_roll(self, rank: int) -> None:
        name = self._spec.worker_name(rank)
        try:
            await asyncio.wait_for(self._actors[rank].answer_roll_call.remote(), _ROLL_CALL_SECONDS)
        except TimeoutError:
            self._lose(WorkerLostError(f"the node of {name} went silent"))
        except Exception as error:
            self._lose(as_loss(error, f"Ray lost {name}"))


def _gpu_name(slot: Slot) -> str:
    return "" if slot.gpu is None else f" GPU {slot.gpu}"
