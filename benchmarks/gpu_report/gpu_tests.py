"""Runs the tests that are marked `gpu`, and keeps count as they end."""

import os
import re
import subprocess
import sys
from collections import Counter

from benchmarks.gpu_report import ROOT
from benchmarks.gpu_report.context import Context
from benchmarks.gpu_report.results import Check

_VERDICT = re.compile(r"\[gw\d+\] \[ *\d+%\] (PASSED|FAILED|ERROR|SKIPPED) (.+)")
_MOST_PROCESSES = 8  # each holds a context on the card
# The matrix of every family under every layout takes far longer than a part may.
_OVER_NCCL = "(nccl or pools) and (not test_every_layout or flux1)"


def run_tests(context: Context) -> None:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "--continue-on-collection-errors"]
    command += [*_selection(context), *_files_with_gpu_tests()]
    print(*command)
    tally = Check(has_passed=False, finding="No test has ended")
    context.outcome.checks.append(tally)
    verdicts: Counter[str] = Counter()
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    with subprocess.Popen(command, cwd=ROOT, env=_environment(context), **pipes) as pytest:
        for line in pytest.stdout:
            print(line, end="")
            if found := _VERDICT.match(line):
                verdict = found[1].lower()
                verdicts[verdict] += 1
                tally.has_passed = verdicts.keys() <= {"passed", "skipped"}
                tally.finding = "Tests: " + ", ".join(f"{count} {each}" for each, count in verdicts.items())
                if verdict in ("failed", "error"):
                    context.check(False, f"`{found[2].strip()}`")
                context.save()
    if pytest.returncode and tally.has_passed:  # as when a file cannot be imported
        context.check(False, f"pytest ended with status {pytest.returncode}")


def _files_with_gpu_tests() -> list[str]:
    """Collecting the others would take time, and packages that only they need."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if re.search(r"mark\.gpu\(", file.read_text())]


def _selection(context: Context) -> list[str]:
    """A rehearsal collects the same files, and runs the CPU's twins of a few of their tests."""
    is_over_nccl = context.run.cards > 1
    if context.machine.is_rehearsal:
        twins = "test_every_weight_leaves and hsdp" if is_over_nccl else "test_the_blocks_shrink"
        return ["-n", "1", "-m", "not gpu and not slow", "-k", twins]
    if is_over_nccl:
        return ["-n", "1", "-m", "gpu", "-k", _OVER_NCCL]
    processes = min(_MOST_PROCESSES, max(1, (os.cpu_count() or 1) // 2))
    return ["-n", str(processes), "--dist=worksteal", "-m", "gpu"]


def _environment(context: Context) -> dict[str, str]:
    """The tests for one card see only the first, which leaves out those that need more."""
    if context.run.cards > 1:
        return dict(os.environ)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return os.environ | {"CUDA_VISIBLE_DEVICES": first}
