"""Runs the server until it is told to stop, or until its model turns out not to load."""

import logging
import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from types import FrameType

import uvicorn

from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, UnavailableError
from impasto.server.app import build_app
from impasto.server.service import Service

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """SIGTERM lets open requests finish. Ctrl-C answers them with an error at once."""

    def __init__(self, service: Service) -> None:
        super().__init__(uvicorn.Config(build_app(service), log_config=None, lifespan="off", timeout_keep_alive=75))
        self._engine = service.engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT:
            threading.Thread(target=self._engine.close).start()  # not here: this thread may hold the engine's lock


def serve(config: EngineConfig, host: str, port: int, names: list[str] | None) -> None:
    with _bind(host, port) as listener, closing(Engine(config)) as engine:
        service = Service(engine, names or [config.model])
        server = _Server(service)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        defaults = engine.intake.defaults.model_dump(exclude={"prompt"}, exclude_none=True)
        logger.info(
            "Loading %s (%s) with %s", config.model, engine.model.family.name, config.parallel_config.describe()
        )
        logger.info("Defaults: %s", ", ".join(f"{name}={value!r}" for name, value in defaults.items()))

        def announce(started: Future[None]) -> None:
            if started.exception():
                server.should_exit = True
            else:
                logger.info("Serving %s at %s", service.names[0], url)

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
