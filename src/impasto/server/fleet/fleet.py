"""Several models behind one port: which a request gets, and their loading, unloading and swapping."""

import asyncio
import hashlib
import logging
from collections.abc import Coroutine
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client import CollectorRegistry

from impasto.catalog.model import open_model
from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine
from impasto.errors import CheckpointError, ConflictError, ImpastoError, RequestError, UnavailableError, one_line
from impasto.promise import in_background, promise
from impasto.server.directory import Directory
from impasto.server.fleet.member import Commons, Member
from impasto.server.fleet.metrics import FleetMetrics
from impasto.server.fleet.models_file import Configure, ModelEntry, first_taken
from impasto.server.fleet.swap import Swap
from impasto.server.fleet.totals import Totals
from impasto.server.fleet.waiting import close_engine, poll_until, start_engine
from impasto.server.guards.admission import AdmissionControl
from impasto.server.job_store import JobStore
from impasto.server.service import Service, is_any_model
from impasto.server.site import Site

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FleetOptions:
    entries: list[ModelEntry]
    configure: Configure
    turn_seconds: float


@dataclass(eq=False)
class Slot:
    """A model from the moment at which it is asked for. It has a member and a service once it is loaded."""

    entry: ModelEntry
    config: EngineConfig
    member: Member | None = None
    service: Service | None = None
    makes_video: bool | None = None  # known once its checkpoint has been opened
    last_error: str | None = None  # of a swap
    sharing: asyncio.Task[None] = field(init=False)

    @property
    def devices(self) -> frozenset[int]:
        return frozenset(device for group in self.config.groups for device in group.devices)

    def current(self) -> Service:
        if self.member is None or self.service is None:
            raise UnavailableError(f"the model {self.entry.name!r} is loading")
        if self.service.engine is not self.member.engine:
            self.service = replace(self.service, engine=self.member.engine)
        return self.service


class Fleet(Directory):
    """Used on the server's event loop only, but for `close`."""

    def __init__(self, options: FleetOptions, site: Site) -> None:
        self.slots = {entry.name: Slot(entry, entry.config(options.configure)) for entry in options.entries}
        self.admission = AdmissionControl(Totals(self._members), site.options)
        self.options = site.options
        self.publisher = site.publisher
        self.registry = CollectorRegistry()
        self.registry.register(FleetMetrics(self._members))
        self.started = promise()
        self.may_profile = True  # a model that is loaded later may bring a profiler
        self._configure = options.configure
        self._site = site
        self._commons = Commons(options.turn_seconds, site.has_customers)
        self._context = Context()  # for background work, which must not pass for the request that began it
        self._operations: set[asyncio.Task[None]] = set()
        # By name, also of models that have been unloaded, whose finished jobs can still be fetched.
        self._video: dict[str, tuple[Service, asyncio.Task[None]]] = {}

    @property
    def services(self) -> list[Service]:
        return [slot.current() for slot in self.slots.values() if slot.member]

    def check_kind(self, video: bool) -> None:
        """That waits for the body, which names the model."""

    def find(self, name: object) -> Slot | None:
        return next((slot for slot in self.slots.values() if name in slot.entry.names), None)

    def choose(self, name: object, video: bool | None = None) -> Service:
        slot = self.find(name)
        if slot is None and (name is None or is_any_model(name)):
            fitting = (slot for slot in self.slots.values() if video is None or slot.makes_video in (video, None))
            if (slot := next(fitting, None)) is None:
                kind = {None: "", True: " that makes video", False: " that makes pictures"}[video]
                raise RequestError(f"no model{kind} is loaded", param="model")
        if slot is None:
            served = ", ".join(map(repr, self.slots)) or "none"
            raise RequestError(f"the model {name!r:.80} is not served here; this server has {served}", param="model")
        service = slot.current()
        if video is not None:
            service.check_kind(video)
        return service

    def with_video_jobs(self) -> list[Service]:
        if not self.started.done():  # or a job of a model that has yet to load would seem to be gone
            raise UnavailableError("the models are loading")
        return [service for service, _ in self._video.values()]

    def trouble(self) -> str | None:
        """None while any model can serve, since a balancer that heard otherwise would cut off the rest too."""
        if reason := self.admission.trouble() or (None if self.started.done() else "the models are loading"):
            return reason
        troubles = [_trouble_of(slot.member, slot.current()) for slot in self.slots.values() if slot.member]
        return next(iter(troubles), "no model is loaded") if all(troubles) else None

    def breakdown(self) -> str | None:
        reasons = [service.breakdown() for service in self.services]
        return reasons[0] if reasons and all(reasons) else None

    async def maintain(self) -> None:
        self._context = copy_context()
        try:
            await asyncio.gather(*(self._operate(self._load(slot)) for slot in list(self.slots.values())))
        except Exception as error:
            self.started.set_exception(error)
        else:
            self.started.set_result(None)

    def cancel_operations(self) -> None:
        for task in (*self._operations, *(slot.sharing for slot in self.slots.values() if slot.member)):
            task.cancel()

    def close(self) -> None:
        engines = [engine for member in self._members() for engine in list(member.versions)]
        for closing in [in_background(engine.close) for engine in engines]:
            closing.result()

    async def load(self, entry: ModelEntry) -> None:
        if taken := first_taken(entry, (slot.entry for slot in self.slots.values())):
            raise ConflictError(f"a model has the name {taken!r} already; swap its weights, or unload it first")
        slot = self.slots[entry.name] = Slot(entry, entry.config(self._configure))
        await self._operate(self._load(slot))

    async def swap(self, slot: Slot, weights: dict[str, Any]) -> None:
        member = _steady_member(slot)
        entry = slot.entry.with_weights(weights, slot.config)
        config = entry.config(self._configure)
        member.operation = "swapping"
        await self._operate(self._swap(slot, member, entry, config))

    async def unload(self, slot: Slot) -> None:
        member = _steady_member(slot)
        member.operation = "unloading"
        await self._operate(self._unload(slot, member))

    def _members(self) -> list[Member]:
        return [slot.member for slot in list(self.slots.values()) if slot.member]

    async def _operate(self, operation: Coroutine[Any, Any, None]) -> None:
        """Runs it to its end, even if the caller has gone."""
        task = asyncio.create_task(operation)
        self._operations.add(task)
        task.add_done_callback(self._operations.discard)
        await asyncio.wait([task])
        if task.cancelled():
            raise UnavailableError("the server is shutting down")
        task.result()

    async def _load(self, slot: Slot) -> None:
        name = slot.entry.name
        devices = self._commons.devices
        changes = self._commons.changes
        try:
            # Before it has its devices, so that neither a download nor a mistake keeps them from a neighbour.
            model = await asyncio.wrap_future(in_background(lambda: open_model(slot.config)))
            slot.makes_video = model.makes_video
            devices.join(name, slot.devices)
            if neighbours := devices.neighbours(name):
                logger.info("%r shares devices with %s, so they take turns", name, ", ".join(map(repr, neighbours)))
            devices.ask(name)
            changes.notify()
            await changes.until(lambda: devices.holds(name))
            logger.info("Loading %r from %r with %s", name, slot.config.model, slot.config.parallel_config.describe())
            await self._begin_serving(slot, await start_engine(slot.config))
        except BaseException as error:
            del self.slots[name]
            devices.leave(name)
            changes.notify()
            if isinstance(error, ImpastoError):
                raise CheckpointError(f"the model {name!r} cannot be loaded: {error}") from None
            raise

    async def _begin_serving(self, slot: Slot, engine: Engine) -> None:
        name = slot.entry.name
        try:
            self._site.check_defaults(engine)
            store = await self._open_store(name) if engine.makes_video else None
        except BaseException:
            await close_engine(engine)
            raise
        slot.member = Member(name, engine, self._commons)
        slot.service = self._site.service(engine, self.admission, slot.entry.names, store, slot.member)
        slot.sharing = asyncio.create_task(slot.member.share_devices(), context=self._context.copy())
        if slot.service.jobs:
            upkeep = asyncio.create_task(slot.service.jobs.maintain(), context=self._context.copy())
            self._video[name] = slot.service, upkeep
        logger.info("%r is loaded", name)

    async def _open_store(self, name: str) -> JobStore:
        """Its jobs are filed under its name, so that they stay with it whatever its weights."""
        if name in self._video:
            earlier, upkeep = self._video.pop(name)
            upkeep.cancel()
            await asyncio.wait([upkeep])
            await earlier.video_jobs().close()
        owner = f"{self._site.address}/{hashlib.sha256(name.encode()).hexdigest()[:16]}"  # it names a lock's file
        return await asyncio.to_thread(self._site.open_store, name, owner)

    async def _swap(self, slot: Slot, member: Member, entry: ModelEntry, config: EngineConfig) -> None:
        try:
            model = await asyncio.wrap_future(in_background(lambda: open_model(config)))
            if (new := model.family.name) != (old := member.engine.model.family.name):
                raise CheckpointError(f"they are of the family {new}, not {old}; load them as another model")
            logger.info("Swapping the weights of %r for %r", member.name, config.model)
            await Swap(member, config, self._site.check_defaults).run()
        except ImpastoError as error:
            slot.last_error = f"the new weights cannot be used, and the old ones serve on: {one_line(error)}"
            logger.error("%r: %s", member.name, slot.last_error)
            raise CheckpointError(slot.last_error) from None
        finally:
            member.operation = None
        slot.entry = entry
        slot.config = config
        slot.last_error = None
        logger.info("%r now has the weights of %r", member.name, config.model)

    async def _unload(self, slot: Slot, member: Member) -> None:
        # Jobs that wait for workers which cannot start stay in the store, for the next load.
        await poll_until(lambda: member.is_idle and not (member.open_requests and member.engine.alive))
        slot.sharing.cancel()
        await close_engine(member.engine)
        del self.slots[member.name]
        self._commons.devices.leave(member.name)
        self._commons.changes.notify()
        logger.info("%r is unloaded", member.name)


def _steady_member(slot: Slot) -> Member:
    if slot.member is None:
        raise ConflictError(f"the model {slot.entry.name!r} is loading; try again when that is done")
    slot.member.check_steady()
    return slot.member


def _trouble_of(member: Member, service: Service) -> str | None:
    return member.trouble() or (service.jobs.trouble() if service.jobs else None)
