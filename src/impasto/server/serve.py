"""Runs the server until it is told to stop, or until its model turns out not to load."""

import logging
import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import uvicorn

from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, UnavailableError
from impasto.server.app import build_app
from impasto.server.job_store import JobStore
from impasto.server.service import Service
from impasto.server.video_jobs import VideoJobs

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """SIGTERM lets open requests finish. Ctrl-C answers them with an error at once."""

    def __init__(self, service: Service) -> None:
        super().__init__(uvicorn.Config(build_app(service), log_config=None, timeout_keep_alive=75))
        self._engine = service.engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT:
            threading.Thread(target=self._engine.close).start()  # not here: this thread may hold the engine's lock


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    names: list[str] | None
    allowed_hosts: list[str]
    video_store: Path
    video_ttl: float


def serve(config: EngineConfig, options: ServerOptions) -> None:
    host, names = options.host, options.names or [config.model]
    with _bind(host, options.port) as listener, closing(Engine(config)) as engine:
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        jobs = None
        if engine.makes_video:
            folder = Path(config.model).expanduser()
            store = JobStore(options.video_store, str(folder.resolve()) if folder.is_dir() else config.model, address)
            jobs = VideoJobs(engine, store, names[0], options.video_ttl)
        service = Service(engine, names, frozenset(each.lower() for each in options.allowed_hosts), jobs)
        server = _Server(service)
        defaults = engine.intake.defaults.model_dump(exclude={"prompt"}, exclude_none=True)
        logger.info(
            "Loading %s (%s) with %s", config.model, engine.model.family.name, config.parallel_config.describe()
        )
        logger.info("Defaults: %s", ", ".join(f"{name}={value!r}" for name, value in defaults.items()))

        def announce(started: Future[None]) -> None:
            if started.exception():
                server.should_exit = True
            else:
                logger.info("Serving %s at http://%s", names[0], address)

        engine.started.add_done_callback(announce)
        server.run([listener])
        if engine.started.done():
            with suppress(UnavailableError):  # stopped by the user while it loaded
                engine.started.result()


def _bind(host: str, port: int) -> socket.socket:
    """Before anything slow, so that a port in use is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
