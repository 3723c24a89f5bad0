"""Probes, work that nobody wants, and sleep: what the engine says of itself, on a clock that the test moves."""

import pytest

from impasto.engine.sleep import ASLEEP
from impasto.errors import OvertakenError, UnavailableError
from impasto.messages import Decode, Drop, Sleep, Step, Wake
from tests.support.pretend import Bench


def started(**flags):
    bench = Bench(**flags)
    bench.finish()
    return bench


@pytest.mark.parametrize(("flags", "silent"), [({}, 0), (dict(decoder_devices="1"), 1)])
def test_an_idle_worker_that_goes_silent_shows_within_ten_seconds_and_is_replaced(flags, silent):
    bench = started(**flags)
    bench.wait(100)
    assert bench.dispatcher.trouble is None
    bench.deaf.add(silent)
    bench.wait(7)
    assert (bench.dispatcher.trouble, bench.losses) == ("the workers do not answer", 0)
    ticket = bench.submit()
    bench.wait(5)
    assert (bench.dispatcher.trouble, bench.losses) == ("the workers are restarting", 1)
    bench.finish()
    assert bench.is_right(ticket)
    assert not bench.entries[ticket.id].blame.is_suspect


def test_requests_leave_an_unresponsive_replica_and_it_serves_again_if_it_answers():
    bench = Bench(num_replicas=2, omni_lb_policy="round-robin")
    bench.wait(40)  # a start that is worth a long wait
    bench.finish()
    bench.deaf.add(0)
    bench.wait(2)
    ticket = bench.submit()
    bench.wait(5)
    assert (bench.states, bench.dispatcher.trouble) == (["unresponsive", "ready"], None)
    while bench.turn(1):
        pass
    assert ticket.result(0).replica == 1
    bench.wait(39)
    bench.turn(0)
    assert (bench.states, bench.losses) == (["ready", "ready"], 0)


def test_without_a_watchdog_nothing_is_probed():
    bench = started(watchdog_timeout=0)
    bench.wait(100)
    assert not bench.probes


@pytest.mark.parametrize("during", [Step, Decode])
def test_long_work_whose_client_has_left_holds_a_replica_no_longer_than_two_restarts(during):
    bench = started(parameters=10**11)
    huge = bench.submit(tokens=10**5)
    bench.until(during)
    bench.cancel(huge)
    small = bench.submit()
    bench.wait(20)
    assert "given up" in bench.dispatcher.replicas[0].last_error
    bench.finish()
    assert bench.is_right(small)
    assert not bench.entries[small.id].blame.is_suspect


def test_a_long_step_that_a_device_has_only_queued_is_cut_short_too():
    bench = started(parameters=10**11, device="cuda")
    huge = bench.submit(tokens=10**5)
    bench.until(Step)
    bench.cancel(huge)
    bench.until(Drop)
    bench.deaf.add(0)
    bench.turn()
    bench.wait(10)
    assert "given up" in bench.dispatcher.replicas[0].last_error


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_that_is_short_or_still_wanted_is_not_cut(device):
    bench = Bench(device=device)
    leaver, stayer = bench.submit(steps=3), bench.submit(steps=3)
    bench.until(Step)
    assert len(bench.groups[0].command.ids) == 2
    bench.cancel(leaver)
    bench.wait(50)
    bench.turn()
    bench.cancel(stayer)
    bench.wait(19)
    bench.finish()
    assert bench.is_at_rest
    assert bench.losses == 0


def test_sleep_is_answered_only_once_open_requests_have_finished_and_the_weights_have_left():
    bench = started()
    ticket = bench.submit()
    sleeps = [bench.set_asleep(True), bench.set_asleep(True)]
    bench.until(Sleep)
    assert bench.is_right(ticket)
    assert not any(each.done() for each in sleeps)
    bench.turn()
    assert [each.result(0) for each in sleeps] == [{0: "asleep"}] * 2
    assert bench.dispatcher.trouble == ASLEEP


def test_a_call_that_is_overtaken_says_so_and_the_later_one_waits_for_the_weights():
    bench = started()
    sleep, wake_up = bench.set_asleep(True), bench.set_asleep(False)
    assert isinstance(sleep.exception(0), OvertakenError)
    bench.until(Wake)
    assert (wake_up.done(), bench.dispatcher.trouble) == (False, "the model is waking up")
    again = bench.set_asleep(True)
    assert isinstance(wake_up.exception(0), OvertakenError)
    bench.until(Sleep)
    assert not again.done()
    bench.turn()
    assert again.result(0) == {0: "asleep"}


def test_no_work_comes_on_another_lane_while_the_weights_leave():
    bench = started(encoder_devices="1", decoder_devices="1")
    bench.set_asleep(True), bench.set_asleep(False)
    ticket = bench.submit()
    while bench.turn(0):
        pass
    assert list(bench.groups[1].commands.values()) == [Sleep()]
    bench.finish()
    assert bench.is_right(ticket)


def test_a_worker_that_dies_asleep_leaves_the_device_alone_until_the_wake_up():
    bench = started()
    bench.set_asleep(True)
    bench.turn()
    bench.lose(0)
    bench.turn()
    assert bench.is_at_rest
    assert bench.states == ["down"]
    wake_up = bench.set_asleep(False)
    assert not wake_up.done()
    bench.finish()
    assert wake_up.result(0) == {0: "ready"}


def test_a_wake_up_that_cannot_succeed_fails():
    bench = started()
    bench.set_asleep(True)
    bench.turn()
    wake_up = bench.set_asleep(False)
    for _ in range(4):
        bench.lose(0)
        bench.turn()
        bench.wait(5)
    assert isinstance(wake_up.exception(0), UnavailableError)
