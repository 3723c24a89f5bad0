"""A GPU answers a step when it is queued, not done. `Bench` fails any test in which a pretended one would hang."""

import pytest

from impasto.config.stages import Stage
from impasto.messages import MAIN_LANE, Assist, Decode, Step, Synchronize
from tests.support.pretend import Bench

PARAMETERS, LARGE, HUGE = 10**10, 1000, 10**6


def started(device="cuda", **flags):
    bench = Bench(PARAMETERS, device=device, max_num_batched_tokens=10**7, **flags)
    bench.finish()
    return bench


def after_a_teams_step(replicas=2, tokens=LARGE, **flags):
    """The team's step is pending, and only its leader, replica 0, has answered."""
    bench = started(num_replicas=replicas, elastic=True, **flags)
    ticket = bench.submit(steps=20, tokens=tokens)
    bench.until(Step)
    assert all(isinstance(bench.groups[index].command, Assist) for index in range(1, replicas))
    bench.turn(0)
    return bench, ticket


def test_a_helper_leaves_only_once_its_leaders_device_is_past_their_step():
    bench, ticket = after_a_teams_step()
    bench.resize(1)
    bench.turn(1), bench.turn(1)
    assert bench.states == ["ready", "draining"]
    bench.turn(0)
    assert bench.states == ["ready", "stopping"]
    bench.finish()
    assert bench.is_right(ticket) and bench.losses == 0


def test_a_cpu_helper_leaves_at_once():
    bench, _ = after_a_teams_step(device="cpu")
    bench.resize(1)
    bench.turn(1)
    assert bench.states == ["ready", "stopping"]
    assert not any(isinstance(command, Synchronize) for _, command in bench.sent)


def test_helpers_that_leave_together_do_not_wait_for_each_other_for_ever():
    bench, ticket = after_a_teams_step(replicas=4)
    bench.cancel(ticket)
    bench.resize(1)
    bench.finish()
    assert bench.states == ["ready"] and bench.losses == 0


@pytest.mark.parametrize(("device", "states"), [("cuda", ["stopping"] * 2), ("cpu", ["stopping", "ready"])])
def test_a_member_that_dies_after_its_answer_takes_down_those_whose_devices_wait_for_it(device, states):
    bench, ticket = after_a_teams_step(device=device)
    bench.lose(0)
    assert bench.states == states
    bench.finish()
    assert bench.is_right(ticket)


def test_a_team_steps_without_waiting_for_its_devices_and_has_parted_once_idle():
    bench, ticket = after_a_teams_step()
    bench.finish()
    assert bench.is_right(ticket)
    kinds = [type(command) for _, command in bench.sent]
    assert kinds.index(Synchronize) > kinds.index(Decode)
    bench.lose(1)
    assert bench.states == ["ready", "stopping"]


def test_the_watchdog_allows_a_helper_the_step_that_it_has_queued():
    bench, ticket = after_a_teams_step(tokens=HUGE)
    seconds = bench.dispatcher.replicas[1].pending[MAIN_LANE].leader.expected
    assert seconds > 10 * bench.config.watchdog_timeout
    bench.cancel(ticket)
    bench.turn(1)
    bench.turn(0)
    assert [type(group.command) for group in bench.groups.values()] == [Synchronize] * 2
    for replica in bench.dispatcher.replicas.values():
        assert replica.pending[MAIN_LANE].deadline > bench.now + seconds


def test_a_decode_beside_the_steps_does_not_show_that_another_jobs_step_is_done():
    bench = started(max_num_seqs=1)
    bench.submit(steps=1)
    huge = bench.submit(steps=5, tokens=HUGE)
    while ["1/0"] not in bench.batches:
        bench.turn(lane=Stage.ENCODE) or bench.turn(lane=MAIN_LANE)
    seconds = bench.dispatcher.replicas[0].pending[MAIN_LANE].expected
    assert seconds > 10 * bench.config.watchdog_timeout
    bench.cancel(huge)
    bench.turn(lane=MAIN_LANE)
    assert bench.turn(lane=Stage.DECODE)
    small = bench.submit()
    bench.until(Step)
    assert bench.dispatcher.replicas[0].pending[MAIN_LANE].deadline > bench.now + seconds
    bench.finish()
    assert bench.is_right(small)


def test_steps_that_were_answered_at_once_do_not_teach_the_watchdog_that_they_are_short():
    bench = started(max_num_seqs=1)
    for _ in range(3):
        bench.submit(steps=1, tokens=HUGE)
        bench.finish()
    bench.submit(steps=2, tokens=HUGE)
    bench.until(Step)
    seconds = bench.dispatcher.replicas[0].pending[MAIN_LANE].expected
    assert seconds > 10 * bench.config.watchdog_timeout
    bench.turn()
    bench.wait(seconds)
    assert bench.losses == 0


def test_an_encode_between_the_steps_does_not_show_that_the_last_one_is_done():
    bench = started(max_num_seqs=1, overlapping=frozenset())
    huge = bench.submit(steps=5, tokens=HUGE)
    bench.until(Step)
    seconds = bench.dispatcher.replicas[0].pending[MAIN_LANE].expected
    bench.cancel(huge)
    bench.submit()
    bench.turn()
    bench.until(Step)
    assert bench.dispatcher.replicas[0].pending[MAIN_LANE].deadline > bench.now + seconds
