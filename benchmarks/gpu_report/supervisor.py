"""Runs a part's processes one after the other, each within its limit, and records how they ended."""

import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu_report.page import write_page
from benchmarks.gpu_report.plan import Part
from benchmarks.gpu_report.processes import run_limited
from benchmarks.gpu_report.results import Outcome, Record, Survey, log_path, record_path

_OUT_OF_MEMORY = re.compile(r"CUDA out of memory|CUDA error: out of memory|OutOfMemoryError")
_TAIL_LINES = 25
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Supervisor:
    output: Path
    scratch: Path
    survey: Survey
    environment: Mapping[str, str]
    run_limit: float  # seconds, for a run that others wait for
    program: tuple[str, ...] = (sys.executable, "-m", "benchmarks.gpu_report.run")

    def run_part(self, part: Part, seconds: float) -> Record:
        """Replaces the part's record and log. A run that fails does not stop the later ones."""
        deadline = time.monotonic() + seconds
        machine = self.survey.machine
        record = Record(
            part=part.name,
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            machine=machine,
            subject=self.survey.subjects.get(part.family),
            outcomes=[Outcome(name=run.name) for run in part.runs],
        )
        log_path(self.output, part.name).write_text("")
        for index, run in enumerate(part.runs):
            left = deadline - time.monotonic()
            if part.cards > machine.cards and not machine.is_rehearsal:
                record.outcomes[index].reason = f"The part needs {part.cards} cards, and torch sees {machine.cards}"
            elif left <= 0:
                record.outcomes[index].reason = "No time was left"
            else:
                is_last = index == len(part.runs) - 1
                record = self._run(record, index, left if is_last else min(left, self.run_limit))
            self._publish(record)
            outcome = record.outcomes[index]
            print(f"{part.name}: {run.name}: {outcome.state} ({outcome.seconds:.0f} s). {outcome.reason}", flush=True)
        return record

    def _run(self, record: Record, index: int, seconds: float) -> Record:
        """The record, with what the run's process has added to it."""
        record.outcomes[index].state = "unfinished"  # which stands if the report itself is killed
        self._publish(record)
        log = log_path(self.output, record.part)
        with log.open("a") as file:
            print(f"\n=== {record.outcomes[index].name} ===", file=file)
        earlier_bytes = log.stat().st_size
        command = [*self.program, str(self.output), str(self.scratch), record.part, str(index)]
        started = time.monotonic()
        status = run_limited(command, log, seconds, self.environment)
        record = Record.load(record_path(self.output, record.part))
        outcome = record.outcomes[index]
        outcome.seconds = time.monotonic() - started
        self._judge(outcome, status, seconds, log.read_bytes()[earlier_bytes:].decode(errors="replace"))
        return record

    def _judge(self, outcome: Outcome, status: int | None, limit: float, log: str) -> None:
        failed = [check.finding for check in outcome.checks if not check.has_passed]
        if status == 0 and not failed:
            outcome.state = "passed"
            return
        outcome.log_tail = "\n".join(line[:_LONGEST_LINE] for line in log.strip().splitlines()[-_TAIL_LINES:])
        if status != 0 and _OUT_OF_MEMORY.search(log):
            outcome.state = "did not fit"
            outcome.reason = f"The card's {self.survey.machine.memory_gib:.0f} GiB of memory ran out"
        elif status is None:
            outcome.state = "timed out"
            outcome.reason = f"It was stopped at its limit of {limit:.0f} s"
        elif status == 0:
            outcome.state = "failed"
            outcome.reason = failed[0]
        else:
            outcome.state = "failed"
            reason = outcome.reason or f"Its process ended with status {status}"
            outcome.reason = " ".join(reason.split())[:_LONGEST_LINE]

    def _publish(self, record: Record) -> None:
        record.save(record_path(self.output, record.part))
        write_page(self.output)
