"""Which stored jobs a crash counts against, on a real store."""

import pytest

from impasto.errors import StorageError
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.attempts import Attempts, Phase
from tests.support.stored_jobs import NOW, Front, sql

MANY = 5  # more than the crashes that fail a job


class FillingStore(JobStore):
    """Its disk is full while a file called `full` lies in it."""

    def save(self, job):
        self._need_room()
        return super().save(job)

    def check(self):
        self._need_room()
        super().check()

    def _need_room(self):
        if (self.folder / "full").exists():
            raise StorageError("the disk is full")


@pytest.fixture
def front(tmp_path):
    front = Front(tmp_path, store_class=FillingStore)
    yield front
    front.store.close()


def run_until(front, job_id, phase, steps=0):
    assert front.start_next() == job_id
    front.keeper.advance(job_id, phase, steps)


@pytest.mark.parametrize("phase", [Phase.DECODING, Phase.RUNNING, Phase.ENCODING])
def test_a_job_that_always_crashes_at_one_point_fails_at_the_fifth_start(phase, front):
    front.add("guilty", "next")
    for _ in range(4):
        run_until(front, "guilty", phase)
        front.restart()
    error = front.store.get("guilty")["error"]
    assert error["code"] == "generation_failed"
    assert "the server went down 4 times while it worked on this job" in error["message"]
    assert front.start_next() == "next"


def test_after_a_crash_in_company_each_suspect_runs_alone_and_new_jobs_wait(front):
    front.add("a", "b", "c")
    for job_id in "ab":
        run_until(front, job_id, Phase.RUNNING)
    front.restart()
    front.add("d")
    for job_id in "ab":
        run_until(front, job_id, Phase.RUNNING)
        assert front.keeper.jobs[job_id].attempts.crashes_alone == 0
        assert front.start_next() is None
        front.complete(job_id)
    for job_id in "cd":
        run_until(front, job_id, Phase.RUNNING)


def test_jobs_are_decoded_one_at_a_time_in_their_order(front):
    front.add("a", "b")
    assert [front.start_next(), front.start_next()] == ["a", None]
    front.keeper.advance("a", Phase.RUNNING)
    assert front.start_next() == "b"


def test_after_a_restart_a_customers_job_does_not_wait_for_anothers_backlog(front):
    front.add("a1", "a2", "a3", "a4", customer="acme")
    front.add("z1", "z2", customer="zed")
    front.restart()
    for job_id in ("a1", "z1", "a2", "z2", "a3", "a4"):
        run_until(front, job_id, Phase.WAITING)


def test_a_job_that_comes_further_now_and_then_outlives_any_number_of_crashes(front):
    front.add("long")
    for crash in range(3 * MANY):
        run_until(front, "long", Phase.RUNNING, steps=crash // 3)
        front.restart()
    assert front.start_next() == "long"


def stop(front):
    run_until(front, "job", Phase.RUNNING)
    front.keeper.stop()


def stop_on_a_full_disk(front):
    run_until(front, "job", Phase.RUNNING)
    (front.store.folder / "full").touch()
    front.keeper.stop()
    (front.store.folder / "full").unlink()


def be_killed_in_the_drain(front):
    front.keeper.stop()
    run_until(front, "job", Phase.ENCODING)


def wait_in_the_queue(front):
    run_until(front, "job", Phase.RUNNING)
    front.keeper.advance("job", Phase.WAITING)


def load_the_model(front):
    assert "job" in front.keeper.jobs


@pytest.mark.parametrize("life", [stop, stop_on_a_full_disk, be_killed_in_the_drain, wait_in_the_queue, load_the_model])
def test_an_end_that_the_job_had_no_part_in_does_not_count_even_against_a_suspect(life, front):
    front.add("job")
    run_until(front, "job", Phase.RUNNING)
    front.restart()
    for _ in range(MANY):
        life(front)
        front.restart()
    assert front.keeper.jobs["job"].attempts == Attempts(crashes=1, furthest=(Phase.RUNNING, 0))


def test_no_job_begins_while_its_attempt_cannot_be_recorded_and_no_crash_is_forgotten(front, tmp_path):
    front.add("guilty")
    for _ in range(4):
        (tmp_path / "full").touch()
        assert (front.start_next(), front.keeper.trouble) == (None, "the disk is full")
        front.restart()
        assert front.start_next() is None
        (tmp_path / "full").unlink()
        front.keeper.check(NOW)
        run_until(front, "guilty", Phase.RUNNING)
        front.restart()
    assert front.statuses() == {"guilty": "failed"}


def test_a_verdict_that_cannot_be_saved_stands_at_the_next_start(front, tmp_path):
    front.add("guilty")
    for crash in range(4):
        run_until(front, "guilty", Phase.RUNNING)
        if crash == 3:
            (tmp_path / "full").touch()
        front.restart()
    assert front.keeper.jobs["guilty"].record["status"] == "failed"
    (tmp_path / "full").unlink()
    front.restart()
    assert front.statuses() == {"guilty": "failed"}


def test_an_end_that_cannot_be_saved_is_shown_and_saved_later(front, tmp_path):
    front.add("job")
    run_until(front, "job", Phase.ENCODING)
    (tmp_path / "full").touch()
    front.complete("job")
    assert front.statuses() == {"job": "queued"}
    assert front.keeper.freshest(front.store.get("job"))["status"] == "completed"
    (tmp_path / "full").unlink()
    front.keeper.check(NOW)
    assert (front.statuses(), front.keeper.trouble, front.keeper.jobs) == ({"job": "completed"}, None, {})


def test_a_job_that_another_server_deletes_is_dropped_with_its_clip(front, tmp_path):
    front.add("running", "encoding", "waiting")
    run_until(front, "running", Phase.RUNNING)
    run_until(front, "encoding", Phase.ENCODING)
    JobStore(tmp_path, "wan", "there").delete("running", "encoding", "waiting")
    front.keeper.advance("running", Phase.RUNNING, 1)
    front.complete("encoding")
    assert (front.start_next(), front.keeper.jobs) == (None, {})
    assert [*tmp_path.glob("*.mp4"), *tmp_path.glob("running/*")] == []


def test_the_caller_and_the_uploads_outlast_a_restart(front):
    caller, uploads = {"x-request-id": "mine"}, Uploads([b"a", b"b"], b"mask", [b"voice"])
    front.add("traced", uploads=uploads, caller=caller)
    front.add("plain")
    front.restart()
    job = front.keeper.start_next(NOW)
    assert (job.caller, job.uploads, front.keeper.jobs["plain"].caller) == (caller, uploads, {})


@pytest.mark.parametrize("damage", ["UPDATE inputs SET data = x'00'", "DELETE FROM inputs"])
def test_a_job_never_runs_with_other_inputs_than_its_own(damage, front, tmp_path):
    front.add("job", uploads=Uploads([b"picture"]))
    sql(tmp_path, damage)
    front.restart()
    assert front.start_next() is None
    assert front.store.get("job")["error"]["code"] == "storage_failed"
