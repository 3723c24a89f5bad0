"""The real command, in a process of its own."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

COMMAND = [sys.executable, "-m", "impasto"]


def impasto(*words, env=None, **options):
    environment = os.environ | (env or {})
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, env=environment, **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, *words, env=None, cores=None, wait=True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model = words[0] if words else "demo"
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *map(str, words), "--port", str(self.port)],
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                preexec_fn=None if cores is None else lambda: os.sched_setaffinity(0, cores),
            )
        self.http = httpx.Client(base_url=self.url, timeout=300, limits=httpx.Limits(max_connections=None))
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._wait = wait

    def __enter__(self):
        try:
            if self._wait:
                self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self.http.close()
            self.openai.close()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def health(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def wait_until_healthy(self):
        wait_until(lambda: self.health() == 200 or time.sleep(0.2), 500)

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return sorted((child for child in children if "impasto.worker" in child.cmdline()), key=lambda child: child.pid)

    def generate(self, **body):
        return self.http.post("/v1/images/generations", json=body)
