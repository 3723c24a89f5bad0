"""Times contenders in rotation: `python -m benchmarks.compare single burst mixed replicas scaling`."""

import argparse
import importlib.util
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median

import torch
from matplotlib.figure import Figure

from benchmarks.adapters import stock_with_adapters, with_adapters, write_adapters
from benchmarks.contenders import Contender, Timing, diffusers, impasto, independent_pair
from benchmarks.workloads import Body, requests
from impasto.torch_private import onednn_linear, onednn_packed
from impasto.worker.device import keep_freed_memory
from tests.support.checkpoints import build
from tests.support.rank import Rank
from tests.support.stock import levels_apart

Field = dict[str, AbstractContextManager[Contender]]  # the first is the baseline
_WORKLOADS = {name: name for name in ("single", "burst", "mixed", "replicas")}
_WORKLOADS |= {"scaling": "single", "elastic-single": "single", "elastic-saturated": "replicas"}


def field_for(comparison: str, folder: Path, cores: list[int], other_checkout: Path | None) -> Field:
    one = cores[:1]
    two = cores[:2]
    if comparison == "replicas":
        return {"1 replica, 1 core": impasto(folder, one), "2 replicas": impasto(folder, two, "--num-replicas=2")}
    if comparison.startswith("elastic"):
        return {
            flags: impasto(folder, two, *flags.split()) for flags in ("--num-replicas=2", "--num-replicas=2 --elastic")
        }
    if comparison == "scaling":
        layouts = ["--usp=2", "--ring=2", "--cfg-parallel-size=2", "--tensor-parallel-size=2"]
        field = {"1 rank, 1 core": impasto(folder, one)} | {flag: impasto(folder, two, flag) for flag in layouts}
        field |= {"limit: no communication": independent_pair(folder, two)}
        if importlib.util.find_spec("cache_dit"):
            field |= {"stock, 1 core": diffusers(folder, [one])}
            field |= {"cache-dit, Ulysses 2": diffusers(folder, [[core] for core in two])}
        return field
    field = {"stock": diffusers(folder, [cores]), "impasto": impasto(folder, cores)}
    if other_checkout:
        field["the other checkout"] = impasto(folder, cores, checkout=other_checkout)
    return field


def matrix_rate(threads: int) -> float:
    """Float32 operations a second in the shape of the model's largest layer: the best of MKL's and oneDNN's runs."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    tokens, weight, best = torch.randn(2048, 512), torch.randn(2048, 512), float("inf")
    packed = onednn_packed(weight)
    # For several seconds: a shared machine can run at half speed for longer than a few products take.
    for multiply in [lambda: tokens @ weight.T] * 100 + [lambda: onednn_linear(tokens, packed, None)] * 500:
        started = time.perf_counter()
        multiply()
        best = min(best, time.perf_counter() - started)
    return 2 * tokens.numel() * len(weight) / best


def overtaking(folder: Path, cores: list[int], rounds: int) -> None:
    """A short request that arrives at some moment of a long one."""
    for policy in ("fifo", "deadline"):
        with impasto(folder, cores, f"--scheduling-policy={policy}") as run, ThreadPoolExecutor() as pool:
            alone, behind = [], []
            for round_number in range(rounds + 1):
                short, other, long = requests("overtaking", round_number)
                alone.append(run([other]).seconds)
                running = pool.submit(run, [long])
                time.sleep(0.3 + 0.07 * round_number)
                behind.append(run([short]).seconds)
                running.result()
        ratios = [seconds / median(alone[1:]) for seconds in behind[1:]]
        print(f"{policy}: {median(alone[1:]):.2f} s alone; behind, {median(ratios):.1f}x, at worst {max(ratios):.1f}x")


def adapters(folder: Path, shelf: Path, cores: list[int], stock: Contender, rounds: int) -> None:
    """`burst` with another adapter for each request. Each ratio is a share of the throughput with none."""
    write_adapters(folder, shelf)
    with impasto(folder, cores) as plain, impasto(folder, cores, f"--lora-dir={shelf}") as ready:
        field = {"no adapters": plain, "no adapters, --lora-dir": ready, "eight adapters": with_adapters(ready)}
        references = dict.fromkeys(field, stock) | {"eight adapters": stock_with_adapters(folder, shelf)}
        compare("burst", field, references, rounds)


def loop_operations(folder: Path, body: Body) -> int:
    """In the blocks' matrix products and attention, over both branches."""
    config, rank = json.loads((folder / "transformer/config.json").read_text()), Rank(folder)
    width, total = config["num_attention_heads"] * config["attention_head_dim"], 0
    for branch in rank.family.denoiser.branches(rank.state(**body)):
        image, text = len(branch.tokens), len(branch.condition.text)
        block = 24 * (image + text) * width**2 + 4 * (image + text) ** 2 * width
        total += block * config["num_layers"] - 18 * text * width**2  # nothing reads the last block's text
    return total * body["num_inference_steps"]


def compare(
    workload: str, contenders: dict[str, Contender], reference: Contender | dict[str, Contender], rounds: int
) -> dict[str, list[Timing]]:
    """`reference` gives the right pictures: for all contenders, or for each by its name."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    names = list(contenders)
    for round_number in range(rounds + 1):  # the first warms up
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(0.2)  # lets the last contender's threads stop spinning
            timings[name].append(contenders[name](requests(workload, round_number)))
    references = reference if isinstance(reference, dict) else dict.fromkeys(names, reference)
    expected = {each: each(requests(workload, rounds)).pictures for each in set(references.values())}
    print(f"{'':26}{'median s':>9}{'range s':>14}{'ratio':>8}{'levels from stock':>19}")
    baseline = median(timing.seconds for timing in timings[names[0]][1:])
    for name, (_, *measured) in timings.items():
        seconds = [timing.seconds for timing in measured]
        error = max(map(levels_apart, measured[-1].pictures, expected[references[name]]))
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{name:26}{median(seconds):9.2f}{spread:>14}{baseline / median(seconds):7.2f}x{error:19}", flush=True)
    return {name: measured for name, (_, *measured) in timings.items()}


def plot(seconds: dict[str, list[float]], path: Path) -> None:
    """For each workload: stock's time, ours, and the limit."""
    axes = (figure := Figure(figsize=(8, 3), layout="constrained")).subplots()
    kinds = {"stock diffusers": "#9a9a9a", "Impasto": "#1f77b4", "the limit": "#cfe2f0"}
    for index, (name, colour) in enumerate(kinds.items()):
        places = [row + (index - 1) * 0.28 for row in range(len(seconds))]
        bars = axes.barh(places, [each[index] for each in seconds.values()], 0.26, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize="small")
    axes.set_yticks(range(len(seconds)), list(seconds))
    axes.set(xlabel="seconds; shorter is better", yinverted=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="+", choices=[*_WORKLOADS, "overtaking", "adapters"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="of the comparisons with stock")
    parser.add_argument("--against", type=Path, help="another checkout of Impasto, to join the comparisons with stock")
    args = parser.parse_args()
    cores, against_stock = sorted(os.sched_getaffinity(0)), {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as shared:
        folder = build("qwen-image-bench", Path(scratch))
        reference = shared.enter_context(diffusers(folder, [cores]))
        for comparison in args.comparisons:
            print(f"\n{comparison}")
            if comparison == "overtaking":
                overtaking(folder, cores, args.rounds)
                continue
            if comparison == "adapters":
                adapters(folder, Path(scratch) / "adapters", cores, reference, args.rounds)
                continue
            with ExitStack() as stack:
                unstarted = field_for(comparison, folder, cores, args.against)
                field = {name: stack.enter_context(each) for name, each in unstarted.items()}
                timings = compare(_WORKLOADS[comparison], field, reference, args.rounds)
            if "stock" in timings:
                operations = sum(loop_operations(folder, body) for body in requests(comparison, 0))
                least = operations / (rate := matrix_rate(len(cores)))
                stock, ours = (median(timing.seconds for timing in timings[name]) for name in ("stock", "impasto"))
                against_stock[comparison], limit = [stock, ours, least], stock / least
                print(f"limit: {least:.2f} s, {limit:.2f}x, for the blocks alone at {rate / 1e9:.0f} GFLOP/s")
            for name, measured in timings.items() if comparison == "single" else ():
                loop = median(timing.loop_seconds for timing in measured)
                print(f"{name}: denoising loop {loop:.2f} s, {least / loop:.0%} of that rate")
    if args.plot:
        plot(against_stock, args.plot)


if __name__ == "__main__":
    main()
