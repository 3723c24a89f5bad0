"""Decides what is recorded of video jobs and when, which may run, and which has failed for good.

It has no thread or clock, and does its I/O through a `Store`, so a simulation can drive it as the server does:

    keeper.check(now)                         # at the start, and every few seconds
    keeper.add(job)
    while job := keeper.start_next(now):      # once the model is loaded, and after any other call
        ...                                   # decode its inputs
        keeper.advance(job.id, Phase.RUNNING) # before it is submitted, and then as it goes on
        keeper.complete(job.id, {}, checksum, now)
    keeper.stop()                             # on a signal; after a crash there is only a new keeper
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from impasto.errors import StorageError
from impasto.server.stored_jobs.attempts import Phase
from impasto.server.stored_jobs.job import Record, Store, StoredJob

logger = logging.getLogger(__name__)


class JobKeeper:
    """One server's jobs, from their acceptance until their end is stored. Only `add` and `delete` raise."""

    def __init__(self, store: Store, lifetime: float) -> None:
        self.jobs: dict[str, StoredJob] = {}  # fresher than the store; a job that leaves unended has been deleted
        self.trouble: str | None = None  # why the store cannot be relied on
        self._store = store
        self._lifetime = lifetime
        self._started: dict[str, Phase] = {}  # the jobs that have been given their turn, and have not ended
        self._has_loaded = False
        self._is_stopping = False

    def add(self, job: StoredJob) -> None:
        """Accepts a job, once it is in the store."""
        assert job.uploads is not None
        with self._noting_trouble():
            self._store.add(job.record, job.request, job.uploads, job.caller, job.customer)
        self.jobs[job.id] = job

    def delete(self, job_id: str) -> None:
        with self._noting_trouble():
            self._store.delete(job_id)
        self._forget(job_id)

    def withdraw(self, job_id: str) -> None:
        """Takes back a job whose client has gone before it was answered, if it was added at all."""
        if job_id in self.jobs:
            with suppress(StorageError):
                self.delete(job_id)

    def freshest(self, stored: Record) -> Record:
        """A record as clients should see it, from the store's, which lacks progress and ends that are not saved."""
        job = self.jobs.get(stored["id"])
        return dict(job.record) if job else stored

    def start_next(self, now: float) -> StoredJob | None:
        """The next job that may begin now, with its attempt on record and its uploads read.

        None begins while the store is in trouble, since a crash that cannot be counted could repeat for ever.
        """
        with suppress(StorageError), self._noting_trouble():
            while not self.trouble and (job := self._next_in_turn()):
                if self._begin(job, now):
                    return job
        return None

    def advance(self, job_id: str, phase: Phase, steps: int = 0) -> None:
        """Records what a started job is about to do, or that it only waits. It goes on even if that fails."""
        if job_id not in self._started:
            return
        self._started[job_id] = phase
        job = self.jobs[job_id]
        with suppress(StorageError), self._noting_trouble():
            if phase is Phase.WAITING:
                self._release(job)
            elif (job.attempts.phase, job.attempts.steps) != (phase, steps):
                self._record(job, phase, steps)

    def complete(self, job_id: str, details: Record, clip_checksum: str, now: float) -> None:
        """Ends a job whose clip has been written. The details are added to its record."""
        if job := self.jobs.get(job_id):
            job.clip_checksum = clip_checksum
            self._end(job, details | {"status": "completed", "progress": 100}, now)
        else:
            with suppress(StorageError):
                self.delete(job_id)  # for its clip, which came after the job was deleted

    def fail(self, job_id: str, code: str, message: str, now: float) -> None:
        if job := self.jobs.get(job_id):
            logger.error("%s failed: %s", job_id, message, extra=job.about)
            self._end(job, {"status": "failed", "error": {"code": code, "message": message}}, now)

    def stop(self) -> None:
        """Notes that the server has been told to stop, so that however it ends from now on, no job is blamed."""
        self._is_stopping = True
        for job_id in self._started:
            with suppress(StorageError), self._noting_trouble():
                self._release(self.jobs[job_id])

    def check(self, now: float) -> None:
        """Finds the store's trouble, or that it is over. Then takes up the stored jobs, and saves unsaved ends.

        Damage is mended by the check after the one that found it: a file that is being copied looks damaged too.
        """
        with suppress(StorageError), self._noting_trouble():
            if self.trouble:
                self._store.mend(list(self.jobs.values()))
            if self.trouble or not self._has_loaded:
                self._load(now)
            for job in [job for job in self.jobs.values() if job.has_ended]:
                self._save_end(job)
            self._store.check()
            if self.trouble:
                logger.info("The video store works again")
            self.trouble = None

    def _load(self, now: float) -> None:
        for job in self._store.load():
            if job.id in self.jobs:
                continue
            job.record |= {"status": "queued", "progress": 0}
            job.attempts = job.attempts.after_restart()  # until that is saved, every start judges it the same
            self.jobs[job.id] = job
            if job.attempts.is_proven_faulty:
                self.fail(job.id, "generation_failed", _verdict(job), now)
            elif job.attempts.is_suspect:
                logger.warning("%s was at work when the server went down, so it runs alone", job.id, extra=job.about)
        self._has_loaded = True

    def _next_in_turn(self) -> StoredJob | None:
        """Suspects go first, each alone. The others begin in their order, each when the last has been decoded.

        Customers take turns, or after a restart one customer's backlog would keep the others out of the model's queue.
        """
        if not self._has_loaded or Phase.DECODING in self._started.values():
            return None
        unfinished = [job for job in self.jobs.values() if not job.has_ended]
        if suspects := [job for job in unfinished if job.attempts.is_suspect]:
            return None if self._started else suspects[0]
        started = Counter(job.customer for job in unfinished if job.id in self._started)
        waiting = (job for job in unfinished if job.id not in self._started)
        return min(waiting, key=lambda job: started[job.customer], default=None)

    def _begin(self, job: StoredJob, now: float) -> bool:
        """Returns False for a job that turns out to be deleted, or to have lost its inputs."""
        if not self._record(job, Phase.DECODING):
            return False
        if job.uploads is None:
            try:
                job.uploads = self._store.uploads(job.id)
            except StorageError:
                self._release(job)
                raise
        self._started[job.id] = Phase.DECODING
        if job.uploads is None:
            self.fail(job.id, "storage_failed", "the job's input files were damaged in the store", now)
        return not job.has_ended

    def _record(self, job: StoredJob, phase: Phase, steps: int = 0) -> bool:
        """Saves how far a job has come. Returns False if another server has deleted it."""
        before = job.attempts
        job.attempts = before.at(Phase.WAITING if self._is_stopping else phase, steps)
        try:
            exists = self._store.save(job)
        except StorageError:
            job.attempts = before
            raise
        if not exists:
            self._forget(job.id)
        return exists

    def _release(self, job: StoredJob) -> None:
        if job.attempts.is_at_work:
            self._store.release(job.id)
            job.attempts = job.attempts.at(Phase.WAITING)

    def _end(self, job: StoredJob, end: Record, now: float) -> None:
        """An end that cannot be saved is held, and `check` tries again."""
        job.record |= end | {"completed_at": int(now), "expires_at": int(now + self._lifetime) + 1}
        job.uploads = None
        self._started.pop(job.id, None)
        with suppress(StorageError), self._noting_trouble():
            self._release(job)
            self._save_end(job)

    def _save_end(self, job: StoredJob) -> None:
        if not self._store.save(job):
            self._store.delete(job.id)  # for its clip
        self._forget(job.id)

    def _forget(self, job_id: str) -> None:
        self.jobs.pop(job_id, None)
        self._started.pop(job_id, None)

    @contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if str(error) != self.trouble:
                logger.error("Video jobs cannot be stored: %s", error)
            self.trouble = str(error)
            raise


def _verdict(job: StoredJob) -> str:
    return (
        f"the server went down {job.attempts.crashes} times while it worked on this job, the last"
        f" {job.attempts.crashes_alone} with no other job and no further progress, so it is not tried again;"
        " it may need more memory than the server has"
    )
