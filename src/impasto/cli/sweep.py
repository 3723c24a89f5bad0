"""start a server for each replica count or layout, and compare their throughput and latency"""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from impasto.cli.bench import add_load_arguments, check_writable
from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.cli.layout_words import PLAIN, read_layout
from impasto.cli.model_flags import add_model_flags, given_model
from impasto.errors import ConfigError

USAGE = "[MODEL] [flags]"
EXAMPLES = {
    "One, two and four copies of the model": "impasto bench sweep Qwen/Qwen-Image --replicas 1,2,4",
    "Two ways to use four GPUs; `impasto plan` prints such a command": (
        "impasto bench sweep Qwen/Qwen-Image --layout num-replicas=4 --layout usp=2,tp=2"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--replicas", metavar="1,2,4", help="the numbers of copies of the model to try")
    add(
        "--layout",
        action="append",
        metavar="FLAG=VALUE,...",
        help="a way to run the model, as flags from below without their dashes, such as usp=2,use-hsdp or"
        f" num-replicas=6,encoder-devices=6,7; {PLAIN} is none; repeat for more",
    )
    add("--plot", type=Path, default="sweep.png", metavar="FILE", help="a PNG, SVG or PDF chart (default: %(default)s)")
    add_load_arguments(parser)
    add_model_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    from impasto.bench import sweep, sweep_report
    from impasto.bench.load import plan_load

    points = [sweep.plan_point(layout, settings) for layout, settings in _grid(args)]
    samples, _ = plan_load(args)
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .svg or .pdf (got {str(args.plot)!r})")
    check_writable(args.plot)
    check_writable(args.output_file)
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwinds, so that the server stops too
        signal.signal(stop, lambda number, _: sys.exit(128 + number))

    rows = []
    for number, point in enumerate(points, start=1):
        print(f"[{number}/{len(points)}] {point.name}", file=sys.stderr)
        row = sweep.measure(point, args)
        rows.append(row)
        if row["error"]:
            print(f"  {row['error']}", file=sys.stderr)
        if args.output_file:  # after each, so that an interrupted sweep keeps what it has
            args.output_file.write_text(json.dumps(rows, indent=2) + "\n")
    print(sweep_report.table(rows))
    if good := sweep_report.measured(rows):
        sweep_report.plot(rows, f"{good[0]['model']}: {len(samples)} requests, {args.task}", args.plot)
        print(f"The plot is in {args.plot}", file=sys.stderr)
    if failed := [row for row in rows if row["error"]]:
        sys.exit(f"impasto: {len(failed)} of {len(rows)} runs had failures")


def _grid(args: argparse.Namespace) -> list[tuple[str, dict[str, Any]]]:
    """The name and the settings of each run: each layout at each replica count."""
    if args.replicas is None and not args.layout:
        raise ConfigError("say what to sweep: --replicas 1,2,4, or --layout usp=2 --layout tp=2, or both")
    shared = engine_settings(args) | {"model": given_model(args)}
    layouts = [(layout, shared | read_layout(layout)) for layout in args.layout or [PLAIN]]
    if args.replicas is None:
        return layouts
    if any(settings["num_replicas"] for _, settings in layouts):
        raise ConfigError("num_replicas cannot apply beside --replicas")
    counts = args.replicas.replace(",", " ").split()
    if not counts or not all(count.isdecimal() and int(count) for count in counts):
        raise ConfigError(f"--replicas must be counts such as 1,2,4 (got {args.replicas!r:.60})")
    return [(layout, settings | {"num_replicas": count}) for layout, settings in layouts for count in counts]
