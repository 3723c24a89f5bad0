"""Runs video jobs in the background. An accepted job is on disk, with its seed, so a restart makes the same clip.

The keeper decides, on the store's thread. This is the event loop's side: a task for each job, and the upkeep.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from impasto.delivery import Context, Delivery, Origin
from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import Progress, Ticket
from impasto.errors import ImpastoError, StorageError, UnavailableError, one_line
from impasto.messages import Job
from impasto.request import Request, Result
from impasto.server.bodies.uploads import Uploads
from impasto.server.errors import INTERNAL_ERROR
from impasto.server.fleet.deployment import Deployment
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.guards.footprint import clip_encoding_bytes
from impasto.server.job_store import JobStore
from impasto.server.outbound.destinations import Destinations
from impasto.server.outbound.job_deliveries import JobDeliveries
from impasto.server.preparation import Screening, prepare_stored
from impasto.server.stored_jobs.attempts import Phase
from impasto.server.stored_jobs.clips import checksum_of, plays_whole
from impasto.server.stored_jobs.files import as_storage_error
from impasto.server.stored_jobs.job import Record, StoredJob, Visible, is_visible
from impasto.server.stored_jobs.keeper import JobKeeper
from impasto.server.stored_jobs.records import ID_PREFIX, clip_details, error_code, new_record
from impasto.server.stored_jobs.store_thread import HANG_SECONDS, StoreThread
from impasto.tracing.trace import Trace, current_caller, resumed

__all__ = ["ID_PREFIX", "VideoJobs"]

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0  # between checks of the store; with HANG_SECONDS, well within the 10 s that health promises
_SAVE_SECONDS = 1.0  # between saves of a job's progress, which also notice that another server deleted it
_MOMENT = 0.1

_Submit = Callable[[Prepared, Progress], Ticket]


@dataclass(frozen=True)
class _Runner:
    """A job's task, which waits until the keeper gives the job its turn."""

    reservation: Reservation
    turn: asyncio.Event


class VideoJobs:
    """Its methods run on the server's event loop."""

    def __init__(
        self,
        engine: Engine,
        admission: AdmissionControl,
        store: JobStore,
        model_name: str,
        lifetime: float,
        destinations: Destinations | None = None,
        delivery: Delivery | None = None,
        deployment: Deployment | None = None,
    ) -> None:
        self.store = store
        self._admission = admission
        self._first_engine = engine
        self._deployment = deployment
        self._delivery = delivery or Delivery()
        self._model_name = model_name
        self._keeper = JobKeeper(store, lifetime)
        self._thread = StoreThread()
        self._deliveries = JobDeliveries(destinations or Destinations(), store, self._thread)
        self._copies = self._deliveries.copies
        self._runners: dict[str, _Runner] = {}
        self._changed = asyncio.Event()  # so another job may have its turn
        self.breakdown: str | None = None  # of the upkeep, which only a new process mends

    def trouble(self) -> str | None:
        """Why jobs cannot be stored, or None if they can. It waits for nothing."""
        reason = self.breakdown or self._thread.trouble() or self._keeper.trouble
        return reason and f"the video store cannot be used: {reason}"

    @property
    def has_unfinished(self) -> bool:
        return any(not runner.reservation.task.done() for runner in self._runners.values())

    @property
    def _engine(self) -> Engine:
        return self._deployment.engine if self._deployment else self._first_engine

    async def maintain(self) -> None:
        """Watches the store and starts the jobs, with those that an earlier server left, until it is cancelled."""
        try:
            async with asyncio.TaskGroup() as upkeep:
                for duty in (self._watch_store, self._start_jobs, self._notice_stop, self._check_old_clips):
                    upkeep.create_task(duty())
                upkeep.create_task(self._deliveries.run())
        except Exception:
            logger.exception("The upkeep of the video jobs has failed")
            self.breakdown = INTERNAL_ERROR
        finally:
            if not self._thread.trouble():  # the process may exit next, so what is queued for the store goes first
                wait([self._thread.submit(lambda: None)], HANG_SECONDS)

    async def close(self) -> None:
        """Lets go of the store and its thread, once `maintain` and the jobs' tasks have ended."""
        closed = self._thread.submit(self.store.close)
        self._thread.close()
        await asyncio.wrap_future(closed)

    async def create(self, job: Job, request: Request, uploads: Uploads, customer: str | None = None) -> Record:
        record = new_record(job, request.prompt, self._model_name)
        # As they were applied, so that a strict server makes the same clip after a restart.
        applied = {name: value for name, value in request.settings.items() if name not in job.set_aside}
        applied.update(job.adjusted)
        asked = dict(prompt=request.prompt, settings=applied, generator_device=request.generator_device)
        stored = StoredJob(dict(record), asked, uploads, current_caller(), customer=customer)
        try:
            await self._thread.call_unless_hung(self._keeper.add, stored)
        except (asyncio.CancelledError, StorageError):  # it may yet be added, and the client will never learn its id
            self._thread.submit(self._keeper.withdraw, stored.id)
            raise
        if posting := self._admission.current():
            posting.customer = None  # the job counts against its customer from here on, and not twice
        self._engine.metrics.set_aside.note(job.set_aside)
        self._runner_of(stored)
        self._changed.set()
        return record

    async def get(self, job_id: str, visible: Visible = None) -> Record | None:
        def read() -> Record | None:
            stored = self.store.get(job_id, visible)
            return stored and self._keeper.freshest(stored)

        try:
            record = await self._thread.call_unless_hung(read)
        except StorageError:
            held = self._keeper.jobs.get(job_id)
            if held and is_visible(held.customer, visible):  # another's job is answered as an unknown one is
                return dict(held.record)
            raise
        if record is None and self._copies:
            return await self._copies.record(job_id, visible)
        return record

    async def listed(self, visible: Visible = None) -> list[Record]:
        return await self._thread.call_unless_hung(
            lambda: [self._keeper.freshest(each) for each in self.store.listed(visible)]
        )

    async def delete(self, job_id: str) -> None:
        if self._copies:
            self._copies.forget(job_id)
        await self._thread.call_unless_hung(self._keeper.delete, job_id)
        self._deliveries.wake()
        self._drop_runners()
        self._changed.set()

    async def has_clip(self, job_id: str) -> bool:
        """Whether a completed job's clip is on this machine, once the output store has been asked for a missing one."""
        is_here = self.store.file(job_id).is_file
        if self._copies and not await asyncio.to_thread(is_here):
            await self._copies.bring_back(job_id)
        return await asyncio.to_thread(is_here)

    async def is_intact(self, record: Record) -> bool:
        """Whether a completed job's clip is the one that was written. One with no checksum gets one, if it plays."""
        job_id = record["id"]
        if held := self._keeper.jobs.get(job_id):
            expected = held.clip_checksum
        else:
            expected = await self._thread.call_unless_hung(self.store.clip_checksum, job_id)
        with as_storage_error("the video's file cannot be read"):
            found = await asyncio.to_thread(checksum_of, self.store.file(job_id))
            if expected is not None:
                return found == expected
            if not await asyncio.to_thread(plays_whole, self.store.file(job_id), record["num_frames"]):
                return False
        with suppress(StorageError):  # then it is played again next time
            await self._thread.call_unless_hung(self.store.set_clip_checksum, job_id, found)
        return True

    async def _watch_store(self) -> None:
        while True:
            with suppress(StorageError):  # which the check then meets too
                await self._thread.call(self.store.delete_expired)  # first, since it may make room
            await self._thread.call(self._keeper.check, time.time())
            self._changed.set()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _check_old_clips(self) -> None:
        """Gives the clips of version 1 their checksums early, since playing one misses most small changes."""
        with suppress(StorageError):
            for record in await self._thread.call(self.store.unchecked):
                with suppress(StorageError):
                    if not await self.is_intact(record):
                        logger.error("The clip of %s is damaged", record["id"])

    async def _start_jobs(self) -> None:
        while not self._engine.started.done():  # until then no job is at work, and none holds up a drain
            await asyncio.sleep(_MOMENT)
        while not self._engine.closed:
            self._changed.clear()
            for job in self._keeper.jobs.copy().values():
                if not job.has_ended:
                    self._runner_of(job)
            while started := await self._thread.call(self._keeper.start_next, time.time()):
                self._runner_of(started).turn.set()
            self._drop_runners()
            await self._changed.wait()

    async def _notice_stop(self) -> None:
        """Tells the keeper of a signal. An engine that ends with none has crashed, and a job may be the cause."""
        try:
            while not self._admission.draining and not self._engine.closed:
                await asyncio.sleep(_MOMENT)
        finally:
            if self._admission.draining:
                self._thread.submit(self._keeper.stop)

    def _runner_of(self, job: StoredJob) -> _Runner:
        if job.id not in self._runners:
            turn = asyncio.Event()
            task = asyncio.create_task(self._run(job, turn))
            task.add_done_callback(lambda _: self._changed.set())
            task.add_done_callback(lambda _: self._deliveries.wake())
            reservation = self._admission.enter(task, job.uploads.size if job.uploads else 0, job.customer)
            self._runners[job.id] = _Runner(reservation, turn)
            if self._deployment:
                self._deployment.count_in(job.customer, task)
        return self._runners[job.id]

    def _drop_runners(self) -> None:
        """Ends the tasks of jobs that are gone. A drain does not wait for those that the store cannot start."""
        is_stuck = self._admission.draining and self._keeper.trouble is not None
        for job_id, runner in list(self._runners.items()):
            if job_id not in self._keeper.jobs:
                self._runners.pop(job_id).reservation.task.cancel()
            elif is_stuck and not runner.turn.is_set():
                runner.reservation.task.cancel()

    async def _run(self, job: StoredJob, turn: asyncio.Event) -> None:
        """If the server stops, this is cancelled, and the job stays unfinished in the store."""
        while True:
            with suppress(UnavailableError), resumed(job.id, job.caller) as trace:
                return await self._attempt(job, turn, trace)
            # No worker can be started, which is not the job's doing. It waits for one, or for the next server.
            await self._advance(job, Phase.WAITING)
            while not self._engine.alive:
                if self._engine.closed or self._admission.draining:
                    return
                await asyncio.sleep(_MOMENT)

    async def _attempt(self, job: StoredJob, turn: asyncio.Event, trace: Trace) -> None:
        """Takes the job to its end, unless the engine is unavailable."""
        trace.begin("queue")
        await turn.wait()
        try:
            async with self._on_an_engine(job) as (engine, submit):
                trace.begin("prepare")
                result, origin = await self._generate(job, engine, submit)
            await self._advance(job, Phase.ENCODING)
            store_video = partial(self._store_video, job, result, origin)
            await asyncio.wrap_future(await self._admission.compute(clip_encoding_bytes(result), store_video))
        except UnavailableError:
            raise
        except Exception as error:
            trace.fail(one_line(error))
            if self._engine.closed:
                return
            if not isinstance(error, ImpastoError):
                logger.exception("%s met an internal error", job.id)
            await self._thread.call(self._keeper.fail, job.id, error_code(error), one_line(error), time.time())

    @asynccontextmanager
    async def _on_an_engine(self, job: StoredJob) -> AsyncIterator[tuple[Engine, _Submit]]:
        """Waits in the model's queue, if it has one. The job has been accepted already, so nothing refuses it."""
        if self._deployment is None:
            yield self._engine, partial(self._engine.submit, patient=True)
            return
        await self._advance(job, Phase.WAITING)  # so that the keeper lets other customers' jobs into that queue
        async with self._deployment.turn(job.customer, job.request["settings"].get("priority", 0)) as turn:
            await self._advance(job, Phase.DECODING)
            yield turn.engine, partial(self._deployment.submit, turn)

    async def _generate(self, job: StoredJob, engine: Engine, submit: _Submit) -> tuple[Result, Origin]:
        loop = asyncio.get_running_loop()
        has_left_queue = loop.create_future()
        steps_done: int | None = None

        def on_progress(done: int, total: int) -> None:
            nonlocal steps_done
            share = int(99 * engine.share_done(prepared.id))
            job.record.update(status="in_progress", progress=max(job.record["progress"], share))
            if steps_done is None:
                loop.call_soon_threadsafe(has_left_queue.set_result, None)
            steps_done = done

        uploads = job.uploads
        assert uploads is not None
        reservation = self._runners[job.id].reservation
        request = Request(**job.request, count=1, seed=job.record["seed"])
        screening = Screening(self._delivery, Context(self._model_name, job.customer))
        screened = await prepare_stored(engine, self._admission, request, uploads, job.record, screening)
        prepared = screened.prepared
        await self._advance(job, Phase.RUNNING)  # an idle engine begins at once
        ticket = submit(prepared, on_progress)
        reservation.submitted = True
        answer = asyncio.wrap_future(ticket)
        try:
            await self._wait_in_queue(job, engine, [answer, has_left_queue])
            while not answer.done():
                await self._advance(job, Phase.RUNNING, steps_done or 0)
                await asyncio.wait([answer], timeout=_SAVE_SECONDS)
            return answer.result(), screened.origin
        finally:
            ticket.cancel()

    async def _wait_in_queue(self, job: StoredJob, engine: Engine, until: list[asyncio.Future[Any]]) -> None:
        """Waits for any of those, and meanwhile records whether the job only waits.

        At the head of the queue it counts as running, since its prompt is encoded before it leaves.
        """
        pause = _MOMENT
        is_behind_others = False
        recorded = Phase.RUNNING
        while not (await asyncio.wait(until, timeout=pause, return_when=asyncio.FIRST_COMPLETED))[0]:
            pause = _SAVE_SECONDS
            is_behind_others = is_behind_others or engine.status()["running"] > 0
            phase = Phase.WAITING if is_behind_others or engine.trouble() else Phase.RUNNING
            if phase is not recorded:
                await self._advance(job, phase)
                recorded = phase

    async def _advance(self, job: StoredJob, phase: Phase, steps: int = 0) -> None:
        await self._thread.call(self._keeper.advance, job.id, phase, steps)
        self._changed.set()

    def _store_video(self, job: StoredJob, result: Result, origin: Origin) -> Future[None]:
        """Encodes and writes the clip. It tells the keeper itself, since the job's task may be cancelled meanwhile."""
        (output,) = result.outputs
        fps = job.record["fps"]
        checksum = self.store.write_file(job.id, self._delivery.clip(replace(output, fps=fps), origin))
        details = clip_details(result, fps, self.store.file(job.id).name)
        if details["num_frames"] != job.record["num_frames"]:  # the model has chosen the length
            details["seconds"] = f"{details['duration_s']:.4g}"
        return self._thread.submit(self._keeper.complete, job.id, details, checksum, time.time())
