"""Runs video jobs in the background. An accepted job is on disk, with its seed, so a restart makes the same clip."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from typing import Any

from impasto.catalog.settings import ClipSettings
from impasto.engine.engine import Engine
from impasto.engine.stopwatch import WAITING_PHASES
from impasto.errors import ImpastoError, RequestError, RequestTimeoutError, StorageError, UnavailableError, one_line
from impasto.media.videos import encode_video
from impasto.messages import Job
from impasto.request import Request, Result
from impasto.server.bodies.uploads import Uploads
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.job_store import JobStore, Record

logger = logging.getLogger(__name__)

ID_PREFIX = "video_gen_"
_SAVE_SECONDS = 1.0  # between saves of a job's progress, which also notice that another server deleted it
_CODES: dict[type, str] = {
    RequestError: "invalid_request",
    RequestTimeoutError: "timeout",
    StorageError: "storage_failed",
    UnavailableError: "unavailable",
}


class VideoJobs:
    """Its methods run on the server's event loop."""

    def __init__(
        self, engine: Engine, admission: AdmissionControl, store: JobStore, model_name: str, lifetime: float
    ) -> None:
        self.store = store
        self._admission = admission
        self._engine = engine
        self._model_name = model_name
        self._lifetime = lifetime
        self._live: dict[str, Record] = {}  # fresher than the store; and all there is to go by while the disk is full
        self._reservations: dict[str, Reservation] = {}  # of the jobs that run
        self._finished = asyncio.Event()
        self._submitting = asyncio.Lock()

    async def maintain(self) -> None:
        """Takes up the jobs that an earlier server left, and then deletes expired ones for ever."""
        with suppress(ImpastoError):
            await asyncio.wrap_future(self._engine.started)
            for record, request in await asyncio.to_thread(self.store.unfinished):
                if record["id"] not in self._live:
                    self._begin(record | {"status": "queued", "progress": 0}, request)
        while True:
            self._finished.clear()
            following = None
            try:
                following = await asyncio.to_thread(self.store.delete_expired)
                for job_id in self._live.keys() - self._reservations.keys():
                    await self._save_end(self._live[job_id])
            except (StorageError, OSError) as error:
                logger.error("Cannot tidy the video jobs: %s", one_line(error))
            pause = 10.0 if self._live.keys() - self._reservations.keys() else 3600.0
            with suppress(TimeoutError):
                await asyncio.wait_for(self._finished.wait(), min(pause, (following or 2**40) - time.time()))

    async def create(self, job: Job, request: Request, uploads: Uploads) -> Record:
        settings = job.settings
        assert isinstance(settings, ClipSettings)
        duration = settings.frames_made / settings.fps
        record: Record = dict.fromkeys(
            ("completed_at", "expires_at", "error", "remixed_from_video_id", "file_name")
        ) | {
            "id": f"{ID_PREFIX}{time.time_ns():016x}{secrets.token_hex(12)}",
            "object": "video",
            "model": self._model_name,
            "prompt": request.prompt,
            "status": "queued",
            "progress": 0,
            "created_at": int(time.time()),
            "size": settings.size,
            "seconds": f"{settings.seconds or duration:.4g}",
            "quality": "default",
            "media_type": "video/mp4",
            "seed": job.noise.seed,
            "fps": settings.fps,
            "num_frames": settings.frames_made,
            "duration_s": duration,
            "inference_time_s": None,
            "stage_durations": {},
            "peak_memory_mb": 0.0,
        }
        stored = dict(prompt=request.prompt, settings=request.settings, generator_device=request.generator_device)
        adding = asyncio.ensure_future(asyncio.to_thread(self.store.add, record, stored, uploads))
        try:
            await asyncio.shield(adding)
        except asyncio.CancelledError:  # the client will never learn the id
            await adding
            await asyncio.to_thread(self.store.delete, record["id"])
            raise
        self._begin(dict(record), stored, uploads.size)
        return record

    async def get(self, job_id: str) -> Record | None:
        live = self._live.get(job_id)  # first: if its end is saved during the read, the row that was read is stale
        record = await asyncio.to_thread(self.store.get, job_id)
        return record and (live or record)

    async def listed(self) -> list[Record]:
        live = dict(self._live)
        return [live.get(record["id"], record) for record in await asyncio.to_thread(self.store.listed)]

    async def delete(self, job_id: str) -> None:
        await asyncio.to_thread(self.store.delete, job_id)
        self._live.pop(job_id, None)
        if reservation := self._reservations.get(job_id):
            reservation.task.cancel()

    def _begin(self, record: Record, stored: dict[str, Any], size: int = 0) -> None:
        job_id = record["id"]
        self._live[job_id] = record
        request = Request(**stored, count=1, seed=record["seed"])
        task = asyncio.create_task(self._run(record, request))
        self._reservations[job_id] = self._admission.enter(task, size)
        task.add_done_callback(lambda _: self._reservations.pop(job_id))

    async def _run(self, record: Record, request: Request) -> None:
        """If the server stops, this is cancelled, and the job stays unfinished in the store."""
        try:
            if (result := await self._generate(record, request)) is None:
                self._live.pop(record["id"], None)
                return
            end = await asyncio.to_thread(self._store_video, record, result)
        except Exception as error:
            if self._engine.closed:
                return
            logger.error("%s failed: %s", record["id"], one_line(error), exc_info=not isinstance(error, ImpastoError))
            failure = {"code": _CODES.get(type(error), "generation_failed"), "message": one_line(error)}
            end = {"status": "failed", "error": failure}
        record |= end | {"completed_at": int(time.time()), "expires_at": int(time.time() + self._lifetime) + 1}
        with suppress(StorageError):  # `maintain` tries again
            await self._save_end(record)
        self._finished.set()

    async def _generate(self, record: Record, request: Request) -> Result | None:
        """None if the job is deleted meanwhile."""

        def on_progress(done: int, total: int) -> None:
            share = int(99 * self._engine.share_done(prepared.id))
            record.update(status="in_progress", progress=max(record["progress"], share))

        async with self._submitting:  # in the order of arrival
            request = await asyncio.to_thread(lambda: self.store.uploads(record["id"]).added_to(request))
            prepared = await asyncio.to_thread(self._engine.prepare, request, record["id"])
            ticket = self._engine.submit(prepared, on_progress, patient=True)  # it has been accepted already
        self._reservations[record["id"]].submitted = True
        try:
            answer = asyncio.wrap_future(ticket)
            saved = dict(record)
            while not (await asyncio.wait([answer], timeout=_SAVE_SECONDS))[0]:
                with suppress(StorageError):
                    if record != saved and not await asyncio.to_thread(self.store.update, saved := dict(record)):
                        return None
            return answer.result()
        finally:
            ticket.cancel()

    def _store_video(self, record: Record, result: Result) -> Record:
        (output,) = result.outputs
        self.store.write_file(record["id"], encode_video(output.data, record["fps"], output.sound))
        if self.store.get(record["id"]) is None:  # deleted while the file was made
            self.store.delete(record["id"])
        frames, height, width, _ = output.data.shape
        at_work = [seconds for phase, seconds in result.stage_durations.items() if phase not in WAITING_PHASES]
        return {
            "status": "completed",
            "progress": 100,
            "file_name": self.store.file(record["id"]).name,
            "size": f"{width}x{height}",
            "num_frames": frames,
            "duration_s": frames / record["fps"],
            "inference_time_s": sum(at_work),
            "stage_durations": result.stage_durations,
            "peak_memory_mb": result.peak_memory_mb,
        }

    async def _save_end(self, record: Record) -> None:
        if not await asyncio.to_thread(self.store.update, record):
            await asyncio.to_thread(self.store.delete, record["id"])
        self._live.pop(record["id"], None)
