"""put load on any compatible server, and report throughput and latency"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto.cli.help_page import section
from impasto.errors import ConfigError

USAGE = "[flags]"
EXAMPLES = {
    "32 requests at once, to a server on this machine": "impasto bench --port 8000 --num-prompts 32",
    "One request every two seconds on average; how many are answered within ten?": (
        "impasto bench --port 8000 --num-prompts 200 --request-rate 0.5 --deadline 10"
    ),
}
REQUEST_TIMEOUT = 900.0  # seconds


def _positive(kind: type) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not (number := kind(text)) > 0:
            raise ValueError
        return number

    positive.__name__ = f"positive {kind.__name__}"  # argparse names it in its error
    return positive


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds (got {text!r:.60})")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`impasto bench sweep` starts its own servers, and compares replica counts or layouts."
    add = parser.add_argument_group("the server").add_argument
    add("--base-url", metavar="URL", help="its address, in place of --host and --port")
    add("--host", default="localhost", help="its host (default: %(default)s)")
    add("--port", type=int, default=8091, help="its port (default: %(default)s, as in vLLM-Omni's benchmark)")
    add("--model", default="default", help="the model to ask for; by default the first that the server lists")
    add_load_arguments(parser)
    section(parser, "output").add_argument("--save-dir", type=Path, metavar="FOLDER", help="keep the pictures here")


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that describe a load, which a sweep takes too."""
    count: dict[str, Any] = dict(type=_positive(int), metavar="N")
    amount = _positive(float)
    add = section(parser, "the requests").add_argument
    add("--num-prompts", **count, default=10, help="how many requests to send (default: %(default)s)")
    for name in ("--width", "--height"):
        add(name, **count, help="in pixels (default: the model's)")
    add("--num-frames", **count, help="the length of a clip (default: the model's)")
    add("--fps", **count, help="a clip's frames a second (default: the model's)")
    add("--num-inference-steps", **count, default=50, help="denoising steps (default: %(default)s)")
    add(
        "--task",
        default="t2i",
        choices=["t2i", "t2v", "i2v", "ti2v", "i2i", "ti2i", "it2i"],
        help="from text (t) or an image (i), to an image or a video (v) (default: %(default)s)",
    )
    add("--endpoint", "--backend", help="a route, or vllm-omni (chat) or openai (generations); by default the task's")
    add("--api-key", default=os.environ.get("IMPASTO_API_KEY"), metavar="KEY", help="the key (or IMPASTO_API_KEY)")
    add(
        "--dataset",
        default="random",
        choices=["random", "vbench", "custom", "trace"],
        help="made-up prompts, or those of --dataset-path; a trace says when to send each (default: %(default)s)",
    )
    add("--dataset-path", type=Path, metavar="FILE", help="one prompt or one JSON object a line")
    add("--seed", type=int, help="the seed of every request, and of the made-up prompts")
    add("--enable-negative-prompt", action="store_true", help="send a negative prompt too")
    add("--random-request-config", metavar="JSON", help="a mix: a list of {width, height, num_inference_steps, weight}")
    add("--num-input-images", **count, default=1, help="pictures in each edit (default: %(default)s)")
    add("--bot-task", default="think", help="HunyuanImage's bot_task, which edits carry (default: %(default)s)")

    add = section(parser, "the load").add_argument
    add(
        "--request-rate",
        type=amount,
        default=float("inf"),
        metavar="RATE",
        help="requests a second, at random (Poisson) times (default: inf, which is all at once)",
    )
    add("--max-concurrency", **count, help="most requests open at one time; by default there is no limit")
    add("--warmup-requests", type=int, metavar="N", default=1, help="sent first, and not counted (default: 1)")
    add("--warmup-num-inference-steps", **count, default=2, help="the steps of those (default: %(default)s)")
    add("--warmup-concurrency", **count, default=1, help="how many of those go at once (default: %(default)s)")
    add(
        "--deadline", type=_seconds, metavar="SECONDS", help="give requests this deadline, and count those that meet it"
    )
    add("--slo", action="store_true", help="count the requests that meet a deadline scaled from the warm-up")
    add(
        "--slo-scale",
        type=amount,
        default=3.0,
        metavar="FACTOR",
        help="that deadline, in times a request's time alone (default: %(default)s)",
    )
    add(
        "--send-urgency",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="pass deadlines and priorities to the server; one that schedules by fifo refuses them",
    )
    add(
        "--video-job-timeout",
        type=amount,
        default=REQUEST_TIMEOUT,
        metavar="SECONDS",
        help="the longest that any one request may take (default: %(default)s)",
    )

    add = section(parser, "output").add_argument
    add("--output-file", type=Path, metavar="FILE", help="write the figures as JSON")
    add("--disable-tqdm", action="store_true", help="show no progress bar")
    add("--return-stage-metrics", action="store_true", help="ask a vLLM-Omni server for the time of each stage")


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
