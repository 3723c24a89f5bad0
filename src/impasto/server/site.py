"""What all of a server's models have in common, and the service that it makes of each."""

import logging
from dataclasses import dataclass
from pathlib import Path

from impasto.delivery import Delivery
from impasto.engine.engine import Engine
from impasto.server.fleet.deployment import Deployment
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.limits import check_defaults
from impasto.server.job_store import JobStore
from impasto.server.options import HttpOptions
from impasto.server.publisher import Publisher
from impasto.server.service import Service
from impasto.server.video_jobs import VideoJobs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    address: str  # at which it listens
    options: HttpOptions
    allowed_hosts: frozenset[str]
    video_store: Path
    video_ttl: float
    publisher: Publisher
    delivery: Delivery
    has_customers: bool

    def check_defaults(self, engine: Engine) -> None:
        count = {"n": engine.config.default_sampling_params.get("num_outputs_per_prompt")}
        check_defaults(dict(engine.intake.defaults) | count, self.options)

    def open_store(self, model: str, owner: str) -> JobStore:
        """The video jobs that are filed under this model. It blocks."""
        folder = Path(model).expanduser()
        filed_under = str(folder.resolve()) if folder.is_dir() else model
        return JobStore(self.video_store, filed_under, owner, self.publisher.destinations.names)

    def service(
        self,
        engine: Engine,
        admission: AdmissionControl,
        names: list[str],
        store: JobStore | None,
        deployment: Deployment | None,
    ) -> Service:
        jobs = None
        if store:
            destinations = self.publisher.destinations
            jobs = VideoJobs(
                engine, admission, store, names[0], self.video_ttl, destinations, self.delivery, deployment
            )
        return Service(
            engine, admission, names, self.allowed_hosts, jobs, self.options, self.publisher, self.delivery, deployment
        )


def log_loading(engine: Engine) -> None:
    config = engine.config
    is_stock = not engine.model.has_family  # whose pipeline chooses what is not set
    defaults = engine.intake.defaults.model_dump(exclude={"prompt"}, exclude_none=True, exclude_unset=is_stock)
    pools = [spec.name for spec in config.groups if not spec.is_replica]
    layout = ", and ".join([config.parallel_config.describe(), *pools])
    logger.info("Loading %s (%s) with %s", config.model, engine.model.family.name, layout)
    logger.info("Defaults: %s", ", ".join(f"{name}={value!r}" for name, value in defaults.items()))
