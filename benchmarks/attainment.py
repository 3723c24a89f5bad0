"""Deadlines met against load, for each policy: `python -m benchmarks.attainment simulated` or `... real`."""

import argparse
import tempfile
import time
from concurrent.futures import wait
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path
from statistics import mean, median

from matplotlib.figure import Figure

from benchmarks.simulator import H100, Machine, Policy, simulate
from benchmarks.traffic import MIX, SMALL_MIX, TARGET, Arrival, Size, arrivals, attainment, load_served
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.engine.group_state import GroupState
from impasto.engine.pending import Pending
from impasto.messages import Step
from impasto.request import Request
from tests.support.checkpoints import build

Curve = dict[float, float]  # attainment by load

_GIVE_UP_BELOW = 0.9
_TRACES = 3
ELASTIC = Policy("deadlines, elastic", settings=dict(elastic=True))


def fifo(degree: int, batch: int = 1) -> Policy:
    name = f"fifo, {degree} device{'s' * (degree > 1)} a replica{', batched' * (batch > 1)}"
    return Policy(name, degree, dict(scheduling_policy="fifo", max_num_seqs=batch))


def simulated(devices: int, count: int) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for policy in (fifo(1), fifo(1, 64), fifo(2), fifo(4), fifo(8), Policy("deadlines, 1 device a replica"), ELASTIC):
        curve = curves[policy.name] = {}
        for load in (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0):  # past 1, a queue only grows
            traces = [arrivals(MIX, H100.alone, load * devices, count, seed) for seed in range(_TRACES)]
            curve[load] = mean(attainment(trace, simulate(H100, policy, devices, trace)) for trace in traces)
            if curve[load] < _GIVE_UP_BELOW:
                break
        print(f"{policy.name}: {curve}", flush=True)
    return curves


def replay(engine: Engine, trace: list[Arrival]) -> list[float]:
    started, tickets, ends = time.monotonic(), [], {}
    for index, arrival in enumerate(trace):
        time.sleep(max(0, started + arrival.time - time.monotonic()))
        (side, steps), has_deadlines = arrival.size, engine.config.scheduling_policy != "fifo"
        settings = dict(height=side, width=side, num_inference_steps=steps, negative_prompt="blurry", true_cfg_scale=4)
        settings |= dict(slo_ms=1000 * arrival.slo_seconds) if has_deadlines else {}
        tickets.append(engine.submit(Request(f"a red fox in deep snow, {index}", settings, seed=index)))
        tickets[-1].add_done_callback(lambda _, index=index: ends.__setitem__(index, time.monotonic() - started))
    wait(tickets)
    time.sleep(0.05)  # for the last callback
    assert all(ticket.result() for ticket in tickets)
    return [ends[index] - arrival.time for index, arrival in enumerate(trace)]


def time_alone(engine: Engine, size: Size) -> float:
    return median(replay(engine, [Arrival(0, size, 600)])[0] for _ in range(5))


def start(folder: Path, policy: Policy) -> Engine:
    vae = dict(vae_patch_parallel_size=2, vae_parallel_mode="spatial_shard_height")
    layout = dict(num_replicas=2) if policy.degree == 1 else dict(cfg_parallel_size=2, **vae)
    engine = Engine(build_config(model=folder, dtype="float32", **layout, **policy.settings))
    engine.started.result()
    return engine


def real(count: int) -> dict[str, Curve]:
    """On two one-core ranks. The simulator then gets the same arrivals, and the elastic engine's rates."""
    loads = {fifo(1).name: (0.1, 0.2, 0.4), fifo(2).name: (0.1, 0.2, 0.4), ELASTIC.name: (0.3, 0.45, 0.6, 0.75)}
    policies, errors, curves = (fifo(1), fifo(2), ELASTIC), [], {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = build("qwen-image-bench", Path(scratch))
        engines = [stack.enter_context(closing(start(folder, policy))) for policy in policies]
        alone, *_ = [{size: time_alone(engine, size) for size in SMALL_MIX} for engine in engines]
        print("seconds alone:", {size: round(seconds, 2) for size, seconds in alone.items()})
        dispatcher = engines[-1]._dispatcher

        def note_error(group: GroupState, pending: Pending, now: float) -> None:
            if pending.kind is Step:
                errors.append(abs(pending.expected / (now - pending.sent) - 1))

        dispatcher.on_command_done = note_error
        traces = {load: arrivals(SMALL_MIX, alone.get, 2 * load, count) for own in loads.values() for load in own}
        runs = {
            (policy.name, load): replay(engine, traces[load])
            for policy, engine in zip(policies, engines, strict=True)
            for load in loads[policy.name]
        }
        machine = Machine(deepcopy(dispatcher.costs), rows=2, token_budget=8192)
    print(f"cost model: median error {median(errors):.1%} over {len(errors)} steps")
    for policy in policies:
        for load in loads[policy.name]:
            trace, measured = traces[load], runs[policy.name, load]
            foreseen = simulate(machine, policy, 2, trace)
            curves.setdefault(policy.name, {})[load] = attainment(trace, measured)
            print(
                f"{policy.name}, load {load}: {attainment(trace, measured):.0%} met, median {median(measured):.2f} s;"
                f" simulated {attainment(trace, foreseen):.0%}, {median(foreseen):.2f} s"
            )
    return curves


def plot(curves: dict[str, Curve], title: str, path: Path) -> None:
    axes = (figure := Figure(figsize=(8, 4), layout="constrained")).subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), [100 * met for met in curve.values()], "o--" if "fifo" in name else "o-", label=name)
    axes.axhline(100 * TARGET, color="grey", linewidth=0.8)
    axes.set(title=title, xlabel="load: work offered, over what the devices could do", ylabel="deadlines met, %")
    axes.set(ylim=(65, 101), xlim=(0, None))
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["simulated", "real"])
    parser.add_argument("--devices", type=int, default=8, choices=[2**power for power in range(3, 11)])
    parser.add_argument("--requests", type=int, help="in a trace; by default 125 for each simulated device, or 60")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.kind == "real":
        curves, title = real(args.requests or 60), "Measured on two CPU cores"
    else:
        curves = simulated(args.devices, args.requests or 125 * args.devices)
        title = f"Simulated: FLUX.1-dev on {args.devices} H100s"
    served = {name: load_served(curve) for name, curve in curves.items()}
    best_fixed = max(load for name, load in served.items() if "fifo" in name)
    print(f"\n{title}. The load served with {TARGET:.0%} of deadlines met:")
    for name, load in served.items():
        print(f"  {load:.2f} {load / best_fixed:5.2f}x  {name}")
    if args.plot:
        plot(curves, title, args.plot)


if __name__ == "__main__":
    main()
