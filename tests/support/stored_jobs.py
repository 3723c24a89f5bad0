"""Keepers on real stores, and the stores of versions 1 and 2."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.job import StoredJob
from impasto.server.stored_jobs.keeper import JobKeeper

NOW = 2**33  # so far ahead that nothing expires
VERSION_1 = Path(__file__).parents[1] / "server" / "store_v1"
VERSION_2 = VERSION_1.with_name("store_v2")
VERSION_1_MODEL = "impasto-tests/wan22-5b"


def copy_of_version_1(folder):
    """Copies that store to the folder, and returns what its server last said of its jobs."""
    shutil.copytree(VERSION_1 / "store", folder, dirs_exist_ok=True)
    return json.loads((VERSION_1 / "answers.json").read_text())


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "jobs.sqlite", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


class Front:
    """A server's keeper and store, without the server."""

    def __init__(self, folder, address="here", store_class=JobStore, destinations=()):
        self._open = lambda: store_class(folder, "wan", address, destinations)
        self._start()

    def _start(self):
        self.store = self._open()
        self.keeper = JobKeeper(self.store, 60)
        self.keeper.check(NOW)

    def restart(self):
        """A crash, unless the keeper was stopped."""
        self.store.close()
        self._start()

    def add(self, *job_ids, uploads=None, **fields):
        for job_id in job_ids:
            record = dict(id=job_id, status="queued", expires_at=None)
            self.keeper.add(StoredJob(record, {"prompt": job_id}, uploads or Uploads(), **fields))

    def start_next(self):
        job = self.keeper.start_next(NOW)
        return job and job.id

    def complete(self, job_id):
        self.keeper.complete(job_id, {}, self.store.write_file(job_id, job_id.encode()), NOW)

    def statuses(self):
        return {record["id"]: record["status"] for record in self.store.listed()}
