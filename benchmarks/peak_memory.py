"""The cost model's memory and step time against a real CPU worker's: `python -m benchmarks.peak_memory`.

Each case runs on a fresh worker, whose peak is the growth of its resident memory over what it held when it was warm.
Linux only.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.memory import MemoryModel
from impasto.costs.vae import VaeMemory
from impasto.engine.engine import Engine
from impasto.messages import Step
from impasto.request import Request
from tests.support import checkpoints
from tests.support.published import config_file
from tests.support.released import write_released


class Case(NamedTuple):
    family: str
    has_released_vae: bool  # beside the tiny transformer
    request: dict[str, Any]
    has_tiles: bool = False


class Figures(NamedTuple):
    predicted_bytes: float
    measured_bytes: int
    predicted_step: float  # seconds, from the warm-up
    measured_step: float


CASES = [
    Case("flux1", True, dict(width=768, height=768)),
    Case("qwen-image", True, dict(width=768, height=768)),
    Case("wan21", True, dict(width=320, height=256, num_frames=9)),
    Case("ltx2", True, dict(width=512, height=384, num_frames=25)),
    Case("qwen-image", False, dict(width=2048, height=2048)),
    Case("wan21", False, dict(width=1280, height=720, num_frames=9)),
    Case("wan21", False, dict(width=512, height=384, num_frames=81), has_tiles=True),
]


def measure(folder: Path, request: dict[str, Any], **settings: Any) -> Figures:
    config = build_config(model=folder, dtype="float32", enforce_eager=True, watchdog_timeout=0, **settings)
    engine = Engine(config)
    try:
        engine.started.result()
        prepared = engine.prepare(Request("a cat", request | dict(num_inference_steps=1)))
        (job,) = prepared.jobs
        memory = MemoryModel(
            Census.estimate(engine.model, item_bytes=4), VaeMemory.of(engine.model), config, on_cpu=True
        )
        predicted = max(memory.peak(stage, job, job.settings.extent) for stage in Stage)
        step = engine._dispatcher.costs.expected(Step, [job])
        (pid,) = engine.status()["replicas"][0]["pids"]
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of the load
        warm = psutil.Process(pid).memory_info().rss
        result = engine.submit(prepared).result()
        return Figures(predicted, _peak_bytes(pid) - warm, step, result.stage_durations["denoise"])
    finally:
        engine.close()


def _peak_bytes(pid: int) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def _with_released_vae(family: str, tiny: Path, folder: Path) -> Path:
    write_released(family, tiny, folder, shallow=False)
    for component in (each.name for each in tiny.iterdir() if each.name != "vae"):
        if (config := tiny / config_file(component)).is_file():
            (folder / config_file(component)).write_text(config.read_text())
    return folder


def main(chosen: list[int]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{'':84}{'MiB predicted':>14}{'measured':>10}{'step predicted':>16}{'measured':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for index in chosen or range(len(CASES)):
            case = CASES[index]
            folder = checkpoints.build(case.family, Path(scratch))
            settings: dict[str, Any] = dict(vae_use_tiling=case.has_tiles)
            if case.has_released_vae:
                folder = _with_released_vae(case.family, folder, Path(scratch) / str(index))
                settings = settings | dict(diffusion_load_format="dummy")
            figures = measure(folder, case.request, **settings)
            vae = "released" if case.has_released_vae else "tiny"
            size = "x".join(map(str, case.request.values()))
            name = f"{case.family}, {vae} VAE, {size} {'in tiles' if case.has_tiles else ''}"
            print(
                f"{name:84}{figures.predicted_bytes / 2**20:14.0f}{figures.measured_bytes / 2**20:10.0f}"
                f"{figures.predicted_step:16.2f}{figures.measured_step:10.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
