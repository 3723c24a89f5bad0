"""A model of a fleet. It wakes for its requests, sleeps for its neighbours', and may change engines as it serves."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from impasto.engine.engine import Engine
from impasto.engine.sleep import ASLEEP, States, overtaken
from impasto.engine.status import Status
from impasto.errors import ConflictError, OverloadedError, UnavailableError
from impasto.server.customers.customer import Customer
from impasto.server.customers.shares import check_share
from impasto.server.fleet.deployment import Deployment
from impasto.server.fleet.devices import SharedDevices
from impasto.server.fleet.waiting import Changes

logger = logging.getLogger(__name__)

Operation = Literal["swapping", "unloading"]


@dataclass(frozen=True)
class Commons:
    """What the models of a fleet have between them."""

    turn_seconds: float  # for which a busy model keeps its devices from another that waits
    has_customers: bool
    devices: SharedDevices = field(default_factory=SharedDevices)
    changes: Changes = field(default_factory=Changes)


class Member(Deployment):
    """It begins awake, with its devices held. `share_devices` must run for as long as it serves."""

    def __init__(self, name: str, engine: Engine, commons: Commons) -> None:
        super().__init__(engine, commons.has_customers)
        self.name = name
        self.versions = {engine: 1}  # of the weights of each engine that runs; there are two during a swap
        self.operation: Operation | None = None
        self.wake_ups = 0
        self._commons = commons
        self._devices = commons.devices
        self._changes = commons.changes
        self._open = [engine]  # those that take requests
        self._moving = asyncio.Lock()  # the weights, by a sleep, a wake-up or a swap
        self._is_awake = True
        self._is_suspended = False
        self._turn_is_over = False
        self._timer = asyncio.get_running_loop().call_later(commons.turn_seconds, self._end_turn)

    @property
    def is_awake(self) -> bool:
        return self._is_awake and not self._is_suspended

    @property
    def asleep(self) -> bool:
        return self._is_suspended

    @property
    def state(self) -> str:
        return self.operation or ("awake" if self._is_awake else "asleep")

    def trouble(self) -> str | None:
        """Why it cannot serve. To wait for devices or for new weights is no trouble."""
        if self._is_suspended:
            return ASLEEP
        if not self._open:
            return self.engine.why_hopeless()
        troubles = [engine.trouble() for engine in self._open]
        return troubles[0] if all(troubles) else None

    def status(self) -> Status:
        status = super().status()
        for other in (engine.status() for engine in self.versions if engine is not self.engine):
            status["waiting"] += other["waiting"]
            status["running"] += other["running"]
            status["queued_bytes"] += other["queued_bytes"]
            status["replicas"] += other["replicas"]
        return status

    def admit(self, customer: Customer, task: asyncio.Task[Any]) -> None:
        if self.operation == "unloading":
            raise UnavailableError(f"the model {self.name!r} is being unloaded")
        # A sleeping engine restarts no worker, so there a request is let in: it is what wakes the model to try again.
        if self._is_suspended or (self._is_awake and not self.engine.alive):
            raise UnavailableError(self.trouble() or "the model has stopped")
        most = self.engine.config.max_queued_requests
        limit = f"{most} requests for {self.name!r} (max_queued_requests)"
        free = most - self.open_requests
        if free <= 0:
            raise OverloadedError(f"the queue is full: it holds at most {limit}")
        check_share(customer, self._admitted[customer.name], free, limit)
        self.count_in(customer.name, task)

    def check_steady(self) -> None:
        if self.operation:
            raise ConflictError(f"the model {self.name!r} is {self.operation}; try again when that is done")

    async def set_asleep(self, asleep: bool) -> States:
        """For the operator, whose sleep lasts until the wake-up. The latest call decides."""
        self._is_suspended = asleep
        self._changes.notify()
        if asleep:
            await self._changes.until(lambda: not self._is_suspended or (self.is_idle and not self._is_awake))
        else:
            await asyncio.shield(self._wake_now())
        if self._is_suspended != asleep:
            raise overtaken(asleep)
        return {replica["index"]: replica["state"] for replica in self.engine.status()["replicas"]}

    async def share_devices(self) -> None:
        """Sleeps and wakes as the requests of this model and of its neighbours demand, until it is cancelled."""
        try:
            while True:
                await self._changes.until(lambda: self._should_wake() or self._should_sleep())
                async with self._moving:
                    if self._should_wake():
                        await self._wake()
                    elif self._should_sleep():
                        await self._sleep()
        finally:
            self._timer.cancel()

    @asynccontextmanager
    async def keeping_devices(self) -> AsyncIterator[None]:
        """The model is awake inside the block, and yields to no neighbour."""
        async with self._moving:
            if not self._is_awake:
                await self._wake()
            yield

    def route_to(self, *engines: Engine) -> None:
        """Gives new turns on these engines alone. With none, requests wait."""
        self._open = list(engines)
        self._advance()

    async def drained(self, engine: Engine) -> None:
        await self._changes.until(lambda: not self._turns_on(engine))

    def _serving(self) -> list[Engine]:
        return self._open

    def _is_rationed(self) -> bool:
        """A model that shares devices can give them up only when its engine is empty."""
        return self._has_customers or bool(self._devices.neighbours(self.name))

    def _advance(self) -> None:
        super()._advance()
        self._changes.notify()

    def _should_wake(self) -> bool:
        return not self._is_awake and self._queue.waiting > 0

    def _should_sleep(self) -> bool:
        if not self._is_awake:
            return False
        if self.is_idle and self._is_suspended:
            return True
        return self._devices.keeps_waiting(self.name) and (self.is_idle or self._turn_is_over)

    async def _wake_now(self) -> None:
        async with self.keeping_devices():
            pass

    async def _wake(self) -> None:
        self._devices.ask(self.name)
        self._changes.notify()
        await self._changes.until(lambda: self._devices.holds(self.name))
        began = time.monotonic()
        try:
            await asyncio.wrap_future(self.engine.set_asleep(False))
            logger.info("%r woke in %.2f s", self.name, time.monotonic() - began)
        except UnavailableError as error:  # the engine tells each request so, and goes on trying
            logger.error("%r cannot wake: %s", self.name, error)
        self.wake_ups += 1
        self._is_awake = True
        self._turn_is_over = False
        self._timer = asyncio.get_running_loop().call_later(self._commons.turn_seconds, self._end_turn)
        self.route_to(self.engine)

    async def _sleep(self) -> None:
        self._timer.cancel()
        self.route_to()
        await self.drained(self.engine)
        began = time.monotonic()
        with suppress(UnavailableError):  # it has stopped, and so holds nothing
            await asyncio.wrap_future(self.engine.set_asleep(True))
        logger.info("%r fell asleep in %.2f s", self.name, time.monotonic() - began)
        self._is_awake = False
        self._devices.give_back(self.name)
        self._changes.notify()

    def _end_turn(self) -> None:
        self._turn_is_over = True
        self._changes.notify()
