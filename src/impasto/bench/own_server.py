"""A server that lives for one measurement."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from impasto.errors import ImpastoError

_STOP_SECONDS = 30


@contextmanager
def own_server(words: Sequence[str], api_key: str) -> Iterator[str]:
    """Runs `impasto serve` on loopback, and gives its address once all its workers are ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="impasto-sweep-") as folder, (log := Path(folder, "log")).open("w") as out:
        # A store of its own, or it would take up the user's unfinished video jobs.
        private = [f"--port={port}", f"--video-store={folder}/videos"]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "impasto", "serve", *words, *private],
            env=os.environ | {"IMPASTO_API_KEY": api_key},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
        )
        try:
            while not _is_ready(address):
                if process.poll() is not None:
                    raise ImpastoError(f"the server did not start: {_last_words(log)}")
                time.sleep(0.25)
            yield address
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            process.wait()


def _is_ready(address: str) -> bool:
    """The status is 200 as soon as each stage has one worker, which would measure fewer than were asked for."""
    try:
        response = httpx.get(f"{address}/health/ready", trust_env=False)
    except httpx.TransportError:
        return False
    if response.status_code != 200:
        return False
    health = response.json()
    states = {f"replica {each['index']}": each["state"] for each in health["replicas"]}
    states |= {f"the pool's worker on device {each['device']}": each["state"] for each in health["pool_workers"]}
    if down := [name for name, state in states.items() if state == "down"]:
        raise ImpastoError(f"{down[0]} did not start")
    return all(state == "ready" for state in states.values())


def _last_words(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("impasto: ")
