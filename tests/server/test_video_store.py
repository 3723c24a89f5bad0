"""A store that is lost, damaged or replaced under its server, and clips that are damaged in it."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from impasto.errors import StorageError
from impasto.media.videos import encode_video
from impasto.request import Sound
from impasto.server.bodies.uploads import Uploads
from impasto.server.job_store import JobStore
from impasto.server.stored_jobs.attempts import Phase
from impasto.server.stored_jobs.clips import checksum_of, plays_whole
from tests.support.stored_jobs import NOW, Front, copy_of_version_1, sql

PAGE = 4096
UPLOADS = Uploads([bytes(range(256)) * 80], b"mask")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "store" / "jobs.sqlite"


@pytest.fixture
def front(file, tmp_path):
    """With a job of each kind, and a backup from before the last two."""
    front = Front(file.parent)
    front.add("done")
    front.complete(front.start_next())
    shutil.copy(file, tmp_path / "backup")
    front.add("running", "queued", uploads=UPLOADS, caller={"x-request-id": "mine"})
    front.keeper.advance(front.start_next(), Phase.RUNNING)
    yield front
    front.store.close()


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def change(file, old, new):
    """In place, where SQLite's own checks see nothing."""
    overwrite(file, 0, file.read_bytes().replace(old, new))


def another_store(file):
    JobStore(other := file.parents[1] / "other", "wan", "there").close()
    sql(other, "UPDATE stamp SET writes = 1000")
    return other / file.name


# What is done to the file, the reason that is given, and whether a file is set aside.
DAMAGE = {
    "deleted": (lambda file: file.unlink(), "deleted", False),
    "folder deleted": (lambda file: shutil.rmtree(file.parent), "deleted", False),
    "emptied": (lambda file: os.truncate(file, 0), "emptied", False),
    "halved": (lambda file: os.truncate(file, file.stat().st_size // 2), "damaged", True),
    "a byte short": (lambda file: os.truncate(file, file.stat().st_size - 1), "cut short", True),
    "no header": (lambda file: overwrite(file, 0, b"x" * 100), "damaged", True),
    "no index": (lambda file: overwrite(file, 2 * PAGE, bytes(PAGE)), "damaged", True),
    "no table": (lambda file: sql(file.parent, "DROP TABLE stamp"), "damaged", True),
    "a record's key changed": (lambda file: change(file, b'"status"', b'"statuc"'), "cannot be read", True),
    "zeros in a record": (lambda file: change(file, b'"status"', bytes(8)), "cannot be read", True),
    "an attempt's key changed": (lambda file: change(file, b'"furthest"', b'"furthesu"'), "cannot be read", True),
    "another moved in": (lambda file: another_store(file).rename(file), "replaced", False),
    "another copied over": (lambda file: shutil.copy(another_store(file), file), "replaced", False),
    "a backup copied over": (lambda file: shutil.copy(file.parents[1] / "backup", file), "replaced", False),
    "version 1 copied over": (lambda file: copy_of_version_1(file.parent), "replaced", False),
}


@pytest.mark.parametrize(("damage", "reason", "sets_aside"), DAMAGE.values(), ids=DAMAGE)
def test_damage_shows_at_one_check_and_is_mended_at_the_next(damage, reason, sets_aside, front, file):
    damage(file)
    damaged = [file.read_bytes()] if sets_aside else []
    front.keeper.check(NOW)
    assert reason in front.keeper.trouble
    assert front.start_next() is None
    with pytest.raises(StorageError, match=reason):
        front.add("refused")
    front.keeper.check(NOW)
    assert front.keeper.trouble is None
    assert [each.read_bytes() for each in file.parent.glob("*.damaged-*")] == damaged
    front.restart()
    assert front.statuses().keys() == {"done", "running", "queued"}
    assert [front.store.uploads(job_id) for job_id in ("running", "queued")] == [UPLOADS] * 2
    assert front.keeper.jobs["running"].attempts.crashes == 1
    assert front.keeper.jobs["queued"].caller == {"x-request-id": "mine"}


def test_a_job_is_not_taken_for_deleted_when_a_backup_lacks_it(front, file, tmp_path):
    shutil.copy(tmp_path / "backup", file)
    front.complete("running")
    front.keeper.check(NOW)
    assert front.statuses() == {"done": "completed", "running": "completed", "queued": "queued"}
    assert front.store.file("running").read_bytes() == b"running"


def test_a_record_that_cannot_be_read_is_damage_too(front, file):
    sql(file.parent, "UPDATE jobs SET record = '{' WHERE id = 'done'")
    with pytest.raises(StorageError, match="cannot be read"):
        front.statuses()
    for _ in range(2):
        front.keeper.check(NOW)
    assert front.statuses().keys() == {"done", "running", "queued"}


def test_a_server_that_starts_with_no_database_has_the_clips_that_were_not_deleted(front, file):
    front.complete("running")
    front.complete(front.start_next())
    front.keeper.delete("running")
    (file.parent / "queued.json").write_text('{"id": "que')
    file.unlink()
    front.restart()
    assert front.statuses() == {"done": "completed"}
    assert front.store.clip_checksum("done") == checksum_of(front.store.file("done"))


def test_the_jobs_of_a_deleted_database_are_read_from_the_file_that_is_still_open(front, file):
    front.keeper.fail("running", "timeout", "too late", NOW)
    file.unlink()
    for _ in range(2):
        front.keeper.check(NOW)
    assert front.statuses() == {"done": "completed", "running": "failed", "queued": "queued"}


def test_a_server_starts_on_a_store_with_text_that_cannot_be_decoded(front, file):
    sql(file.parent, "UPDATE jobs SET owner = CAST(x'ff' AS TEXT) WHERE id = 'done'")
    front.restart()
    assert front.statuses().keys() == {"done", "running", "queued"}


def test_a_server_that_starts_on_a_store_cut_short_fails_the_job_that_lost_its_inputs(front, file):
    front.store.close()
    os.truncate(file, file.stat().st_size - 2 * PAGE)
    front.restart()
    front.complete(front.start_next())
    assert front.start_next() is None
    assert front.statuses() == {"done": "completed", "running": "completed", "queued": "failed"}
    assert len(list(file.parent.glob("*.damaged-*"))) == 1


def test_servers_that_share_a_damaged_store_mend_it_once_and_each_keeps_its_jobs(front, file):
    other = Front(file.parent, "there")
    other.add("theirs", uploads=UPLOADS)
    overwrite(file, 0, b"x" * 100)
    for each in (front, other) * 2:
        each.keeper.check(NOW)
    assert (front.statuses().keys(), other.statuses().keys()) == ({"done", "running", "queued"}, {"theirs"})
    assert len(list(file.parent.glob("*.damaged-*"))) == 1


def test_a_deleted_lock_is_taken_again_so_no_other_server_adopts_the_jobs(front, file):
    shutil.rmtree(file.parent / "locks")
    for _ in range(2):
        front.keeper.check(NOW)
    assert (front.keeper.trouble, Front(file.parent, "there").keeper.jobs) == (None, {})


@pytest.mark.parametrize(
    ("offset", "data", "reason"),
    [(18, b"\x03", "readonly"), (63, b"\x04", "a newer Impasto wrote it, in version 4")],
    ids=["read-only", "later version"],
)
def test_a_store_that_must_not_be_written_shows_and_is_left_alone(offset, data, reason, front, file):
    """These are bytes of SQLite's header. The first makes a file read-only even for root."""
    sound = file.read_bytes()
    overwrite(file, offset, data)
    changed = file.read_bytes()
    for _ in range(3):
        front.keeper.check(NOW)
        assert reason in front.keeper.trouble
    assert file.read_bytes() == changed
    file.write_bytes(sound)
    front.keeper.check(NOW)
    assert front.start_next() == "queued"


def test_a_disk_with_room_for_a_row_but_not_for_a_clip_is_full(front, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    front.keeper.check(NOW)
    assert front.keeper.trouble == "the disk is full: 1024 KB are free"


def test_a_clip_with_no_checksum_is_found_out_wherever_it_is_cut(tmp_path):
    random = np.random.default_rng(0)
    sound = Sound(random.random((1, 6000), np.float32) - 0.5, 16000)
    whole = encode_video(random.integers(0, 256, (9, 32, 48, 3), np.uint8), 24, sound)
    (clip := tmp_path / "clip.mp4").write_bytes(whole)
    assert (plays_whole(clip, 9), plays_whole(clip, 5)) == (True, False)
    for size in [*range(0, len(whole), 499), len(whole) - 1]:
        clip.write_bytes(whole[:size])
        assert not plays_whole(clip, 9), size


def test_a_deleted_database_gives_back_the_jobs_that_it_gained_while_it_was_open(tmp_path):
    front = Front(tmp_path)
    job_ids = [f"job{number}" for number in range(40)]
    for job_id in job_ids:
        front.add(job_id)
        front.keeper.fail(job_id, "generation_failed", "long enough to fill pages " * 20, NOW)
    (tmp_path / "jobs.sqlite").unlink()
    for _ in range(2):
        front.keeper.check(NOW)
    assert front.statuses() == dict.fromkeys(job_ids, "failed")
    assert [each.name for each in tmp_path.glob("jobs*")] == ["jobs.sqlite"]


def test_a_job_whose_attempts_were_damaged_while_no_server_ran_is_kept(front, file):
    front.store.close()
    change(file, b'"furthest"', b'"furthesu"')
    front.restart()
    assert (front.keeper.trouble, front.start_next()) == (None, "running")
    assert front.statuses().keys() == {"done", "running", "queued"}
