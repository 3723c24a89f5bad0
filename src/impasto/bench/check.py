"""One request through the engine, and through the stock pipeline in a process of its own."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from math import inf, log10

import numpy as np

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.sources import names_a_file
from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, GenerationError, ImpastoError
from impasto.messages import StockRun
from impasto.request import Request

_ROUNDING = 0.2  # of the difference that another seed makes: sixteen-bit arithmetic in another order stays below it


def psnr(pixels: np.ndarray, reference: np.ndarray) -> float:
    error = np.square(pixels.astype(np.float32) - reference).mean()
    return 10 * log10(255**2 / error) if error else inf


@dataclass(frozen=True)
class Findings:
    request: str
    seconds: float
    stock_seconds: float
    mean: float
    worst: int
    psnr: float
    mean_between_seeds: float

    @property
    def is_same(self) -> bool:
        return self.worst <= 1 or self.mean < _ROUNDING * self.mean_between_seeds


def check(config: EngineConfig, request: Request, offload: bool) -> Findings:
    """Each side first runs another seed, which warms it up. One leaves the devices before the other comes."""
    if config.lora_path or config.diffusion_load_format == "dummy" or config.distributed_executor_backend == "ray":
        raise ConfigError("check compares the checkpoint's own weights on this machine: no LoRA, dummy weights or Ray")
    if config.weights_paths or set(config.component_paths.values()) - {"none"} or names_a_file(config.model):
        raise ConfigError("check gives stock diffusers the model's own folder, so no file may replace a component")
    if request.control is not None:
        raise ConfigError("check runs the model's plain stock pipeline, so it takes no control picture")
    seed = request.seed or 0
    with closing(Engine(config.model_copy(update={"enable_prompt_embed_cache": False}))) as engine:
        if not (engine.model.has_family and engine.model.family.has_stock_pipeline):
            raise ConfigError(f"{engine.model.family.name} runs only here, or only as its stock pipeline")
        _refuse_what_stock_misreads(engine.model.checkpoint)
        warm_up, timed = (engine.prepare(replace(request, count=1, seed=each)) for each in (seed + 1, seed))
        timed.jobs[0].settings.stock_values()  # which refuses what stock cannot make, before anything runs
        engine.started.result()
        another = engine.submit(warm_up).result().outputs[0].data
        started = time.perf_counter()
        ours = engine.submit(timed).result().outputs[0].data
        seconds = time.perf_counter() - started
        ready = engine.ready
        settings = timed.jobs[0].settings
    assert ready is not None
    device = ready.device if ready.device == "cpu" else f"{ready.device}:{config.replica_devices[0][0]}"
    order = StockRun(engine.model.checkpoint, device, ready.dtype, offload, settings, request, (seed + 1, seed))
    stock, stock_seconds = _run_stock(order, config)
    if stock.shape != ours.shape:
        raise GenerationError(f"the stock pipeline made pixels of shape {stock.shape}, and Impasto {ours.shape}")
    difference, between_seeds = (np.abs(ours.astype(np.int16) - other) for other in (stock, another))
    asked = f"{settings.size}, {settings.num_inference_steps} steps, seed {seed}, {ready.dtype} on {ready.device}"
    return Findings(
        f"{engine.model.family.name}, {asked}, {config.parallel_config.describe()}",
        seconds=seconds,
        stock_seconds=stock_seconds,
        mean=float(difference.mean()),
        worst=int(difference.max()),
        psnr=psnr(ours, stock),
        mean_between_seeds=float(between_seeds.mean()),
    )


def _refuse_what_stock_misreads(checkpoint: Checkpoint) -> None:
    """Stock casts quantized codes and drops their scales, unless a config names one of its quantizers."""
    for component in checkpoint.weighted_components():
        keys = checkpoint.tensors(component)
        has_scales = any(key.endswith(("scale_weight", "weight_scale", "weight_scale_inv")) for key in keys)
        if has_scales and not checkpoint.config(component).get("quantization_config"):
            raise ConfigError(f"the {component} has quantized weights whose scales stock diffusers would drop")


def _run_stock(order: StockRun, config: EngineConfig) -> tuple[np.ndarray, float]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | config.env
    command = [sys.executable, "-P", "-m", "impasto.worker.stock"]
    done = subprocess.run(command, input=pickle.dumps(order), capture_output=True, env=environment, check=False)
    if done.returncode:
        raise GenerationError(f"the stock pipeline's process ended with status {done.returncode}")
    if isinstance(answer := pickle.loads(done.stdout), ImpastoError):
        raise answer
    return answer
