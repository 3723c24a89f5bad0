"""put load on any compatible server, and report throughput and latency"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from impasto.errors import ConfigError


def _positive(kind: type) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not (number := kind(text)) > 0:
            raise ValueError
        return number

    positive.__name__ = f"positive {kind.__name__}"  # argparse names it in its error
    return positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`impasto bench sweep` starts its own servers, and compares replica counts or layouts."
    add = parser.add_argument_group("target").add_argument
    add("--base-url", help="in place of --host and --port")
    add("--host", default="localhost")
    add("--port", type=int, default=8091, help="(default: %(default)s, as in vLLM-Omni's benchmark)")
    add("--model", default="default", help="by default, the first that the server lists")
    add("--save-dir", type=Path, help="keep the pictures")
    add_load_arguments(parser)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that describe a load, which a sweep takes too."""
    count = _positive(int)
    amount = _positive(float)
    add = parser.add_argument_group("workload").add_argument
    add("--endpoint", "--backend", help="a route, or vllm-omni (chat) or openai (generations); by default the task's")
    add("--api-key", default=os.environ.get("IMPASTO_API_KEY"), metavar="KEY", help="(or IMPASTO_API_KEY)")
    add("--task", default="t2i", choices=["t2i", "t2v", "i2v", "ti2v", "i2i", "ti2i", "it2i"])
    add("--dataset", default="random", choices=["random", "vbench", "custom", "trace"])
    add("--dataset-path", type=Path, help="one prompt or one JSON object a line; for every dataset but random")
    add("--num-prompts", type=count, default=10)
    for name in ("--width", "--height", "--num-frames", "--fps"):
        add(name, type=count)
    add("--num-inference-steps", type=count, default=50)
    add("--seed", type=int)
    add("--enable-negative-prompt", action="store_true")
    add("--random-request-config", metavar="JSON", help="a list of {width, height, num_inference_steps, weight}")
    add("--num-input-images", type=count, default=1)
    add("--bot-task", default="think", help="sent with edits")

    add = parser.add_argument_group("load").add_argument
    add("--request-rate", type=amount, default=float("inf"), help="a second, in a Poisson stream; inf is all at once")
    add("--max-concurrency", type=count, help="by default there is no limit")
    add("--warmup-requests", type=int, default=1)
    add("--warmup-num-inference-steps", type=count, default=2)
    add("--warmup-concurrency", type=count, default=1)
    add("--slo", action="store_true", help="count the requests that meet a deadline scaled from the warm-up")
    add("--slo-scale", type=amount, default=3.0)
    add(
        "--send-urgency",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="pass a dataset's slo_ms and priority to the server; one that schedules by fifo refuses them",
    )
    add("--video-job-timeout", type=amount, default=900.0, help="seconds that any one request may take")

    add = parser.add_argument_group("output").add_argument
    add("--output-file", type=Path, help="write the figures as JSON")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--return-stage-metrics", action="store_true")


def check_writable(path: Path | None) -> None:
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ConfigError(f"cannot write {str(path)!r}")


def run(args: argparse.Namespace) -> None:
    import asyncio

    from impasto.bench.load import run_benchmark

    check_writable(args.output_file)
    figures, errors = asyncio.run(run_benchmark(args))
    for name, value in figures.items():
        if not isinstance(value, dict):
            print(f"{name:<24}{value:.4f}" if isinstance(value, float) else f"{name:<24}{value}")
    if args.output_file:
        args.output_file.write_text(json.dumps(figures, indent=2) + "\n")
    if errors:
        sys.exit(f"impasto: {len(errors)} requests failed; the first: {errors[0]}")
