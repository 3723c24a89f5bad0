"""The models that a server has, as the routes find them."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Annotated

from fastapi import Depends
from fastapi import Request as HttpRequest
from prometheus_client import CollectorRegistry

from impasto.server.fleet.metrics import QueueMetrics
from impasto.server.guards.admission import AdmissionControl
from impasto.server.options import HttpOptions
from impasto.server.publisher import Publisher
from impasto.server.service import Service


class Directory(ABC):
    admission: AdmissionControl
    options: HttpOptions
    publisher: Publisher
    registry: CollectorRegistry
    started: Future[None]  # done when the first models are warm, or one could not start
    may_profile: bool

    @property
    @abstractmethod
    def services(self) -> list[Service]:
        """Of the models that are loaded."""

    @abstractmethod
    def check_kind(self, video: bool) -> None:
        """Refuses a route that no model can serve, before its body is parsed."""

    @abstractmethod
    def choose(self, name: object, video: bool | None = None) -> Service:
        """The model that a request names, or the first of the route's kind."""

    @abstractmethod
    def with_video_jobs(self) -> list[Service]: ...

    @abstractmethod
    def trouble(self) -> str | None:
        """Why the server is not ready, or None if it is."""

    @abstractmethod
    def breakdown(self) -> str | None:
        """Why only a restart would help, if that is so."""

    @abstractmethod
    async def maintain(self) -> None:
        """The background work, until it is cancelled."""

    @abstractmethod
    def cancel_operations(self) -> None:
        """Gives up the loads and swaps that are under way."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers. It blocks, and any thread may call it."""


class OneModel(Directory):
    def __init__(self, service: Service) -> None:
        self._service = service
        self.admission = service.admission
        self.options = service.options
        self.publisher = service.publisher
        self.started = service.engine.started
        self.may_profile = bool(service.engine.config.profiler_config.profiler)
        self.registry = service.engine.metrics.registry
        if service.deployment:
            self.registry = CollectorRegistry()
            self.registry.register(QueueMetrics(service.deployment))

    @property
    def services(self) -> list[Service]:
        return [self._service]

    def check_kind(self, video: bool) -> None:
        self._service.check_kind(video)

    def choose(self, name: object, video: bool | None = None) -> Service:
        return self._service  # the routes that refuse another name do so themselves

    def with_video_jobs(self) -> list[Service]:
        self.check_kind(video=True)
        return self.services

    def trouble(self) -> str | None:
        jobs = self._service.jobs
        return self.admission.trouble() or (jobs.trouble() if jobs else None)

    def breakdown(self) -> str | None:
        return self._service.breakdown()

    async def maintain(self) -> None:
        if self._service.jobs:
            await self._service.jobs.maintain()

    def cancel_operations(self) -> None:
        """It has none."""

    def close(self) -> None:
        self._service.engine.close()


async def _models(http: HttpRequest) -> Directory:
    return http.app.state.models


async def _service(http: HttpRequest) -> Service:
    return http.app.state.models.choose(http.query_params.get("model"))


Models = Annotated[Directory, Depends(_models)]
Served = Annotated[Service, Depends(_service)]  # for a route with no `model` in its body, which takes `?model=`
