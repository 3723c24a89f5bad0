"""Any request and any settings at released sizes, through `Omni` against diffusers: `python -m benchmarks.released`.

It times as `make gpu-report` does, but also on a CPU, and also video.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.gpu_report.results import Timing
from benchmarks.gpu_report.timing import Answer, Generate, Timer
from benchmarks.gpu_report.workloads import WORKLOADS, Body, Workload
from benchmarks.random_stock import RandomStock
from impasto import Omni
from impasto.bench.check import psnr
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from tests.support.checkpoints import build
from tests.support.families.ltx import NO_GUIDANCE
from tests.support.released import write_released
from tests.support.requests import sample_picture

_CLIP = dict(negative_prompt="blurry, low quality", height=480, width=832, num_frames=33, num_inference_steps=10)
_SQUARE = dict(height=1024, width=1024, num_inference_steps=28)
_PICTURE = sample_picture(size=(256, 256))
REQUESTS: dict[str, Body] = {family: workload.body for family, workload in WORKLOADS.items()} | {
    "wan21": _CLIP,
    "minimax-h3": dict(height=768, width=1344, num_frames=124, num_inference_steps=10, count_final_level=False),
    "ltx25": dict(_CLIP, **NO_GUIDANCE),  # it is distilled, which stock must be told
    "qwen21": _SQUARE,
    "krea2": _SQUARE,
    "flux3": _SQUARE,
    "flux1-kontext": dict(_SQUARE, image=_PICTURE, _auto_resize=False),
    "flux1-fill": dict(_SQUARE, image=_PICTURE, mask=Image.radial_gradient("L")),
    "wan-vace": _CLIP,
    "hvideo": _CLIP,
}
_ONLY_FOR_STOCK: dict[str, Body] = {"hvideo": dict(is_padded=True)}  # the tests shorten its padding
_ONLY_IF_SHALLOW: dict[str, Body] = {"flux3": dict(text_encoder_out_layers=(0, 1, 2, 0, 1, 2, 0, 1))}
_LEFT_OUT = {"minimax-h3": ["transformer_ref"]}  # which these requests never run


class Figure(NamedTuple):
    timing: Timing
    pixels: np.ndarray


def measure(name: str, generate: Generate, workload: Workload) -> Figure:
    timing = Timing(name=name, steps=workload.steps)
    timer = Timer(generate, workload, timing, save=lambda: None)
    timer.warm_up()
    return Figure(timing, timer.at_seen_length())


def time_stock(folder: Path, workload: Workload, is_shallow: bool) -> list[Figure]:
    family = workload.title
    stock = RandomStock(folder, _LEFT_OUT.get(family, ()))
    if is_shallow and family == "minimax-h3":
        stock.read_last_text_layer()
    workload = replace(workload, body=workload.body | _ONLY_FOR_STOCK.get(family, {}))
    eager = measure("diffusers", stock.generate, workload)
    if stock.device.type == "cpu":  # where compiling takes minutes, and gains little
        return [eager]
    stock.compile()
    return [eager, measure("compiled diffusers", stock.generate, workload)]


def time_impasto(folder: Path, workload: Workload, settings: Body, shallow_needs: Body) -> Figure:
    absent = dict.fromkeys(_LEFT_OUT.get(workload.title, ()), "none")
    own = dict(diffusion_load_format="dummy", component_paths=absent)
    warm_up = open_model(build_config(model=folder, **own)).family.warm_up
    with patch.dict(warm_up, shallow_needs), Omni(folder, **own, **settings) as omni:

        def generate(prompt: str, seed: int, **body: Any) -> Answer:
            started = time.perf_counter()
            (output,) = omni.generate(prompt, seed=seed, output_type="pil", use_tqdm=False, **body)
            pixels = np.asarray(output.images[0])
            return Answer(time.perf_counter() - started, pixels, output.peak_memory_mb / 2**10)

        return measure(f"impasto {settings or ''}", generate, workload)


def report(workload: Workload, figures: list[Figure]) -> None:
    print(f"\n{workload.describe()}")
    first = figures[0]
    for timing, pixels in figures:
        ratio = first.timing.seconds / timing.seconds
        closeness = f"{psnr(pixels, first.pixels):6.1f} dB{np.abs(pixels.astype(int) - first.pixels).max():4} levels"
        line = f"  {timing.seconds:7.3f} s{ratio:6.2f}x{closeness}{timing.peak_gib:6.1f} GiB  {timing.name}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(REQUESTS), help=", ".join(REQUESTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shallow", action="store_true", help="two blocks of each kind, as a CPU can bear")
    parser.add_argument("--request", type=json.loads, default={}, help="JSON: changes to each family's request")
    parser.add_argument("--engine", type=json.loads, action="append", help="JSON: settings of one Impasto to time")
    parser.add_argument("--without-stock", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for family in args.families:
            tiny = build(family, Path(scratch))
            folder = write_released(family, tiny, Path(scratch, f"full-{family}"), args.shallow)
            shallow_needs = _ONLY_IF_SHALLOW.get(family, {}) if args.shallow else {}
            body = REQUESTS[family] | shallow_needs | args.request
            workload = Workload(family, body, new_lengths=0, repeats=args.rounds)
            figures = []
            if not args.without_stock:  # one after the other, since a card may not hold both
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(time_stock, folder, workload, args.shallow).result()
            for settings in args.engine or [{}]:
                figures.append(time_impasto(folder, workload, settings, shallow_needs))
            report(workload, figures)


if __name__ == "__main__":
    main()
