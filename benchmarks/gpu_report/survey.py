"""The first process of a report: it looks at the machine, and writes what the chosen parts need."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.gpu_report.context import LORA_FILE, SURVEY_FILE
from benchmarks.gpu_report.machine import describe_machine, driver_version
from benchmarks.gpu_report.plan import PARTS
from benchmarks.gpu_report.results import Survey


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--commit")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no GPU that it can use (NVIDIA driver: {driver_version()})."
            " --rehearse runs every part on the CPU, at small sizes."
        )
    from benchmarks.gpu_report.subjects import write_lora, write_subject  # slow, and of no use without a card

    machine = describe_machine(args.rehearse, args.commit)
    parts = [PARTS[name] for name in args.parts]
    families = {part.family for part in parts if part.family}
    subjects = {family: write_subject(family, args.scratch, args.rehearse, machine.dtype) for family in families}
    for part in parts:
        if any(run.kind == "lora-and-sleep" for run in part.runs):
            write_lora(subjects[part.family].folder, args.scratch / LORA_FILE)
    Survey(machine=machine, subjects=subjects).save(args.scratch / SURVEY_FILE)


if __name__ == "__main__":
    main()
