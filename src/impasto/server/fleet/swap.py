"""Changes a model's weights while it serves.

The new weights get an engine of their own, which grows as the old one shrinks. A request has its turn on one engine, so
it never meets both.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from impasto.config.engine import EngineConfig
from impasto.engine.engine import Engine, Prepared
from impasto.errors import CheckpointError, GenerationError, RequestError, UnavailableError, one_line
from impasto.messages import Job
from impasto.samples import sample_job
from impasto.server.fleet.member import Member
from impasto.server.fleet.waiting import close_engine, poll_until, start_engine

logger = logging.getLogger(__name__)

# The settings of the trial: the first that the model takes.
_TRIALS = (dict(num_inference_steps=2, width=256, height=256), dict(num_inference_steps=2))


class Swap:
    """One change of weights. If it raises, the old ones serve as before."""

    def __init__(self, member: Member, config: EngineConfig, check: Callable[[Engine], None]) -> None:
        """`check` raises for a new engine that must not serve."""
        self._check = check
        self._member = member
        self._config = config
        self._old = member.engine
        self._new: Engine | None = None

    async def run(self) -> None:
        async with self._member.keeping_devices():
            count = self._old.status()["wanted_replicas"]
            has_pools_or_scales = self._config.pool_devices or self._config.min_replicas is not None
            if self._config.most_replicas > 1 and not has_pools_or_scales:
                await self._roll(count)
            else:
                await self._exchange(count)

    async def _exchange(self, count: int) -> None:
        """All at once, while requests wait. The old weights stay in host memory until the new have proved good."""
        self._member.route_to()
        try:
            await self._member.drained(self._old)
            await asyncio.wrap_future(self._old.set_asleep(True))
            new = await self._start(self._config.model_copy(update=dict(num_replicas=count)))
        except Exception:
            await self._discard_new()
            with suppress(UnavailableError):  # which the engine tells each request
                await asyncio.wrap_future(self._old.set_asleep(False))
            self._member.route_to(self._old)
            raise
        await self._close_old(new)

    async def _roll(self, count: int) -> None:
        """Replica by replica, and first on any devices that are spare."""
        groups = self._old.config.replica_devices
        used = self._old_replicas()
        # An engine adds replicas from the first of its devices on, and gives them up from the last.
        order = [index for index in range(len(groups)) if index not in used] + sorted(used, reverse=True)
        devices = tuple(chain.from_iterable(groups[index] for index in order))
        config = self._config.model_copy(update=dict(devices=devices, num_replicas=1, max_replicas=len(groups)))
        try:
            await self._vacate(order[0])
            new = await self._start(config)
            self._member.route_to(self._old, new)
            for index in order[1:count]:
                await self._vacate(index)
                await _add_replica(new)
        except Exception as error:
            if self._old.closed:  # the new weights have served on every other replica, and the engine tries again
                logger.error("The last replica of %r has not started: %s", self._member.name, one_line(error))
                return
            self._member.route_to(self._old)
            await self._discard_new()
            self._old.resize(count)
            raise
        if not self._old.closed:
            await self._close_old(new)

    async def _vacate(self, index: int) -> None:
        """Shrinks the old engine until this replica has finished its requests and left its devices."""
        while index in (replicas := self._old_replicas()):
            if len(replicas) > 1:
                self._old.resize(len(replicas) - 1)
                await poll_until(lambda: len(self._old_replicas()) < len(replicas))
            elif self._new:
                await self._close_old(self._new)
            else:
                raise UnavailableError("replicas failed as the swap began, and the last one must serve on")

    def _old_replicas(self) -> list[int]:
        return [] if self._old.closed else [replica["index"] for replica in self._old.status()["replicas"]]

    async def _start(self, config: EngineConfig) -> Engine:
        self._new = new = await start_engine(config)
        self._member.versions[new] = self._member.versions[self._old] + 1
        self._check(new)
        await _try_out(new)
        return new

    async def _close_old(self, new: Engine) -> None:
        self._member.engine = new
        self._member.route_to(new)
        await self._retire(self._old)

    async def _discard_new(self) -> None:
        if self._new:
            await self._retire(self._new)

    async def _retire(self, engine: Engine) -> None:
        await self._member.drained(engine)
        await close_engine(engine)
        del self._member.versions[engine]


async def _add_replica(engine: Engine) -> None:
    """Returns when one more replica is ready, and raises if it fails to start."""
    index = engine.status()["wanted_replicas"]
    engine.resize(index + 1)

    def is_ready() -> bool:
        if engine.closed:
            raise UnavailableError("the new weights' engine has stopped")
        for replica in engine.status()["replicas"][index:]:
            if replica["last_error"]:
                raise GenerationError(f"a replica could not start: {replica['last_error']}")
            return replica["state"] == "ready"
        return False

    await poll_until(is_ready)


async def _try_out(engine: Engine) -> None:
    """Makes one small picture or clip, since weights that load may still give NaN."""
    request_id = uuid.uuid4().hex
    try:
        await asyncio.wrap_future(engine.submit(Prepared(request_id, [_trial_job(engine, f"{request_id}/0")])))
    except GenerationError as error:
        raise CheckpointError(f"the weights load, but a trial request failed: {error}") from None
    except RequestError as error:  # no fault of the weights, as when a stock pipeline needs an input
        logger.warning("The new weights go untried, since the model refuses the trial request: %s", error)


def _trial_job(engine: Engine, job_id: str) -> Job:
    for asked in _TRIALS:
        with suppress(RequestError):
            return sample_job(job_id, engine.model, engine.intake.defaults, "a photograph", asked)
    return sample_job(job_id, engine.model, engine.intake.defaults, "a photograph", {})
