"""The peak memory of `impasto batch` by the rows in its file: in a first run, and in one that finds them all done.

python -m benchmarks.batch_memory [--rows 1000 10000]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Small pictures, so that the rows' own cost is not lost beside them.
FLAGS = ["--size=16x16", "--steps=1", "--cfg-scale=1", "--enforce-eager"]


def peak_megabytes(pid: int) -> float:
    """Linux's high-water mark of a process's resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(source: Path, out: Path) -> tuple[float, float, float]:
    """The peaks of the command and of its largest worker, and the seconds."""
    began = time.monotonic()
    command = [sys.executable, "-m", "impasto", "batch", "demo", str(source), "-o", str(out), *FLAGS]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    front = worker = 0.0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # it has just ended
            front = max(front, peak_megabytes(process.pid))
            worker = max([worker, *(peak_megabytes(child.pid) for child in process.children())])
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"the batch ended with status {process.returncode}")
    return front, worker, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    print("| Rows | Run | Command, MiB | Worker, MiB | Seconds |\n|--:|---|--:|--:|--:|")
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "rows.csv"
            rows = (f"item-{index},a red circle number {index} on a white background\n" for index in range(count))
            source.write_text("id,prompt\n" + "".join(rows))
            for run in ("First", "Nothing missing"):
                front, worker, seconds = measure(source, Path(folder) / "out")
                print(f"| {count:,} | {run} | {front:.1f} | {worker:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
