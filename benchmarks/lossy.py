"""What the step cache and quantization cost and gain on the demo model: `python -m benchmarks.lossy`."""

import argparse
import json
import random
import time
from contextlib import ExitStack
from statistics import mean

import numpy as np

from impasto import Omni
from impasto.bench.check import psnr
from training.shapes import random_scene, recognise

SETTINGS = [{}, dict(cache_backend="step_cache"), dict(quantization="int8"), dict(quantization="fp8")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--engine", type=json.loads, action="append", help="JSON: settings to hold against the default")
    args = parser.parse_args()
    rng, contenders = random.Random(0), [{}, *args.engine] if args.engine else SETTINGS
    rows: list[list[tuple[float, bool, float]]] = [[] for _ in contenders]
    with ExitStack() as stack:
        engines = [stack.enter_context(Omni("demo", **settings)) for settings in contenders]
        for seed in range(args.prompts):
            scene, pictures = random_scene(rng), []
            for omni, row in zip(engines, rows, strict=True):
                started = time.perf_counter()
                (output,) = omni.generate(scene.prompt(), seed=seed, num_inference_steps=args.steps, use_tqdm=False)
                seconds = time.perf_counter() - started
                pictures.append(np.asarray(output.images[0]))
                row.append((seconds, recognise(pictures[-1]) == scene, psnr(pictures[-1], pictures[0])))
    baseline = mean(seconds for seconds, _, _ in rows[0])
    for settings, row in zip(contenders, rows, strict=True):
        seconds, right, closeness = zip(*row, strict=True)
        print(
            f"{mean(seconds):.3f} s {baseline / mean(seconds):5.2f}x  {mean(right):4.0%} show their prompt"
            f"  median {np.median(closeness):.1f} dB, worst {min(closeness):.1f} dB  {settings or 'exact'}"
        )


if __name__ == "__main__":
    main()
