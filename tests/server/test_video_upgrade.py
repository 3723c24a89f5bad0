"""The store that the release with version 1 wrote, and its way to version 2."""

import json
import multiprocessing
import os
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from impasto.errors import ConfigError
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.attempts import Attempts
from tests.support.stored_jobs import VERSION_1, VERSION_1_MODEL, copy_of_version_1, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def contents(folder):
    """All that version 1 stored, but for the owner, which changes at any start."""
    jobs = sql(folder, "SELECT position, id, model, origin, request, record, expires_at FROM jobs ORDER BY position")
    clips = {clip.name: clip.read_bytes() for clip in folder.glob("*.mp4")}
    return jobs, sql(folder, "SELECT * FROM inputs ORDER BY job, kind, position"), clips


@pytest.fixture
def before(tmp_path):
    copy_of_version_1(tmp_path)
    assert sql(tmp_path, "PRAGMA user_version") == [(1,)]
    return contents(tmp_path)


def upgrade(folder, address="here"):
    return JobStore(folder, VERSION_1_MODEL, address)


def status_of_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def test_every_record_input_and_clip_is_kept(before, tmp_path):
    store = upgrade(tmp_path)
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(2,)], before)
    assert list(map(len, before)) == [6, 2, 2]
    assert store.listed() == json.loads((VERSION_1 / "answers.json").read_text())
    assert [(job.caller, job.attempts) for job in store.load()] == [({}, Attempts())] * 3


def test_a_kill_before_any_statement_leaves_version_1_whole(before, tmp_path):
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
        assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(1,)], before)
    assert (status, kills > 15) == (0, True)
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(2,)], before)


@pytest.mark.parametrize("room", [0, 5000, 40960])
def test_a_full_disk_stops_the_start_and_leaves_version_1_whole(room, before, tmp_path):
    """A limit on file sizes stops the journal's first write, a later one, or the database's growth."""

    def upgrade_in_vain():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(ConfigError, match="--video-store"):
            upgrade(tmp_path)

    assert status_of_child(upgrade_in_vain) == 0
    assert (sql(tmp_path, "PRAGMA user_version"), contents(tmp_path)) == ([(1,)], before)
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
    sql(tmp_path, "PRAGMA user_version = 3")
    file = (tmp_path / "jobs.sqlite").read_bytes()
    with pytest.raises(ConfigError, match="a newer Impasto wrote it, in version 3; this one reads 2"):
        upgrade(tmp_path)
    assert (tmp_path / "jobs.sqlite").read_bytes() == file
