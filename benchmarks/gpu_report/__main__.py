"""Checks and times Impasto on this machine's GPUs, and writes one page: `make gpu-report ARGS="..."`."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report import ROOT
from benchmarks.gpu_report.context import SURVEY_FILE
from benchmarks.gpu_report.page import write_page
from benchmarks.gpu_report.plan import PART_LIMIT, PARTS, RUN_LIMIT, TOTAL_LIMIT
from benchmarks.gpu_report.processes import run_limited
from benchmarks.gpu_report.results import Survey
from benchmarks.gpu_report.supervisor import Supervisor

_REHEARSAL_PATIENCE = 4  # a few cores compile slowly, and all the ranks share them
_CANNOT_START = 2  # an exit status


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all that there are cards for)")
    add("--output", type=Path, metavar="FOLDER", help="default: out/gpu-report, or out/gpu-rehearsal")
    add("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    add("--patience", type=float, metavar="FACTOR", help="multiplies every time limit, for a slower card")
    add("--commit", help="the commit to name, in a copy that git does not know")
    add("--page-only", action="store_true", help="run nothing, and write the page from the saved results")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if args.patience is None:
        args.patience = _REHEARSAL_PATIENCE if args.rehearse else 1
    if not args.patience > 0:
        parser.error("--patience must be a positive number")
    args.output = (args.output or ROOT / "out" / ("gpu-rehearsal" if args.rehearse else "gpu-report")).resolve()
    if args.page_only and not any(args.output.glob("*.json")):
        parser.error(f"there are no results in {args.output}")
    return args


def environment_of_runs(scratch: Path, is_rehearsal: bool) -> dict[str, str]:
    """A process that is killed cannot remove its temporary files, so all of them go into the scratch folder."""
    own = {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    no_cards = {"CUDA_VISIBLE_DEVICES": ""} if is_rehearsal else {}
    # Where the workers keep theirs. torch's default is a temporary folder, and diffusers would compile every time.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "impasto" / "compiled"
    return {"TORCHINDUCTOR_CACHE_DIR": str(cache), **os.environ, **own, **no_cards}


def take_survey(args: argparse.Namespace, scratch: Path, environment: dict[str, str]) -> Survey:
    """Exits with the reason if there is no GPU, or the checkpoints cannot be written."""
    command = [sys.executable, "-m", "benchmarks.gpu_report.survey", str(scratch), *(args.parts or PARTS)]
    command += ["--rehearse"] if args.rehearse else []
    command += [f"--commit={args.commit}"] if args.commit else []
    log = scratch / "survey.log"
    status = run_limited(command, log, RUN_LIMIT * args.patience, environment)
    if status != 0:
        print(log.read_text(errors="replace").strip(), file=sys.stderr)
        print(
            "Nothing was run" + (": looking at the machine took too long." if status is None else "."), file=sys.stderr
        )
        sys.exit(_CANNOT_START)
    return Survey.load(scratch / SURVEY_FILE)


def run_parts(args: argparse.Namespace, scratch: Path) -> list[str]:
    """Returns the names of the parts that did not pass."""
    began = time.monotonic()
    environment = environment_of_runs(scratch, args.rehearse)
    survey = take_survey(args, scratch, environment)
    possible = [name for name, part in PARTS.items() if args.rehearse or part.cards <= survey.machine.cards]
    parts = [PARTS[name] for name in dict.fromkeys(args.parts or possible)]
    print(f"On {survey.machine.card}: {', '.join(part.name for part in parts)}", flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    supervisor = Supervisor(args.output, scratch, survey, environment, RUN_LIMIT * args.patience)
    part_limit = PART_LIMIT * args.patience
    left_for_one_card = TOTAL_LIMIT * args.patience
    failed = []
    for part in parts:
        limit = min(part_limit, left_for_one_card) if part.cards == 1 else part_limit
        surveying = time.monotonic() - began  # which counts against the first part
        if not supervisor.run_part(part, limit - surveying).has_passed:
            failed.append(part.name)
        if part.cards == 1:
            left_for_one_card -= time.monotonic() - began
        began = time.monotonic()
    return failed


def main() -> None:
    args = parse_arguments()
    if args.page_only:
        print(write_page(args.output))
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # as exceptions, which end the runs' processes
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
            failed = run_parts(args, Path(scratch))
    finally:
        if args.output.is_dir():
            print(f"The page is {write_page(args.output)}")
    if failed:
        sys.exit(f"Did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
