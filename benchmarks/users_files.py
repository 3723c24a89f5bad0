"""Z-Image-Turbo at full size from a ComfyUI scaled-fp8 file, against stock: `python -m benchmarks.users_files FOLDER`.

It writes 14 GB of random weights to FOLDER, unless they are there from an earlier run.
"""

import argparse
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.random_z_image import write_z_image
from benchmarks.widened_stock import stock_pictures
from impasto.bench.check import psnr
from tests.support.server import Server
from tests.support.stock import decode_picture, levels_apart

# They share a seed, so what differs between their pictures is the prompts' doing.
PROMPTS, SEED = ["a red fox in deep snow", "a lighthouse on a cliff at dawn"], 1
SIDE, STEPS = 256, 8


@dataclass
class Peak:
    """In bytes, summed over a process tree. Resident memory includes the mapped files' pages, which can be dropped."""

    resident: int = 0
    own: int = 0


@contextmanager
def watched(pid: int) -> Iterator[Peak]:
    peak, done, root = Peak(), threading.Event(), psutil.Process(pid)

    def watch() -> None:
        while not done.wait(0.2):
            with suppress(psutil.NoSuchProcess):
                usage = [process.memory_info() for process in (root, *root.children(recursive=True))]
                peak.resident = max(peak.resident, sum(each.rss for each in usage))
                peak.own = max(peak.own, sum(each.rss - each.shared for each in usage))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def generate(server: Server, prompt: str) -> tuple[np.ndarray, float]:
    """The picture, and its seconds. Steps and guidance are left to the server."""
    started = time.perf_counter()
    answer = server.openai.images.generate(
        prompt=prompt, size=f"{SIDE}x{SIDE}", extra_body={"seed": SEED}, timeout=None
    )
    return decode_picture(answer.data[0].b64_json), time.perf_counter() - started


def check_account(log: str, metrics: str) -> None:
    """The server's own word that it compiled, and that each request took 8 steps without guidance."""
    steps_taken = re.search(r"^impasto:batch_size_sum\S* (\S+)$", metrics, re.MULTILINE)
    claims = {
        "compiled": re.search(r"is ready on .* compiled", log),
        "unguided": re.search(r"Defaults: .*\bguidance_scale=0\.0\b", log),
        f"{STEPS} steps for each request": log.count(f"(1 of {SIDE}x{SIDE}, {STEPS} steps) took") == len(PROMPTS),
        "as many steps taken": steps_taken and float(steps_taken[1]) == STEPS * len(PROMPTS),
    }
    if unmet := [claim for claim, is_met in claims.items() if not is_met]:
        raise SystemExit(f"The server's log and metrics do not show: {', '.join(unmet)}")


def serve(folder: Path, file: Path) -> list[np.ndarray]:
    """Prints the server's log and its figures, and returns its pictures."""
    started = time.perf_counter()
    with (
        Server(folder, "--transformer-weights-path", file, wait=False, cold=True) as server,
        watched(server.process.pid) as peak,
        ThreadPoolExecutor(len(PROMPTS)) as clients,
    ):
        while server.health() != 200:
            time.sleep(0.5)
        ready = time.perf_counter() - started
        print(f"Ready after {ready:.0f} s", flush=True)
        try:
            pictures, seconds = zip(*clients.map(partial(generate, server), PROMPTS), strict=True)
            metrics = server.http.get("/metrics").text
        finally:
            print(log := server.log, flush=True)
    size = sum(path.stat().st_size for path in (file, *folder.rglob("*.safetensors")))
    print(f"Two requests at once, {SIDE}x{SIDE}: {seconds[0]:.1f} s and {seconds[1]:.1f} s")
    print(f"Files: {size / 1e9:.2f} GB, of which the transformer {file.stat().st_size / 1e9:.2f} GB")
    for name, held in (("with mapped files", peak.resident), ("without them", peak.own)):
        print(f"Peak memory {name}: {held / 1e9:.2f} GB, {held / size:.2f}x the files")
    print(f"One prompt against the other: {distance(*pictures)}", flush=True)
    check_account(log, metrics)
    print(f"Each took {STEPS} unguided steps", flush=True)
    return list(pictures)


def distance(picture: np.ndarray, reference: np.ndarray) -> str:
    return f"at most {levels_apart(picture, reference)} levels apart, PSNR {psnr(picture, reference):.1f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="a rehearsal with this many layers, at the released widths")
    parser.add_argument("--compare", type=int, choices=(0, 1, 2), default=2, help="how many requests stock repeats")
    args = parser.parse_args()
    if args.layers is not None and not 1 <= args.layers <= 30:
        parser.error("--layers must be from 1 to 30")
    started = time.perf_counter()
    folder, file = write_z_image(args.folder.absolute(), args.layers)
    print(f"The files were ready after {time.perf_counter() - started:.0f} s", flush=True)
    pictures = serve(folder, file)
    if prompts := PROMPTS[: args.compare]:
        references = stock_pictures(folder, file, prompts, SEED, height=SIDE, width=SIDE, num_inference_steps=STEPS)
        for prompt, picture, reference in zip(prompts, pictures, references, strict=False):
            print(f"Against stock in float32, {prompt!r}: {distance(picture, reference)}")
            print(f"  (the levels of stock's picture have a standard deviation of {reference.std():.0f})")


if __name__ == "__main__":
    main()
