"""Video jobs in a history: the real keeper, on a disk that fills up and outlives the front."""

from copy import deepcopy
from math import inf

from impasto.errors import StorageError
from impasto.server.bodies.uploads import Uploads
from impasto.server.stored_jobs.attempts import Attempts, Phase
from impasto.server.stored_jobs.job import StoredJob
from impasto.server.stored_jobs.keeper import JobKeeper

_CHECK_SECONDS = 2
_PHASE_SECONDS = 0.3  # of decoding a job's inputs, and of encoding its clip


class Disk:
    """The keeper's `Store`."""

    def __init__(self, timeline):
        self.records = {}
        self.full_until = -inf
        self.full_since = inf
        self._timeline = timeline
        self._attempts = {}

    @property
    def is_full(self):
        return self._timeline.now < self.full_until

    def fill(self, seconds):
        if not self.is_full:
            self.full_since = self._timeline.now
        self.full_until = max(self.full_until, self._timeline.now + seconds)

    def check(self):
        if self.is_full:
            raise StorageError("the disk is full")

    def add(self, record, request, uploads, caller, customer):
        self.check()
        self.records[record["id"]] = deepcopy(record)
        self._attempts[record["id"]] = Attempts()

    def load(self):
        unfinished = [record for record in self.records.values() if record["expires_at"] is None]
        return [StoredJob(dict(record), {}, None, attempts=self._attempts[record["id"]]) for record in unfinished]

    def uploads(self, job_id):
        return Uploads()

    def save(self, job):
        self.check()
        assert self.records[job.id]["expires_at"] is None, f"{job.id} has ended twice"
        self.records[job.id] = deepcopy(job.record)
        self._attempts[job.id] = job.attempts
        return True

    def release(self, job_id):
        self._attempts[job_id] = self._attempts[job_id].at(Phase.WAITING)

    def delete(self, job_id):
        raise AssertionError(f"{job_id} is settled twice, since no client deletes a job here")

    def mend(self, jobs):
        self.check()


class Jobs:
    """Takes each job through its phases, as `VideoJobs` does, for one life of the front."""

    def __init__(self, world, front):
        self.keeper = JobKeeper(world.disk, lifetime=10**6)
        self.at_work = set()
        self._world = world
        self._timeline = world.timeline
        self._front = front
        self._check()

    def add(self, job_id):
        """Whether it was accepted."""
        try:
            self.keeper.add(StoredJob(dict(id=job_id, status="queued", expires_at=None), {}))
        except StorageError:
            return False
        self._start_jobs()
        return True

    def _later(self, seconds, event, *arguments):
        self._timeline.after(seconds, lambda: self._front.is_alive and event(*arguments))

    def _check(self):
        self.keeper.check(self._timeline.now)
        self._start_jobs()
        self._later(_CHECK_SECONDS, self._check)

    def _start_jobs(self):
        while self._front.has_started and (job := self.keeper.start_next(self._timeline.now)):
            self._work(job.id, Phase.DECODING, self._submit)

    def _work(self, job_id, phase, then, *arguments):
        """Spends a while in the front, where a job that is too much for the machine ends it."""
        self.at_work.add(job_id)
        if self._world.stored_orders[job_id].ends_front_in is phase:
            self._later(_PHASE_SECONDS, self._world.restart_front, False, job_id)
        else:
            self._later(_PHASE_SECONDS, then, job_id, *arguments)

    def _submit(self, job_id):
        self.keeper.advance(job_id, Phase.RUNNING)
        order = self._world.stored_orders[job_id]
        ticket = self._world.submit(order, lambda steps, _: self._later(0, self._progress, job_id, ticket, steps))
        ticket.add_done_callback(lambda _: self._later(0, self._generated, job_id, ticket))
        self._later(0.1, self._note_waiting, job_id, ticket)
        self._start_jobs()

    def _note_waiting(self, job_id, ticket):
        if ticket.id in self._front.dispatcher.ledger.unstarted:
            self.keeper.advance(job_id, Phase.WAITING)
            self.at_work.discard(job_id)

    def _progress(self, job_id, ticket, steps):
        if ticket.done():
            return
        self.at_work.add(job_id)
        self.keeper.advance(job_id, Phase.RUNNING, steps)
        if self._world.stored_orders[job_id].ends_front_in is Phase.RUNNING:
            self._world.restart_front(False, job_id)

    def _generated(self, job_id, ticket):
        if error := ticket.exception():
            self._end(job_id, "engine", str(error))
        else:
            self.keeper.advance(job_id, Phase.ENCODING)
            self._work(job_id, Phase.ENCODING, self._write_clip)

    def _write_clip(self, job_id):
        if self._world.disk.is_full:
            self._end(job_id, "storage_failed", "the disk is full")
        else:
            self._end(job_id)

    def _end(self, job_id, *failure):
        self.at_work.discard(job_id)
        if failure:
            self.keeper.fail(job_id, *failure, self._timeline.now)
        else:
            self.keeper.complete(job_id, {}, "checksum", self._timeline.now)
        self._start_jobs()
