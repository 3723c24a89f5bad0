"""Times a request's LoRA, and sleep, and checks that neither leaves a trace in later pictures."""

import time
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_report.context import LORA_FILE, Context
from benchmarks.gpu_report.pictures import ROUNDING, distance
from benchmarks.gpu_report.serving import Client, serve, time_client
from benchmarks.gpu_report.timing import Timer, compared_request
from impasto.bench.check import psnr

_LEAST_FREED = 0.8  # of the weights


def check_lora_and_sleep(context: Context) -> None:
    with serve(context, f"--lora-dir={(context.scratch / LORA_FILE).parent}") as client:
        plain, another = time_client(context, client)
        request = compared_request(context.workload)

        changed = distance(_time_lora(context, client, plain), plain)
        left = distance(client.generate(**request).pixels, plain)
        finding = f"A request's LoRA moves the picture by {changed:.2f} levels, and the next request's by {left:.2f}"
        context.check(left < ROUNDING * changed, finding)

        _sleep_and_wake(context, client)
        left = distance(client.generate(**request).pixels, plain)
        context.check(left < ROUNDING * distance(another, plain), f"Sleep moves the next picture by {left:.2f} levels")


def _time_lora(context: Context, client: Client, plain: np.ndarray) -> np.ndarray:
    earlier = client.fallbacks()
    timing = context.new_timing("Impasto, with a request's LoRA")
    generate = partial(client.generate, lora={"path": str(context.scratch / LORA_FILE)})
    timer = Timer(generate, context.workload, timing, context.save)
    timing.ready_seconds = timer.warm_up()  # which reads the adapter
    picture = timer.at_seen_length()
    timing.psnr = psnr(picture, plain)
    timer.with_few_steps()
    timing.fallbacks = dict(client.fallbacks() - earlier)
    return picture


def _sleep_and_wake(context: Context, client: Client) -> None:
    awake = _free_on_card()
    to_sleep = _seconds_to_post(client, "/v1/omni/sleep")
    freed = _free_on_card() - awake
    to_wake = _seconds_to_post(client, "/v1/omni/wakeup")
    weights = 0 if context.machine.is_rehearsal else context.subject.weight_bytes
    context.check(
        freed >= _LEAST_FREED * weights,
        f"Sleep takes {to_sleep:.1f} s and waking {to_wake:.1f} s."
        f" It frees {freed / 2**30:.1f} GiB on the card, where the weights take {weights / 2**30:.1f}",
    )


def _free_on_card() -> int:
    """In bytes, by the driver's count, which covers every process."""
    return torch.cuda.mem_get_info(0)[0] if torch.cuda.is_available() else 0


def _seconds_to_post(client: Client, path: str) -> float:
    started = time.perf_counter()
    client.post(path, {})
    return time.perf_counter() - started
