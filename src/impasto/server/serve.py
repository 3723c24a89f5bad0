"""Runs the server until it is told to stop, or until its model turns out not to load."""

import asyncio
import logging
import math
import signal
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from impasto.config.engine import EngineConfig
from impasto.delivery import Delivery
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, UnavailableError
from impasto.logs import phase_logger
from impasto.server.app import build_app
from impasto.server.customers.keys_file import KeysFile
from impasto.server.customers.metrics import CustomerMetrics
from impasto.server.directory import Directory, OneModel
from impasto.server.drain_log import DrainLog
from impasto.server.fleet.deployment import Deployment
from impasto.server.fleet.fleet import Fleet, FleetOptions
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.connection import Connection
from impasto.server.options import HttpOptions
from impasto.server.outbound.destinations import DestinationOptions, Destinations
from impasto.server.outbound.metrics import OutboundMetrics
from impasto.server.outer_layers import Layer, OuterLayers, import_middleware
from impasto.server.publisher import Publisher
from impasto.server.request_tracing import hide_secrets, is_logged
from impasto.server.site import Site, log_loading
from impasto.tracing.summary import describe_times
from impasto.tracing.trace import ON_END

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 0.5  # for clients to read their 503


@dataclass(frozen=True)
class ServerOptions:
    """The options of `impasto serve` that are not the engine's."""

    host: str
    port: int
    names: list[str] | None
    allowed_hosts: list[str]
    video_store: Path
    video_ttl: float
    api_keys: list[str] = field(repr=False)
    client_timeout: float
    shutdown_timeout: float
    http: HttpOptions
    uvicorn_log_level: str | None = None
    has_access_log: bool = True  # at uvicorn's level info
    has_stats: bool = True
    traces_endpoint: str | None = field(default=None, repr=False)
    began: float = field(default_factory=time.monotonic)  # when the command started
    unlogged_paths: Sequence[str] = ()  # in uvicorn's access log
    destinations: DestinationOptions = field(default_factory=DestinationOptions)
    delivery: Delivery = field(default_factory=Delivery)
    keys_file: Path | None = None


class _Server(uvicorn.Server):
    """A uvicorn server that drains.

    SIGTERM lets accepted work finish, and the port answers meanwhile. Ctrl-C is the same with no time allowed.
    """

    def __init__(
        self,
        models: Directory,
        options: ServerOptions,
        tls: ssl.SSLContext | None,
        middleware: Sequence[Layer],
        keys_file: KeysFile | None,
    ) -> None:
        app = build_app(models, options.api_keys, options.client_timeout, options.has_stats, keys_file)
        connection: Any = partial(Connection, client_timeout=options.client_timeout)
        config = uvicorn.Config(
            OuterLayers(app, middleware, options.http.root_path),
            http=connection,
            ws="none",
            timeout_keep_alive=75,
            log_config=None,
            log_level=options.uvicorn_log_level,
            access_log=options.has_access_log,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.access").addFilter(partial(is_logged, options.unlogged_paths))
        for name in ("uvicorn.access", "uvicorn.asgi"):
            logging.getLogger(name).addFilter(hide_secrets)
        self.config.load()
        self.config.ssl = tls
        self._models = models
        self._admission = models.admission
        self._destinations = models.publisher.destinations
        self._shutdown_timeout = options.shutdown_timeout
        self._deadline = math.inf
        self._is_signalled = False
        self.drain_log: DrainLog | None = None

    def stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._admission.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._is_signalled = True
        self.stop_within(0 if sig == signal.SIGINT else self._shutdown_timeout)

    async def on_tick(self, counter: int) -> bool:
        if self.drain_log:
            self.drain_log.progress(self._admission.count)
        elif self._is_signalled:  # not in the signal's handler, which may have interrupted another line
            self.drain_log = DrainLog(self._admission.count, self._deadline - time.monotonic())
        drained = self._admission.draining and self._admission.empty and not self._destinations.is_busy
        return await super().on_tick(counter) or drained or time.monotonic() >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.drain_log:
            self.drain_log.close(self._admission.count)
        self._admission.cancel_all()
        self._models.cancel_operations()
        threading.Thread(target=self._models.close).start()  # frees the devices while slow clients still read
        dropping = asyncio.create_task(self._drop_clients_at_deadline())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_clients_at_deadline(self) -> None:
        await asyncio.sleep(_GRACE_SECONDS)
        while time.monotonic() < self._deadline:  # which a Ctrl-C may still bring forward
            await asyncio.sleep(0.1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(served: EngineConfig | FleetOptions, options: ServerOptions) -> None:
    host = options.host
    tls = _tls(options.http)
    middleware = [import_middleware(path) for path in options.http.middleware]
    with ExitStack() as stack:
        keys = (
            stack.enter_context(KeysFile(options.keys_file, options.api_keys).watching()) if options.keys_file else None
        )
        listener = stack.enter_context(_bind(host, options.port))
        port = listener.getsockname()[1]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if options.traces_endpoint is not None:
            from impasto.tracing.spans import sending_spans

            stack.enter_context(sending_spans(options.traces_endpoint))
        destinations = stack.enter_context(closing(Destinations(options.destinations)))
        site = Site(
            address=address,
            options=options.http,
            allowed_hosts=frozenset(each.lower() for each in options.allowed_hosts),
            video_store=options.video_store,
            video_ttl=options.video_ttl,
            publisher=Publisher(options.http, destinations),
            delivery=options.delivery,
            has_customers=keys is not None,
        )
        set_up = time.monotonic()
        models: Directory
        if isinstance(served, FleetOptions):
            models = stack.enter_context(closing(Fleet(served, site)))
        else:
            models = _one_model(stack.enter_context(closing(Engine(served))), options.names or [served.model], site)
        found = time.monotonic()
        phases = {"setup": set_up - options.began, "find_model": found - set_up}
        models.registry.register(OutboundMetrics(destinations))
        if keys:
            ON_END.set(CustomerMetrics(models.registry, keys, models.admission.open_by_customer).count)
        server = _Server(models, options, tls, middleware, keys)
        if isinstance(models, OneModel):
            _log_phases("Found the model after", phases)
            log_loading(models.services[0].engine)

        def announce(started: Future[None]) -> None:
            if started.exception():
                server.stop_within(0)
                return
            _log_phases("Start-up took", phases | {"start_workers": time.monotonic() - found})
            names = ", ".join(service.names[0] for service in models.services)
            logger.info("Serving %s at %s://%s", names, "https" if tls else "http", address)

        models.started.add_done_callback(announce)
        server.run([listener])
        if models.started.done():
            with suppress(UnavailableError):  # stopped by the user while it loaded
                models.started.result()
    if server.drain_log:
        server.drain_log.stopped()


def _one_model(engine: Engine, names: list[str], site: Site) -> OneModel:
    site.check_defaults(engine)
    store = site.open_store(engine.config.model, site.address) if engine.makes_video else None
    if store is None and site.publisher.destinations.webhooks:
        logger.warning("--webhook-url is for video jobs, and %s makes pictures, so no event is sent", names[0])
    deployment = Deployment(engine) if site.has_customers else None
    return OneModel(site.service(engine, AdmissionControl(engine, site.options), names, store, deployment))


def _log_phases(event: str, phases: dict[str, float]) -> None:
    seconds = sum(phases.values())
    fields = {"seconds": seconds, "phases": phases}
    phase_logger.info("%s %.2f s: %s", event, seconds, describe_times(phases), extra={"summary": fields})


def _tls(options: HttpOptions) -> ssl.SSLContext | None:
    """The TLS context, if one is asked for. Made before anything slow, so that a wrong file is reported at once."""
    if options.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        if options.ssl_ciphers:
            context.set_ciphers(options.ssl_ciphers)
    except ssl.SSLError:
        raise ConfigError(f"ssl_ciphers selects no cipher (got {options.ssl_ciphers!r:.60})") from None
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")  # never a prompt
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(f"the TLS files must be PEM, with the certificate's own key unencrypted: {error}") from None
    return context


def _bind(host: str, port: int) -> socket.socket:
    """The listening socket. Made before anything slow, so that a port in use is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
