"""The copies of ended video jobs in the output store. Until a clip is copied, the video store is its spool."""

import asyncio
import io
import json
import logging
import time
from contextlib import suppress
from typing import Any

from impasto.errors import StorageError
from impasto.server.job_store import JobStore
from impasto.server.outputs import layout
from impasto.server.outputs.backend import read
from impasto.server.outputs.store import OutputStore
from impasto.server.stored_jobs.clips import checksum_of
from impasto.server.stored_jobs.files import as_storage_error, write_whole
from impasto.server.stored_jobs.job import Record, Visible, is_visible
from impasto.server.stored_jobs.salvage import checked_job
from impasto.server.stored_jobs.store_thread import StoreThread

logger = logging.getLogger(__name__)

Row = dict[str, Any]  # of the table `jobs`

_PLAIN_COLUMNS = ("model", "customer", "clip_checksum")
_JSON_COLUMNS = ("record", "request")


class JobCopies:
    """The copies of one model's jobs. Its public methods run on the server's event loop."""

    def __init__(self, outputs: OutputStore, jobs: JobStore, thread: StoreThread) -> None:
        self._outputs = outputs
        self._backend = outputs.backend
        self._jobs = jobs
        self._thread = thread
        self._downloads: dict[str, asyncio.Task[None]] = {}

    async def update(self, job_id: str) -> None:
        """Makes the output store agree with the video store about a job."""
        if not layout.is_job_id(job_id):
            return
        if row := await self._thread.call(self._jobs.row, job_id):
            await self._outputs.change(self._upload, row)
            if await self._thread.call(self._jobs.row, job_id):  # or it was deleted meanwhile
                return
        await self._outputs.change(self._delete, job_id)

    async def record(self, job_id: str, visible: Visible) -> Record | None:
        row = await self._find(job_id)
        return json.loads(row["record"]) if row and is_visible(row["customer"], visible) else None

    async def bring_back(self, job_id: str) -> None:
        """Puts a job and its clip in the video store, if there is a copy. Requests for one job share the download."""
        if job_id not in self._downloads:
            self._downloads[job_id] = asyncio.create_task(self._bring_back(job_id))
        await asyncio.shield(self._downloads[job_id])

    def forget(self, job_id: str) -> None:
        """Keeps a download from bringing back a job that is about to be deleted."""
        self._downloads.pop(job_id, None)

    async def _bring_back(self, job_id: str) -> None:
        try:
            row = await self._find(job_id)
            if row is None or job_id not in self._downloads:
                return
            await self._thread.call_unless_hung(self._jobs.take_in, row)  # first, so that the clip has an expiry
            await self._outputs.fetch(self._download, job_id)
            if await self._thread.call_unless_hung(self._jobs.row, job_id) is None:
                await self._thread.call_unless_hung(self._jobs.delete, job_id)  # for its clip
        finally:
            self.forget(job_id)

    async def _find(self, job_id: str) -> Row | None:
        if not layout.is_job_id(job_id):
            return None
        if await self._thread.call_unless_hung(self._jobs.outbox.is_copy_stale, job_id):
            return None
        document = await self._outputs.look_up(read, self._backend, layout.record_key(job_id))
        if document is None:
            return None
        row = _row_of(job_id, document)
        if row is None:
            raise StorageError("the job's record in the output store is damaged")
        return row if row["model"] == self._jobs.model and row["expires_at"] > time.time() else None

    def _upload(self, row: Row) -> None:
        """The expiry goes first, so that nothing is left for ever, and the record last, so that it has its clip."""
        job_id = row["id"]
        self._backend.put(layout.expiry_key(job_id, row["expires_at"]), io.BytesIO())
        if row["clip_checksum"]:
            self._upload_clip(job_id, row["clip_checksum"])
        document = {name: row[name] for name in _PLAIN_COLUMNS}
        document |= {name: json.loads(row[name]) for name in _JSON_COLUMNS}
        self._backend.put(layout.record_key(job_id), io.BytesIO(json.dumps(document).encode()))
        self._outputs.expect_expiry(row["expires_at"])

    def _upload_clip(self, job_id: str, checksum: str) -> None:
        clip = self._jobs.file(job_id)
        with as_storage_error("the video's file cannot be read"), suppress(FileNotFoundError):
            if checksum_of(clip) == checksum:
                with clip.open("rb") as file:
                    self._backend.put(layout.clip_key(job_id), file)
                return
        logger.error("The clip of %s is missing or damaged, so the output store gets only its record", job_id)

    def _download(self, job_id: str) -> None:
        with as_storage_error("the video could not be stored"), self._backend.reading(layout.clip_key(job_id)) as clip:
            if clip is not None:
                write_whole(self._jobs.file(job_id), clip, self._jobs.folder / "drafts")

    def _delete(self, job_id: str) -> None:
        document = read(self._backend, layout.record_key(job_id))
        self._backend.delete(layout.record_key(job_id))
        self._backend.delete(layout.clip_key(job_id))
        if document and (row := _row_of(job_id, document)):  # otherwise its marker goes when it is due
            self._backend.delete(layout.expiry_key(job_id, row["expires_at"]))


def _row_of(job_id: str, document: bytes) -> Row | None:
    """None if the document is not that of this ended job."""
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(document)
        row = {name: fields[name] for name in _PLAIN_COLUMNS}
        row |= {name: json.dumps(fields[name]) for name in _JSON_COLUMNS}
        return checked_job(row | dict(id=job_id, origin="", owner="", expires_at=float(fields["record"]["expires_at"])))
    return None
