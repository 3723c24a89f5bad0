"""Released sizes with random weights, against diffusers, on the first GPU: `python -m benchmarks.released`."""

import argparse
import json
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.random_stock import random_pipeline
from benchmarks.workloads import Body
from impasto import Omni
from impasto.bench.check import psnr
from tests.support.checkpoints import build
from tests.support.released import write_released

_GUIDED = dict(negative_prompt="blurry, low quality")
_QWEN = dict(_GUIDED, true_cfg_scale=4.0, num_inference_steps=20)
_FLUX, _TURBO = dict(num_inference_steps=28), dict(guidance_scale=0.0, num_inference_steps=9)
_LARGE, _SMALL = dict(height=1024, width=1024), dict(height=512, width=512)
REQUESTS: dict[str, list[Body]] = {
    "qwen-image": [_QWEN | _LARGE, _QWEN | _SMALL],
    "flux1": [_FLUX | _LARGE, _FLUX | _SMALL],
    "z-image": [_TURBO | _LARGE, _TURBO | _SMALL],
    "wan21": [dict(_GUIDED, height=480, width=832, num_frames=33, num_inference_steps=10)],
}


@dataclass(frozen=True)
class Figure:
    seconds: float
    pixels: np.ndarray
    peak_gib: float


def measure(generate: Callable[..., tuple[np.ndarray, float]], body: Body, rounds: int) -> Figure:
    """Each round has a new prompt and seed. The first is a warm-up, of fewer steps."""
    seconds = []
    for index in range(rounds + 1):
        started, steps = time.perf_counter(), body["num_inference_steps"] if index else 3
        pixels, peak = generate(f"a red fox in deep snow, {index}", index, **body | dict(num_inference_steps=steps))
        seconds.append(time.perf_counter() - started)
    return Figure(median(seconds[1:]), pixels, peak)


def time_stock(folder: Path, bodies: list[Body], rounds: int) -> dict[str, list[Figure]]:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    pipeline = random_pipeline(folder, torch.float32 if device.type == "cpu" else torch.bfloat16, device)

    def generate(prompt: str, seed: int, **body: object) -> tuple[np.ndarray, float]:
        made = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), output_type="pt", **body)[0][0]
        peak = math.nan if device.type == "cpu" else torch.accelerator.max_memory_allocated() / 2**30
        return (made.float() * 255).round().byte().movedim(-3, -1).cpu().numpy(), peak

    figures = {"diffusers": [measure(generate, body, rounds) for body in bodies]}
    if device.type == "cpu":  # where that takes minutes, and gains little
        return figures
    pipeline.transformer.compile_repeated_blocks(dynamic=False)  # its best case: a graph for each size
    return figures | {"compiled diffusers": [measure(generate, body, rounds) for body in bodies]}


def time_impasto(folder: Path, bodies: list[Body], rounds: int, settings: Body) -> list[Figure]:
    with Omni(folder, diffusion_load_format="dummy", **settings) as omni:

        def generate(prompt: str, seed: int, **body: object) -> tuple[np.ndarray, float]:
            (output,) = omni.generate(prompt, seed=seed, output_type="pil", use_tqdm=False, **body)
            return np.asarray(output.images[0]), output.peak_memory_mb / 2**10

        return [measure(generate, body, rounds) for body in bodies]


def report(family: str, bodies: list[Body], figures: dict[str, list[Figure]]) -> None:
    for body, *row in zip(bodies, *figures.values(), strict=True):
        print(f"\n{family}, {body['width']}x{body['height']}, {body['num_inference_steps']} steps")
        for name, figure in zip(figures, row, strict=True):
            ratio, closeness = row[0].seconds / figure.seconds, psnr(figure.pixels, row[0].pixels)
            print(
                f"  {figure.seconds:7.3f} s{ratio:6.2f}x{closeness:6.1f} dB{figure.peak_gib:6.1f} GiB  {name}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(REQUESTS), help=", ".join(REQUESTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shallow", action="store_true", help="two blocks of each kind, as a CPU can bear")
    parser.add_argument("--request", type=json.loads, help="JSON: one request, as changes to each family's first")
    parser.add_argument("--engine", type=json.loads, action="append", help="JSON: settings of one Impasto to time")
    parser.add_argument("--without-stock", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for family in args.families:
            tiny = build(family, Path(scratch))
            folder = write_released(family, tiny, Path(scratch, f"full-{family}"), args.shallow)
            bodies, figures = [REQUESTS[family][0] | args.request] if args.request else REQUESTS[family], {}
            if not args.without_stock:  # one after the other, since a card may not hold both
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(time_stock, folder, bodies, args.rounds).result()
            for settings in args.engine or [{}]:
                figures[f"impasto {settings or ''}"] = time_impasto(folder, bodies, args.rounds, settings)
            report(family, bodies, figures)


if __name__ == "__main__":
    main()
