"""One rank's actor. It runs the same worker process as on a single machine, and relays its messages."""

import asyncio
import os
import pickle
import socket
from dataclasses import replace
from importlib.metadata import version

import ray

from impasto.catalog.families import DEMO
from impasto.catalog.model import Model, reopen_model
from impasto.errors import CheckpointError, ConfigError, ImpastoError
from impasto.executors.folder import SharedFolder
from impasto.executors.local import LocalGroup
from impasto.executors.ray_network import Interface, find_interface
from impasto.executors.ray_placement import ClusterLaunch, Slot
from impasto.messages import Fatal

_NOTICE_SECONDS = 0.2  # in which the end of a worker is noticed and passed on


class RankActor:
    """A worker's relay, with which it ends. Messages cross as bytes, as Ray would hand over arrays read-only."""

    _worker: LocalGroup | None = None

    async def slot(self) -> Slot:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU")
        self._interface = await asyncio.to_thread(_own_interface)
        return Slot(context.get_node_id(), self._interface.address, gpus[0] if gpus else None)

    async def reserve_port(self, host: str) -> int:
        """A free port, held without listening, so that only the worker can take it."""
        self._reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind((host, 0))
        return self._reserved.getsockname()[1]

    async def launch(self, launch: ClusterLaunch, engine_version: str) -> int | Fatal:
        """The worker's process id."""
        host = ray.util.get_node_ip_address()
        try:
            if (here := version("impasto")) != engine_version:
                raise ConfigError(f"the node {host} has Impasto {here}, and the server has {engine_version}")
            model = await asyncio.to_thread(_find_model, launch, host)
        except ImpastoError as error:
            return Fatal(error)
        config = launch.config.model_copy(update={"env": _environment(launch, self._interface)})
        folder = SharedFolder(ray.get_runtime_context().get_placement_group_id())  # of the replica's ranks on this node
        self._worker = LocalGroup(config, model, folder, launch.group)
        await self._worker.launch([replace(launch, model=model)])
        return self._worker.pids[0]

    async def send(self, message: bytes) -> None:
        assert self._worker is not None
        self._worker.send(*pickle.loads(message))

    async def receive(self) -> bytes:
        assert self._worker is not None
        try:
            (answer,) = await self._worker.receive()
        except ImpastoError as error:
            return pickle.dumps(Fatal(error))
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)

    async def answer_roll_call(self) -> None:
        """Shows that this actor lives. If its worker has just ended, `receive` says so first."""
        await asyncio.sleep(_NOTICE_SECONDS)

    async def close(self) -> None:
        worker = self._worker
        self._worker = None
        if worker is not None:
            await worker.close()


def _own_interface() -> Interface:
    cluster = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
    return find_interface(ray.util.get_node_ip_address(), cluster)


def _find_model(launch: ClusterLaunch, host: str) -> Model:
    """The model as this node has it.

    What comes from the hub goes into this node's own cache, at the commit that the server found.
    """
    config = launch.config
    checkpoint = launch.model.checkpoint
    given = [source for each in checkpoint.replaced.values() for source in (each.folder, each.weights) if source]
    if missing := [source.path for source in given if source.repo is None and not source.path.exists()]:
        raise CheckpointError(
            f"the node {host} has no {missing[0]}; mount it at that path on every node, or name it as REPO/FILE"
        )
    if checkpoint.repo is None and checkpoint.folder.is_dir():
        if not any(source.repo for source in given):
            return launch.model
    elif checkpoint.repo is None and config.model != DEMO:
        raise CheckpointError(
            f"the node {host} has no folder {checkpoint.folder}; mount the model at that path on every node,"
            " or serve it by its hub id"
        )
    try:
        return reopen_model(launch.model, config)
    except CheckpointError as error:
        raise CheckpointError(f"on the node {host}, {error}") from None


def _environment(launch: ClusterLaunch, interface: Interface) -> dict[str, str]:
    """The worker's variables. Collectives use the interface that Ray uses, unless the operator names another."""
    chosen = {"GLOO_SOCKET_IFNAME": interface.name, "NCCL_SOCKET_IFNAME": f"={interface.name}"}
    defaults = {name: value for name, value in chosen.items() if name not in os.environ}
    names = {"CUDA_VISIBLE_DEVICES"} | os.environ.keys() & {"HIP_VISIBLE_DEVICES"}
    return defaults | launch.config.env | dict.fromkeys(names, ",".join(launch.gpus))
