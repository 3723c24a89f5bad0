"""The real command, in a process of its own."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil

from tests.support.fork_server import FORK_SERVER

COMMAND = [sys.executable, "-m", "impasto"]


def impasto(*words, env=None, **options):
    environment = os.environ | (env or {})
    command = FORK_SERVER.wrap([*COMMAND, *map(str, words)])
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def wait_until(condition, seconds=180):
    """The limit only guards against a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def wait_until_idle(*processes):
    """Fails unless a whole second passes in which none of them computes."""

    def seconds_used():
        return [sum(process.cpu_times()[:2]) for process in processes]

    def is_idle():
        before = seconds_used()
        time.sleep(1)
        return all(now - then <= 0.03 for now, then in zip(seconds_used(), before, strict=True))

    wait_until(is_idle, 60)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def suspended(processes):
    for process in processes:
        process.suspend()
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def read_answer(client):
    """From a socket: the status, the headers and the JSON body."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read())


class Server:
    """`impasto serve`. Under pytest its workers are forked (see fork_server.py), unless it is `cold`.

    Its output is added to the file `log`, or else to one that goes with it. A `patient` one waits longer for its
    workers' probes than the default.
    """

    def __init__(
        self,
        *words,
        env=None,
        cores=None,
        wait=True,
        key=None,
        cwd=None,
        command=COMMAND,
        cold=False,
        log=None,
        patient=True,
    ):
        command = command if cold else FORK_SERVER.wrap(command)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        flags = ["--port", str(self.port), *(["--api-key", key] if key else [])]
        if patient and not any(str(word).startswith("--probe-timeout") for word in words):
            flags = ["--probe-timeout=300", *flags]  # so that `paused` may last as long as a slow machine needs
        self.model = words[0] if words else "demo"
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = log or Path(self._folder.name) / "log"
        with self._log.open("a") as output:
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, words), *flags],
                cwd=cwd,
                stdout=output,
                stderr=output,
                env=os.environ | (env or {}),
                preexec_fn=None if cores is None else lambda: os.sched_setaffinity(0, cores),
            )
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, keepalive_expiry=1)  # well before the server closes an idle one
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=300, limits=limits)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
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
            self.process.wait(120)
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
        cold = [child for child in children if "impasto.worker" in child.cmdline()]
        return sorted(cold + FORK_SERVER.workers_of(self.process.pid), key=lambda worker: worker.pid)

    def memory(self, name):
        """Of the front process, in bytes, on Linux: "VmRSS" is what it holds now, and "VmHWM" its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition(f"{name}:")[2].split()[0])

    def reset_peak_memory(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def generate(self, **body):
        return self.http.post("/v1/images/generations", json=body)

    def head(self, path, length, **headers):
        """Of a POST, for clients that misbehave. With no length, the body is chunked."""
        framing = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        fields = {"Host": "test", "Content-Type": "application/json"} | framing | self.headers | headers
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        return "\r\n".join([*lines, "", ""]).encode()

    def connect(self, data=b""):
        client = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        client.sendall(data)
        return client

    def begin(self, path="/v1/images/generations", **body):
        """A socket with a whole request sent."""
        content = json.dumps(body).encode()
        return self.connect(self.head(path, len(content)) + content)

    def begin_upload(self, length, path="/v1/images/generations"):
        """A socket whose request has been admitted, with none of its body sent."""
        client = self.connect(self.head(path, length, Expect="100-continue"))
        assert client.recv(4096).startswith(b"HTTP/1.1 100")
        return client

    def readiness(self):
        return self.http.get("/health/ready").json()

    def open_requests(self):
        """In the engine."""
        readiness = self.readiness()
        return readiness["waiting"] + readiness["running"]

    def wait_for_replicas(self, count):
        wait_until(
            lambda: [each["state"] for each in self.readiness()["replicas"]] == ["ready"] * count or time.sleep(0.1),
            300,
        )

    def paused(self):
        """Nothing finishes meanwhile, however fast the machine is."""
        return suspended(self.workers())
