"""Which failures pin a request, and which it outlives."""

import signal

import pytest

from impasto.config.stages import Stage
from impasto.engine.blame import KILLS_THAT_PIN, Blame, Failure, Point
from impasto.errors import GenerationError, OutOfMemoryError, WorkerFaultError, WorkerLostError
from impasto.executors import endings
from impasto.executors.endings import OomKills, ending
from impasto.messages import Admit, Decode, Drop, Encode, Step
from tests.support.pretend import CRASHED, KILLED, Bench

RAISED = GenerationError("raised")


@pytest.mark.parametrize(
    ("failures", "is_faulty"),
    [
        ([(CRASHED, True)], False),
        ([(CRASHED, True), (CRASHED, True)], True),
        ([(KILLED, True), (KILLED, True), (CRASHED, True)], False),
        ([(KILLED, True)] * (KILLS_THAT_PIN - 1), False),
        ([(KILLED, True)] * KILLS_THAT_PIN, True),
        ([(CRASHED, False)] * 50 + [(RAISED, True)], False),
        ([(RAISED, False), (CRASHED, True)], False),
        ([(RAISED, False), (RAISED, True)], True),
    ],
)
def test_what_proves_a_request_faulty(failures, is_faulty):
    blame = Blame()
    for error, was_alone in failures:
        blame.record(Failure(error, 0, Point(0, Stage.DENOISE, 0), was_alone, time=0))
    assert blame.is_suspect
    assert bool(blame.verdict(error)) == is_faulty


def test_a_lone_request_outlives_any_number_of_kills_at_changing_points():
    bench = Bench()
    ticket = bench.submit()
    for during in [Step, Step, Step, Encode, Decode, Decode] * 20:
        bench.until(during)
        bench.lose(0)
    bench.finish()
    assert bench.is_right(ticket)


@pytest.mark.parametrize("policy", ["fifo", "deadline"])
def test_a_request_that_is_always_killed_at_one_point_lets_others_pass_and_ends(policy):
    bench = Bench(scheduling_policy=policy, max_num_seqs=1, overlapping=frozenset())
    poison, other = bench.submit(poison=KILLED), bench.submit()
    bench.wait(1)
    losses_before_the_other = []
    other.add_done_callback(lambda _: losses_before_the_other.append(bench.losses))
    bench.finish()
    assert str(poison.exception(0)) == "the request lost its workers 8 times in a row at one point: killed"
    assert bench.is_right(other)
    assert losses_before_the_other == [2]


def test_a_crash_of_a_device_that_is_a_step_behind_is_not_laid_on_the_next_request():
    bench = Bench(device="cuda", max_num_seqs=1)
    earlier, ticket = bench.submit(), bench.submit()
    bench.until(Step)
    bench.cancel(earlier)
    bench.until(Drop)
    bench.until(Admit)
    bench.lose(0, CRASHED)
    assert bench.entries[ticket.id].blame.faults_alone == 0


@pytest.mark.parametrize(
    ("status", "oom_kills", "kind"),
    [
        (-signal.SIGKILL, 0, WorkerLostError),
        (-signal.SIGTERM, 1, WorkerLostError),
        (-signal.SIGKILL, 1, OutOfMemoryError),
        (-signal.SIGSEGV, 0, WorkerFaultError),
        (-signal.SIGABRT, 0, WorkerFaultError),
        (3, 0, WorkerFaultError),
    ],
)
def test_how_a_worker_ended_is_read_from_its_status_and_the_kernels_count(status, oom_kills, kind, vmstat):
    count = OomKills()
    vmstat.write_text(f"pgfault 9\noom_kill {7 + oom_kills}\n")
    count.read()
    assert type(ending("the worker", status, count)) is kind


def test_an_old_kill_for_memory_explains_no_new_one(vmstat):
    count = OomKills()
    vmstat.write_text("oom_kill 8\n")
    for _ in range(60):
        count.read()
    assert type(ending("the worker", -signal.SIGKILL, count)) is WorkerLostError


@pytest.fixture
def vmstat(tmp_path, monkeypatch):
    monkeypatch.setattr(endings, "_VMSTAT", path := tmp_path / "vmstat")
    path.write_text("oom_kill 7\n")
    return path
