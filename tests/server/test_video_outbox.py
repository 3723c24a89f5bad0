"""What version 3 of the video store adds, each job's customer and the outbox; and several stores in one process."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from impasto.errors import StorageError
from impasto.server.job_store import JobStore
from impasto.server.outbound.courier import Courier
from impasto.server.outputs.backend import OutputStoreError
from impasto.server.outputs.store import OutputStore
from impasto.server.stored_jobs.attempts import Phase
from impasto.server.stored_jobs.job import StoredJob
from impasto.server.stored_jobs.outbox import OUTPUT_STORE
from impasto.server.stored_jobs.store_thread import StoreThread
from impasto.server.video_jobs import VideoJobs
from tests.support.stored_jobs import NOW, Front, sql


def owed(front, destination="hook", now=NOW):
    return [(each.job_id, each.status) for each in front.store.outbox.due(destination, now, 100)[0]]


def delete_database(folder):
    (folder / "jobs.sqlite").unlink()


def overwrite_database(folder):
    (folder / "jobs.sqlite").write_bytes(b"not a database" * 1000)


@pytest.mark.parametrize("harm", [delete_database, overwrite_database])
def test_customers_and_events_outlast_the_database(harm, tmp_path):
    front = Front(tmp_path, destinations=["hook"])
    front.add("done", "open", customer="ada")
    front.add("nobody's")
    front.complete("done")
    harm(tmp_path)
    front.keeper.check(NOW)
    front.keeper.check(NOW)
    front.restart()
    assert sorted(each["id"] for each in front.store.listed(["ada"])) == ["done", "open"]
    assert {job.id: job.customer for job in front.store.load()} == {"open": "ada", "nobody's": None}
    assert "ada" not in str(front.store.listed())
    assert owed(front) == [("done", "completed")]


def test_the_event_of_a_failed_job_is_salvaged_once(tmp_path):
    front = Front(tmp_path, destinations=["hook"])
    front.add("a", customer="ada")
    front.keeper.fail("a", "timeout", "too slow", NOW)
    delete_database(tmp_path)
    front.keeper.check(NOW)
    front.keeper.check(NOW)
    assert (owed(front), len(front.store.listed(["ada"]))) == ([("a", "failed")], 1)


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, "abc"), (["ada"], "a"), ({"bob", None}, "bc"), ([None], "c"), ([], "")]
)
def test_only_the_visible_customers_jobs_are_found_even_from_memory(visible, expected, tmp_path):
    jobs = VideoJobs(None, None, JobStore(tmp_path, "wan", "here"), "wan", 60)
    for job_id, customer in dict(a="ada", b="bob", c=None).items():
        jobs._keeper.add(StoredJob(dict(id=job_id, expires_at=None), {}, customer=customer))

    async def found():
        answers = await asyncio.gather(*(jobs.get(job_id, visible) for job_id in "abc"), return_exceptions=True)
        assert all(isinstance(each, dict | StorageError | None) for each in answers)
        return "".join(each["id"] for each in answers if isinstance(each, dict))

    assert "".join(each["id"] for each in asyncio.run(jobs.listed(visible))) == asyncio.run(found()) == expected
    delete_database(tmp_path)
    assert asyncio.run(found()) == expected


def test_an_end_is_saved_with_its_event_or_not_at_all(tmp_path):
    front = Front(tmp_path, destinations=["hook"])
    front.add("a")
    sql(tmp_path, "CREATE TRIGGER full BEFORE INSERT ON outbox BEGIN SELECT RAISE(FAIL, 'full'); END")
    front.complete("a")
    assert (front.statuses(), owed(front)) == ({"a": "queued"}, [])
    sql(tmp_path, "DROP TRIGGER full")
    front.keeper.check(NOW)
    front.keeper.check(NOW)
    assert (front.statuses(), owed(front)) == ({"a": "completed"}, [("a", "completed")])


def test_the_failures_that_a_new_server_finds_have_their_events(tmp_path):
    front = Front(tmp_path, destinations=["hook"])
    front.add("fatal")
    while front.start_next():
        front.keeper.advance("fatal", Phase.RUNNING)
        front.restart()
    front.add("lost inputs")
    sql(tmp_path, "UPDATE jobs SET inputs_checksum = 'lost'")
    front.restart()
    assert front.start_next() is None
    assert owed(front) == [("fatal", "failed"), ("lost inputs", "failed")]


def test_an_heir_takes_over_the_events_of_deleted_jobs_too_and_drops_those_of_other_addresses(tmp_path):
    front = Front(tmp_path, destinations=["hook", "removed"])
    front.add("a")
    front.complete("a")
    front.keeper.delete("a")
    (delivery,), _ = front.store.outbox.due("hook", NOW, 1)
    front.store.outbox.settle(delivery, NOW + 3600)
    assert owed(front) == owed(Front(tmp_path, "neighbour"), now=2 * NOW) == []
    front.store.close()
    heir = Front(tmp_path, "heir", destinations=["hook"])
    assert heir.store.outbox.resume(["hook"]) == 1
    assert (owed(heir), owed(heir, "removed")) == ([("a", "completed")], [])


def test_a_server_without_the_output_store_keeps_what_that_is_owed(tmp_path):
    front = Front(tmp_path, destinations=[OUTPUT_STORE])
    front.add("a")
    front.complete("a")
    front.store.close()
    heir = Front(tmp_path, "heir", destinations=[])
    assert (heir.store.outbox.resume([]), owed(heir, OUTPUT_STORE)) == (0, [("a", "completed")])


def test_a_store_that_is_known_to_be_down_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.server.outputs.store._DOUBTFUL_SECONDS", 0.01)
    store = OutputStore(str(tmp_path))
    store.trouble = "it does not answer"
    with pytest.raises(OutputStoreError, match="does not answer"):
        asyncio.run(store.look_up(threading.Event().wait, 5))


def test_an_event_waits_for_the_first_try_at_the_upload_but_not_for_long(tmp_path):
    front = Front(tmp_path, destinations=["hook", OUTPUT_STORE])
    front.add("a")
    front.complete("a")
    assert (owed(front), owed(front, now=NOW + 16)) == ([], [("a", "completed")])
    (upload,), _ = front.store.outbox.due(OUTPUT_STORE, NOW, 1)
    front.store.outbox.settle(upload, NOW + 1)
    assert owed(front) == [("a", "completed")]


def test_a_delivery_that_raises_is_kept_and_stops_no_other(tmp_path, caplog):
    front = Front(tmp_path, destinations=["hook"])
    front.add("faulty", "sound")
    front.complete("faulty")
    front.complete("sound")

    async def deliver(delivery):
        assert delivery.job_id == "sound"

    async def run_until_both_are_tried():
        tried = asyncio.Queue()
        courier = Courier("hook", deliver, front.store.outbox, StoreThread())
        running = asyncio.create_task(courier.run(lambda: tried.put_nowait(None)))
        await tried.get(), await tried.get()
        running.cancel()

    asyncio.run(run_until_both_are_tried())
    assert sql(tmp_path, "SELECT job, tries FROM outbox") == [("faulty", 1)]
    assert "A delivery for faulty met an internal error" in caplog.text


def test_closing_one_store_leaves_anothers_transaction_its_lock(tmp_path):
    """Closing any descriptor of a file drops the whole process's locks on it."""
    first, second = JobStore(tmp_path, "wan", "a"), JobStore(tmp_path, "ltx", "b")
    intrude = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    with ThreadPoolExecutor() as pool, first._database.writing():
        wait([pool.submit(second.close)], 0.2)
        other = subprocess.run([sys.executable, "-c", intrude, tmp_path / "jobs.sqlite"], capture_output=True)
    assert f"{sqlite3.OperationalError.__name__}: database is locked".encode() in other.stderr


def test_closed_jobs_leave_no_thread_and_free_their_address(tmp_path):
    before = set(threading.enumerate())
    jobs = VideoJobs(None, None, JobStore(tmp_path, "wan", "here"), "wan", 60)
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "impasto-store"]
    asyncio.run(jobs.close())
    thread.join(60)
    assert not thread.is_alive()
    assert JobStore(tmp_path, "wan", "here").listed() == []
