"""Times contenders in rotation: `python -m benchmarks.compare single burst mixed replicas scaling`."""

import argparse
import importlib.util
import json
import os
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median

import torch

from benchmarks.contenders import Contender, Timing, diffusers, impasto, independent_pair
from benchmarks.workloads import Body, requests
from tests.support.checkpoints import build
from tests.support.stock import levels_apart

Field = dict[str, AbstractContextManager[Contender]]  # the first is the baseline


def field_for(comparison: str, folder: Path, cores: list[int]) -> Field:
    one, two = cores[:1], cores[:2]
    if comparison == "replicas":
        return {"1 replica, 1 core": impasto(folder, one), "2 replicas": impasto(folder, two, "--num-replicas=2")}
    if comparison == "scaling":
        vae = ["--vae-patch-parallel-size=2", "--vae-parallel-mode=spatial_shard_height"]
        layouts = ["--usp=2", "--ring=2", "--cfg-parallel-size=2", "--tensor-parallel-size=2"]
        field = {"1 rank, 1 core": impasto(folder, one)} | {flag: impasto(folder, two, flag, *vae) for flag in layouts}
        field |= {"limit: no communication": independent_pair(folder, two)}
        if importlib.util.find_spec("cache_dit"):
            field |= {"stock, 1 core": diffusers(folder, [one])}
            field |= {"cache-dit, Ulysses 2": diffusers(folder, [[core] for core in two])}
        return field
    return {"stock": diffusers(folder, [cores]), "impasto": impasto(folder, cores)}


def matrix_rate(threads: int) -> float:
    """Float32 operations a second, at best, in the shape of the model's largest layer."""
    torch.set_num_threads(threads)
    tokens, weight, best = torch.randn(2048, 512), torch.randn(512, 2048), float("inf")
    output = tokens @ weight
    for _ in range(20):
        started = time.perf_counter()
        torch.mm(tokens, weight, out=output)
        best = min(best, time.perf_counter() - started)
    return 2 * tokens.numel() * weight.shape[1] / best


def loop_operations(folder: Path, body: Body) -> int:
    """In the blocks' matrix products and attention, counting the image's tokens alone."""
    config = json.loads((folder / "transformer/config.json").read_text())
    width, tokens = config["num_attention_heads"] * config["attention_head_dim"], body["width"] * body["height"] // 256
    return (24 * tokens * width**2 + 4 * tokens**2 * width) * config["num_layers"] * 2 * body["num_inference_steps"]


def compare(
    workload: str, contenders: dict[str, Contender], reference: Contender, rounds: int
) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    names = list(contenders)
    for round_number in range(rounds + 1):  # the first warms up
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(0.2)  # lets the last contender's threads stop spinning
            timings[name].append(contenders[name](requests(workload, round_number)))
    expected = reference(requests(workload, rounds)).pictures
    print(f"{'':26}{'median s':>9}{'range s':>14}{'ratio':>8}{'levels from stock':>19}")
    baseline = median(timing.seconds for timing in timings[names[0]][1:])
    for name, (_, *measured) in timings.items():
        seconds = [timing.seconds for timing in measured]
        error = max(map(levels_apart, measured[-1].pictures, expected))
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{name:26}{median(seconds):9.2f}{spread:>14}{baseline / median(seconds):7.2f}x{error:19}", flush=True)
    return {name: measured for name, (_, *measured) in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="+", choices=["single", "burst", "mixed", "replicas", "scaling"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as shared:
        folder = build("qwen-image-bench", Path(scratch))
        reference = shared.enter_context(diffusers(folder, [cores]))
        for comparison in args.comparisons:
            print(f"\n{comparison}")
            with ExitStack() as stack:
                field = {name: stack.enter_context(each) for name, each in field_for(comparison, folder, cores).items()}
                timings = compare("single" if comparison == "scaling" else comparison, field, reference, args.rounds)
            if comparison == "single":
                operations, rate = loop_operations(folder, *requests("single", 0)), matrix_rate(len(cores))
                for name, measured in timings.items():
                    loop = median(timing.loop_seconds for timing in measured)
                    share = operations / loop / rate
                    print(f"{name}: denoising loop {loop:.2f} s, {share:.0%} of {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
