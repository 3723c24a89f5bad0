"""The stores that the releases with versions 1 and 2 wrote, and their way to version 3."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from impasto.errors import ConfigError
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.attempts import Attempts
from tests.support.stored_jobs import VERSION_1, VERSION_1_MODEL, VERSION_2, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

STORES = {1: VERSION_1, 2: VERSION_2}


def contents(folder):
    """All that version 1 stored, but for the owner, which changes at any start."""
    jobs = sql(folder, "SELECT position, id, model, origin, request, record, expires_at FROM jobs ORDER BY position")
    clips = {clip.name: clip.read_bytes() for clip in folder.glob("*.mp4")}
    return jobs, sql(folder, "SELECT * FROM inputs ORDER BY job, kind, position"), clips


@pytest.fixture(params=STORES)
def version(request):
    return request.param


@pytest.fixture
def before(version, tmp_path):
    shutil.copytree(STORES[version] / "store", tmp_path, dirs_exist_ok=True)
    assert sql(tmp_path, "PRAGMA user_version") == [(version,)]
    return contents(tmp_path)


def upgrade(folder, address="here"):
    return JobStore(folder, VERSION_1_MODEL, address)


def status_of_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def test_every_record_input_and_clip_is_kept(version, before, tmp_path):
    store = upgrade(tmp_path)
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(3,)], before)
    assert list(map(len, before)) == [6, 2, 2]
    assert store.listed() == json.loads((STORES[version] / "answers.json").read_text())
    assert store.listed([None]) == store.listed()  # none has a customer
    assert sql(tmp_path, "SELECT * FROM outbox") == []


@pytest.mark.parametrize("version", [1])
def test_the_jobs_of_version_1_have_no_caller_and_no_attempts(before, tmp_path):
    assert [(job.caller, job.attempts) for job in upgrade(tmp_path).load()] == [({}, Attempts())] * 3


@pytest.mark.parametrize("version", [2])
def test_what_version_2_added_is_kept_and_its_labels_still_restore_their_jobs(before, tmp_path):
    added = "SELECT caller, attempts, inputs_checksum, clip_checksum, identity FROM jobs, stamp ORDER BY position"
    was = sql(tmp_path, added)
    store = upgrade(tmp_path)
    assert sql(tmp_path, added) == was
    assert [job.attempts.is_at_work for job in store.load()] == [True, False, False]
    completed = store.listed()[:2]
    store.close()
    (tmp_path / "jobs.sqlite").unlink()
    assert upgrade(tmp_path).listed([None]) == completed


def test_a_kill_before_any_statement_leaves_the_old_version_whole(version, before, tmp_path):
    def upgrade_until(last):
        statements, connect = count(), sqlite3.connect

        def doomed(*arguments, **options):
            database = connect(*arguments, **options)
            database.execute("PRAGMA cache_size = 1")  # so that pages reach the file before the commit
            database.set_trace_callback(lambda _: next(statements) == last and os.kill(os.getpid(), signal.SIGKILL))
            return database

        sqlite3.connect = doomed
        upgrade(tmp_path)

    kills = 0
    while (status := status_of_child(lambda last=kills: upgrade_until(last))) == -signal.SIGKILL:
        kills += 1
        assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(version,)], before)
    assert (status, kills > 15) == (0, True)
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(3,)], before)


@pytest.mark.parametrize("room", [0, 5000, 40960])
def test_a_full_disk_stops_the_start_and_leaves_the_old_version_whole(room, version, before, tmp_path):
    """A limit on file sizes stops the journal's first write, a later one, or the database's growth."""

    def upgrade_in_vain():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(ConfigError, match="--video-store"):
            upgrade(tmp_path)

    assert status_of_child(upgrade_in_vain) == 0
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(version,)], before)
    upgrade(tmp_path)
    assert contents(tmp_path) == before


def test_servers_that_start_together_upgrade_it_once_and_one_takes_the_jobs(before, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(upgrade, [tmp_path] * 4, "abcd"))
    assert sorted(len(store.load()) for store in stores) == [0, 0, 0, 3]
    assert contents(tmp_path) == before


def test_a_running_server_of_version_1_can_go_on_with_its_own_statements(before, tmp_path):
    store = upgrade(tmp_path)
    insert = "INSERT INTO jobs (id, model, origin, owner, request, record) VALUES (?, ?, ?, ?, ?, ?)"
    sql(tmp_path, insert, "late", VERSION_1_MODEL, "old", "old", "{}", '{"id": "late"}')
    sql(tmp_path, "INSERT INTO inputs VALUES (?, ?, ?, ?)", "late", "picture", 0, b"picture")
    store.check()
    (job,) = upgrade(tmp_path, "heir").load()
    assert (job.id, job.attempts, store.uploads("late").pictures) == ("late", Attempts(), [b"picture"])


def test_a_later_version_is_refused_by_name_and_untouched(before, tmp_path):
    sql(tmp_path, "PRAGMA user_version = 4")
    file = (tmp_path / "jobs.sqlite").read_bytes()
    with pytest.raises(ConfigError, match="a newer Impasto wrote it, in version 4; this one reads 3"):
        upgrade(tmp_path)
    assert (tmp_path / "jobs.sqlite").read_bytes() == file
