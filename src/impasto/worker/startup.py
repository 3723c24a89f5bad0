"""From a bare process to a warm runner."""

import gc
import logging
import socket
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from impasto.accel.compiler import Compiler
from impasto.accel.graphs import Graphs
from impasto.catalog.families import DEMO
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.executors.ray_placement import ClusterLaunch
from impasto.messages import Launch, Ready
from impasto.models.config_keys import ignored_keys
from impasto.models.loader import Loader
from impasto.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh, build_mesh
from impasto.weights.packed import Packed
from impasto.worker.device import choose_dtype, claim_assigned_device, claim_device, must_keep_16_bits, spare_bytes
from impasto.worker.pipeline_runner import PipelineRunner
from impasto.worker.runner import Runner
from impasto.worker.team import Teams
from impasto.worker.warm_up import warm_up

logger = logging.getLogger(__name__)

# Image tokens per device in one step. Beyond these a batch gains nothing, and only delays its members.
_CPU_TOKEN_BUDGET, _GPU_TOKEN_BUDGET = 8192, 32768
_MOST_GRAPHED_TOKENS = 4096  # a larger step outlasts the launching of its kernels


def start(launch: Launch) -> tuple[Runner | PipelineRunner, Ready]:
    config, world_size = launch.config, launch.config.parallel_config.world_size
    if launch.model.has_family:
        _family_class(launch.model)
    gc.freeze()
    gc.enable()
    for warning in ignored_keys(launch.model.checkpoint):
        if launch.replica == launch.rank == 0:
            logger.warning("%s", warning)
    if isinstance(launch, ClusterLaunch):
        device = claim_assigned_device(launch.device)
    else:
        device = claim_device(config, launch.replica, launch.rank)
    if not launch.model.has_family:
        dtype = choose_dtype(config, device, launch.model)
        stock = PipelineRunner(launch.model, device, dtype, config.vae_use_tiling)
        return stock, Ready(device.type, _name(dtype), False, token_budget=0, weight_bytes=stock.weight_bytes())
    if world_size > 1:
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=_store(launch, world_size),
            rank=launch.rank,
            world_size=world_size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=None if device.type == "cpu" else device,
        )
    # The demo is there to be tried at once, and compiling takes longer than all the rest of its start.
    compiler = Compiler(enabled=not config.enforce_eager and config.model != DEMO)
    runner = load_runner(launch.model, config, device, build_mesh(config.parallel_config, device.type), compiler)
    if compiler.enabled and launch.replica == launch.rank == 0:
        logger.info("Compiling and warming up; a later start finds the result in the cache")
    measured = warm_up(runner, launch.model)
    if config.elastic:
        runner.teams = Teams(launch.rendezvous, device)
    unsteady = config.enforce_eager or config.offloads  # a graph needs its weights to stay where they are
    # Outside compiled code, torchao's int8 product reads its input on the host, which no capture allows.
    can_replay = runner.family.can_replay and config.quantization != "int8"
    can_replay &= all(part.can_replay for part in runner.family.denoisers.modules() if isinstance(part, Packed))
    if device.type == "cuda" and world_size == 1 and can_replay and not unsteady:
        runner.forward = Graphs(runner.family, _MOST_GRAPHED_TOKENS)
    if compiler.enabled:
        torch.compiler.set_stance("eager_on_recompile")  # whatever the warm-up missed, no request waits for a compiler
    gc.collect()
    gc.freeze()  # a full collection over the libraries' objects would pause a step
    budget = _CPU_TOKEN_BUDGET * world_size // config.parallel_config.tensor_parallel_size
    if device.type != "cpu":
        fitting = spare_bytes(device, config.gpu_memory_utilization) // measured.bytes_per_token
        budget = max(1, min(fitting, budget * _GPU_TOKEN_BUDGET // _CPU_TOKEN_BUDGET))
    return runner, Ready(
        device=device.type,
        dtype=_name(runner.family.dtype),
        compiled=compiler.enabled,
        token_budget=budget,
        weight_bytes=runner.weight_bytes(),
        timings=measured.timings,
        place=launch.rendezvous,
    )


def _store(launch: Launch, world_size: int) -> Store:
    """Where the ranks meet. Left to itself, a TCP store would listen on every interface."""
    patience = timedelta(seconds=launch.config.startup_timeout)
    if not isinstance(launch, ClusterLaunch):
        store = FileStore(f"{launch.rendezvous}/store", world_size)
        store.set_timeout(patience)
        return store
    host, port = launch.store
    if launch.rank > 0:
        return TCPStore(host, port, world_size, timeout=patience)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(launch.store, family=family, reuse_port=True)
    return TCPStore(host, port, world_size, is_master=True, timeout=patience, master_listen_fd=listener.detach())


def _family_class(model: Model) -> Any:
    return resolve_name(f"impasto.models.{model.family.implementation}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def load_runner(model: Model, config: EngineConfig, device: torch.device, mesh: Mesh, compiler: Compiler) -> Runner:
    dtype = choose_dtype(config, device, model)
    loader = Loader(model, config, device, dtype, mesh, compiler, must_keep_16_bits(config, device, model))
    family = _family_class(model)(loader)
    loader.adapters.finish_merging()
    return Runner(family, mesh, None if config.cache_backend == "none" else config.cache_config)
