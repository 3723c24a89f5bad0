"""From a bare process to a warm runner."""

import gc
import logging
import socket
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from impasto.accel.compiler import Compiler
from impasto.attention.choice import steer_libraries
from impasto.catalog.families import DEMO
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.costs.model import token_ranks
from impasto.errors import ConfigError
from impasto.executors.folder import shared_folder_of
from impasto.executors.ray_placement import ClusterLaunch
from impasto.logs import startup_phase
from impasto.messages import Launch, Ready
from impasto.models.config_keys import ignored_keys
from impasto.models.loaded_family import load_family, stages_of
from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh, build_mesh
from impasto.worker.connections import join_ranks, open_connections
from impasto.worker.device import claim_assigned_device, claim_device, settle_memory
from impasto.worker.fast_paths import choose_attention, try_fast_paths
from impasto.worker.lanes import Lanes, overlapping_stages, stage_meshes
from impasto.worker.pipeline_runner import PipelineRunner
from impasto.worker.precision import choose_dtype, lacks_bfloat16, must_keep_16_bits
from impasto.worker.room import measure_room
from impasto.worker.runner import Runner
from impasto.worker.team import Teams
from impasto.worker.warm_up import Measurements, warm_up

logger = logging.getLogger(__name__)

# Tokens per device in one step. Beyond these a batch gains nothing, and only delays its members.
_CPU_TOKEN_BUDGET = 8192
_GPU_TOKEN_BUDGET = 32768


def start(launch: Launch) -> tuple[Runner | PipelineRunner, Lanes, Ready]:
    config = launch.config
    if launch.model.has_family:
        stages_of(launch.model)  # its imports, while the collector is off
    gc.freeze()
    gc.enable()
    for warning in ignored_keys(launch.model.checkpoint):
        if launch.is_first:
            logger.warning("%s", warning)
    if isinstance(launch, ClusterLaunch):
        device = claim_assigned_device(launch.device)
    else:
        device = claim_device(config, launch.group, launch.rank)
    dtype = choose_dtype(config, device, launch.model)
    if config.dtype == "auto" and lacks_bfloat16(config, device) and launch.is_first:
        logger.warning(
            "A card has no bfloat16, so the model computes in %s. --dtype float16 is several times faster than"
            " float32, but many models overflow in it",
            _name(dtype),
        )
    steer_libraries(config.diffusion_attention_backend, launch.model.has_family)
    if launch.model.has_family:
        return _start_family(launch, device)
    return _start_stock(launch, device, dtype)


def load_runner(
    model: Model,
    config: EngineConfig,
    device: torch.device,
    meshes: Mapping[Stage, Mesh],
    compiler: Compiler,
    shared_folder: Path | None = None,
) -> Runner:
    """A runner of the stages that `meshes` names."""
    dtype = choose_dtype(config, device, model)
    keep_16_bits = must_keep_16_bits(config, device, model)
    family = load_family(model, config, device, dtype, meshes, compiler, keep_16_bits, shared_folder)
    ranks = meshes.get(Stage.DENOISE, Mesh()).world
    return Runner(family, meshes, ranks, None if config.cache_backend == "none" else config.cache_config)


def _start_stock(launch: Launch, device: torch.device, dtype: torch.dtype) -> tuple[PipelineRunner, Lanes, Ready]:
    config = launch.config
    with startup_phase("loading", launch.worker_name):
        stock = PipelineRunner(launch.model, config, device, dtype, launch.is_first)
    phase = "compiling and warm-up" if stock.compiler.enabled else "warm-up"
    with startup_phase(phase, launch.worker_name):
        stock.warm_up()
    ready = Ready(
        device=device.type,
        device_name=_product_name(device),
        dtype=_name(dtype),
        compiled=stock.compiler.enabled,
        token_budget=0,
        weight_bytes=stock.weight_bytes(),
        rooms=(measure_room(config, device),),
        threads=torch.get_num_threads(),
    )
    return stock, Lanes(frozenset(), device), ready


def _start_family(launch: Launch, device: torch.device) -> tuple[Runner, Lanes, Ready]:
    config = launch.config
    spec = config.groups[launch.group]
    mesh = _join_replica(launch, device) if spec.is_replica else Mesh()
    meshes = stage_meshes(launch.model, spec.stages, mesh)
    # The demo is there to be tried at once, and compiling takes longer than all the rest of its start.
    compiler = Compiler(enabled=spec.is_replica and not config.enforce_eager and config.model != DEMO)
    shared_folder = shared_folder_of(launch.rendezvous) if config.device_count > 1 else None
    with startup_phase("loading", launch.worker_name):
        runner = load_runner(launch.model, config, device, meshes, compiler, shared_folder)
    lanes = Lanes(overlapping_stages(config, meshes, device), device)
    if spec.is_replica:
        choose_attention(runner.denoising.denoiser, config, compiler)
        if device.type != "cpu" and launch.is_first:
            logger.info("Attention runs through %s", runner.denoising.denoiser.attention.kernel.name)
    if compiler.enabled and launch.is_first:
        logger.info("Compiling and warming up; a later start finds the result in the cache")
    with startup_phase("compiling and warm-up" if compiler.enabled else "warm-up", launch.worker_name):
        measured = warm_up(runner, launch.model, lanes, launch.samples)
    if spec.is_replica and config.elastic:
        runner.teams = Teams(launch.rendezvous, device)
    if measured.row is not None and not config.enforce_eager:
        try_fast_paths(runner.denoising, config, mesh, measured.row, compiler.fallbacks)
    if compiler.enabled:
        torch.compiler.set_stance("eager_on_recompile")  # whatever the warm-up missed, no request waits for a compiler
    gc.collect()
    gc.freeze()  # a full collection over the libraries' objects would pause a step
    ready = Ready(
        device=device.type,
        device_name=_product_name(device),
        dtype=_name(runner.family.dtype),
        compiled=compiler.enabled,
        token_budget=_token_budget(config, device, measured, lanes),
        weight_bytes=runner.weight_bytes(),
        timings=measured.timings,
        rendezvous=launch.rendezvous,
        overlapping=lanes.stages,
        samples=measured.samples,
        stages=spec.stages,
        rooms=(measure_room(config, device),),
        step_bytes_per_token=0 if device.type == "cpu" else measured.bytes_per_token,
        threads=torch.get_num_threads(),
    )
    return runner, lanes, with_prefix_budget(ready, measured)


def _join_replica(launch: Launch, device: torch.device) -> Mesh:
    layout = launch.config.parallel_config
    if layout.world_size == 1:
        return Mesh()
    join_ranks(device, _store(launch, layout.world_size), launch.rank, layout.world_size)
    mesh = build_mesh(layout, device.type)
    require_one_dtype(choose_dtype(launch.config, device, launch.model), mesh.hosts)
    open_connections(mesh, device)
    return mesh


def require_one_dtype(dtype: torch.dtype, ranks: Group) -> None:
    """Refuses ranks that chose differently, as nodes with different cards may. NCCL would hang, or sum garbage."""
    chosen = [""] * ranks.size
    dist.all_gather_object(chosen, _name(dtype), group=ranks.handle)
    if len(kinds := sorted(set(chosen))) > 1:
        raise ConfigError(f"a replica's cards differ, and would choose {' and '.join(kinds)}; give --dtype")


def _token_budget(config: EngineConfig, device: torch.device, measured: Measurements, lanes: Lanes) -> int:
    """The most tokens in one step: as many as are useful, and on an accelerator as fit in its memory."""
    sharing = token_ranks(config.parallel_config)
    if device.type == "cpu":
        return _CPU_TOKEN_BUDGET * sharing
    spare = settle_memory(config, device)
    if Stage.DECODE in lanes.stages:
        spare -= min(measured.decode_bytes, spare // 2)
    return max(1, min(spare // measured.bytes_per_token, _GPU_TOKEN_BUDGET * sharing))


def with_prefix_budget(ready: Ready, measured: Measurements) -> Ready:
    """Gives prefixes half of an accelerator's room, if the model keeps any. The rest is for steps and decoding."""
    if measured.row is None or not (tokens := measured.row.condition.prefix_tokens):
        return ready
    return replace(ready, prefix_budget=ready.rooms[0].own_bytes / 2 * tokens / measured.row.condition.text.nbytes)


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


def _product_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
