"""The engine's decisions, with pretended workers and a clock that the test moves."""

from collections import Counter
from itertools import chain

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.errors import (
    ConfigError,
    GenerationError,
    OutOfMemoryError,
    RequestError,
    RequestTimeoutError,
    UnavailableError,
)
from impasto.families.flux3.settings import Flux3Settings
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import Admit, Decode, Done, Drop, Encode, Preview, Step
from tests.support.pretend import CRASHED, KILLED, OVERLAPPING, Bench


@pytest.mark.parametrize(("error", "losses"), [(GenerationError("raised"), 2), (CRASHED, 3)])
def test_a_request_that_keeps_killing_workers_fails_alone(error, losses):
    bench = Bench()
    first, poison, last = bench.submit(), bench.submit(poison=error), bench.submit(count=2)
    bench.finish()
    assert len(bench.batches[0]) == 4
    assert str(poison.exception(0)) == f"the request failed twice: {error}"
    assert bench.is_right(first)
    assert bench.is_right(last)
    assert bench.losses == losses


@pytest.mark.parametrize("during", [Step, Decode])
def test_two_kills_from_outside_fail_nobody_in_the_batch_or_the_queue(during):
    bench = Bench(max_num_seqs=2)
    tickets = [bench.submit() for _ in range(8)]
    for _ in range(2):
        bench.until(during)
        bench.lose(0)
    bench.finish()
    assert all(map(bench.is_right, tickets))
    assert any("7/0" in ids and len(ids) == 2 for ids in bench.batches)  # those that only waited are no suspects


def test_a_batch_mates_exception_and_one_kill_do_not_fail_a_request():
    bench = Bench()
    innocent, poison = bench.submit(), bench.submit(poison=GenerationError("raised"))
    bench.until(Step)
    bench.turn()
    bench.until(Step)
    assert bench.groups[0].command == Step(["0/0"])
    bench.lose(0)
    bench.finish()
    assert bench.is_right(innocent)
    assert isinstance(poison.exception(0), GenerationError)


@pytest.mark.parametrize("abandoned", [False, True])
def test_an_idle_replica_is_preferred_to_one_that_still_owes_an_answer(abandoned):
    bench = Bench(num_replicas=2)
    bench.finish()
    clip = bench.submit()
    bench.until(Decode)  # which takes minutes for a video, though no step is left
    if abandoned:
        bench.cancel(clip)
    for _ in range(2):
        ticket = bench.submit()
        while bench.turn(1):
            pass
        assert bench.is_right(ticket)


def test_replicas_that_die_together_count_once_against_a_request():
    bench = Bench(num_replicas=3)
    bench.finish()
    ticket = bench.submit()
    bench.until(Step)
    for index in range(3):  # each is given the request before its own loss is noticed
        bench.lose(index)
    bench.finish()
    assert bench.is_right(ticket)


def test_a_broken_replica_does_not_get_the_second_try_for_having_the_least_work():
    bench = Bench(num_replicas=2)
    bench.finish()
    long, ticket = bench.submit(steps=50), bench.submit()
    while command := bench.groups[1].command:
        failed = [] if isinstance(command, Drop) else command.ids
        bench.turn(1, Done(failures=dict.fromkeys(failed, OutOfMemoryError("another program has the memory"))))
    bench.finish()
    assert bench.is_right(long)
    assert bench.is_right(ticket)


@pytest.mark.parametrize(("seconds", "succeeds"), [(600, True), (800, False)])
def test_a_request_that_was_too_slow_gets_more_time_for_its_second_try(seconds, succeeds):
    bench = Bench(parameters=0)  # as for a stock pipeline, whose times cannot be estimated
    ticket = bench.submit()
    for _ in range(2):
        bench.until(Decode)
        bench.wait(seconds)
    bench.finish()
    assert bench.is_right(ticket) if succeeds else "watchdog_timeout" in str(ticket.exception(0))


def test_a_leaving_replica_stays_if_the_one_that_was_to_stay_fails():
    bench = Bench(num_replicas=2, max_num_seqs=1)
    bench.finish()
    tickets = [bench.submit() for _ in range(4)]
    bench.resize(1)
    bench.lose(0)
    bench.finish()
    assert {ticket.result(0).replica for ticket in tickets} == {1}
    assert len(bench.starts) == 2


def test_a_replica_that_cannot_start_does_not_stop_the_growth():
    bench = Bench(min_replicas=1, num_replicas=2, max_replicas=3, max_num_seqs=1, watchdog_timeout=0)
    bench.turn(0)
    bench.submit(), bench.submit()
    for _ in range(3):
        bench.lose(1)
        bench.turn(1)
        bench.wait(10)
    assert bench.dispatcher.scaler.wanted == 3


def test_running_out_of_memory_splits_the_batch_and_later_ones():
    bench = Bench()
    ticket = bench.submit(count=8)
    bench.until(Step)
    bench.lose(0, OutOfMemoryError("out of memory"))
    bench.finish()
    assert bench.is_right(ticket)
    assert {len(ids) for ids in bench.batches} == {1}
    for pause, size in [(0, 4), (3600, 8)]:
        bench.wait(pause)
        bench.submit(count=8)
        bench.finish()
        assert len(bench.batches[-1]) == size


def test_one_ranks_failure_is_not_hidden_by_anothers_picture():
    bench = Bench()
    ticket = bench.submit()
    bench.until(Decode)
    bench.turn(second_rank=Done(failures={"0/0": RequestError("refused")}))
    assert isinstance(ticket.exception(0), RequestError)
    assert bench.groups[0].command == Drop(["0/0"])


def test_finished_pictures_are_kept_through_a_loss():
    bench = Bench(max_num_seqs=1)
    ticket = bench.submit(count=2)
    bench.until(Decode)
    bench.until(Step)
    bench.lose(0)
    bench.finish()
    assert bench.is_right(ticket)
    assert bench.batches.count(["0/0"]) == 2
    assert bench.entries["0"].steps_done == 4


def test_restarts_back_off_and_requests_stop_waiting_for_hopeless_ones():
    bench = Bench()
    ticket = bench.submit()
    for attempt in range(9):
        assert ticket.done() == (attempt >= 3)
        bench.lose(0)
        bench.turn()
        while 0 not in bench.groups:
            bench.wait(0.5)
    pauses = [later - earlier for earlier, later in zip(bench.starts, bench.starts[1:], strict=False)]
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert isinstance(ticket.exception(0), UnavailableError)
    bench.finish()
    ticket = bench.submit()
    bench.finish()
    assert bench.is_right(ticket)
    bench.lose(0)
    bench.turn()
    assert bench.states == ["starting"]


@pytest.mark.parametrize("seconds", [0.25, 100])
def test_the_watchdog_follows_the_time_of_a_step(seconds):
    bench = Bench(parameters=10**11, watchdog_timeout=5, snapshot_interval=0)
    ticket = bench.submit(steps=20)
    bench.until(Step)
    for _ in range(10):
        bench.wait(seconds)
        bench.turn()
    bench.wait(4 + 20 * seconds)
    assert bench.losses == 0
    bench.wait(2)
    assert bench.losses == 1
    bench.finish()
    assert bench.is_right(ticket)


@pytest.mark.parametrize(("family", "allowed"), [(ZImageSettings, 15), (Flux3Settings, 15 + 70)])
def test_the_watchdog_waits_for_an_encoder_that_writes_a_long_caption(family, allowed):
    bench = Bench(watchdog_timeout=5)
    bench.submit(family=family)
    bench.until(Encode)
    bench.wait(allowed - 1)
    assert bench.losses == 0
    bench.wait(5)
    assert bench.losses == 1


def test_the_watchdog_spares_a_first_step_a_suspended_engine_and_anything_when_off():
    for timeout, pause in [(5, 14), (0, 10**6)]:
        bench = Bench(watchdog_timeout=timeout)
        bench.submit()
        bench.until(Step)
        bench.wait(pause)
        bench.now += 1000
        bench.poll()
        bench.finish()
        assert bench.losses == 0


def test_a_start_that_hangs_is_given_up():
    bench = Bench(startup_timeout=100)
    bench.wait(100)
    assert "startup_timeout" in bench.dispatcher.replicas[0].last_error


def test_a_timeout_ends_running_and_waiting_requests():
    bench = Bench(request_timeout=10, max_num_seqs=1)
    late = [bench.submit(), bench.submit()]
    bench.until(Step)
    bench.wait(9)
    fresh = bench.submit()
    bench.wait(1)
    assert all(isinstance(ticket.exception(0), RequestTimeoutError) for ticket in late)
    bench.finish()
    assert bench.is_right(fresh)
    assert bench.is_at_rest


def test_replicas_follow_the_queue_and_a_new_one_takes_waiting_work():
    bench = Bench(min_replicas=1, max_replicas=3, max_num_seqs=1, scale_up_delay=5, scale_down_delay=100)
    tickets = [bench.submit() for _ in range(6)]
    bench.wait(50)  # loading is no reason to grow
    bench.turn()
    bench.wait(4)
    assert bench.states == ["ready"]
    bench.wait(20)
    assert bench.states == ["ready", "starting"]
    bench.turn(1)
    bench.finish()
    assert {ticket.result(0).replica for ticket in tickets} == {0, 1}
    bench.wait(99)
    assert bench.states == ["ready", "ready"]
    bench.wait(1)
    bench.finish()
    assert bench.states == ["ready"]
    assert bench.is_at_rest


def test_a_leaving_replica_hands_over_its_queue_and_finishes_what_it_runs():
    bench = Bench(num_replicas=2, max_num_seqs=1)
    bench.finish()
    tickets = [bench.submit() for _ in range(6)]
    bench.resize(1)
    assert bench.states == ["ready", "draining"]
    bench.finish()
    assert [ticket.result(0).replica for ticket in tickets] == [0, 1, 0, 0, 0, 0]
    assert bench.states == ["ready"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(min_replicas=2, max_replicas=1), "needs a max_replicas"),
        (dict(num_replicas=3, max_replicas=2), "must lie between"),
        (dict(max_replicas=2, devices="0"), "max_replicas 2 x 1 per replica needs exactly 2"),
        (dict(ray_address="auto"), "needs distributed_executor_backend ray"),
        (dict(request_timeout="nan"), "request_timeout"),
        (dict(max_queued_bytes="lots"), "max_queued_bytes"),
    ],
)
def test_limits_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        build_config(**flags)


indices = st.integers(0, 6)  # four replicas, and then the pools' workers
errors = st.sampled_from([KILLED, CRASHED, GenerationError("raised"), OutOfMemoryError("out of memory")])


class AnyHistory(RuleBasedStateMachine):
    bench = None

    @initialize(
        policy=st.sampled_from(["least-work", "round-robin", "least-queue-length", "elastic", "elastic"]),
        least=st.sampled_from([None, 1]),
        timeout=st.sampled_from([None, None, 300]),
        order=st.sampled_from(["fifo", "deadline"]),
        overlapping=st.sampled_from([OVERLAPPING, OVERLAPPING, frozenset(), frozenset([Stage.ENCODE])]),
        pools=st.sampled_from([((), ()), ((), ()), ((4,), ()), ((), (4,)), ((4, 5), (5, 6))]),
        device=st.sampled_from(["cpu", "cuda"]),
    )
    def start(self, policy, least, timeout, order, overlapping, pools, device):
        flags = dict(min_replicas=least, request_timeout=timeout, scheduling_policy=order, snapshot_interval=5)
        flags |= dict(elastic=True) if policy == "elastic" else dict(omni_lb_policy=policy)
        flags |= dict(device=device, overlapping=overlapping, encoder_devices=pools[0], decoder_devices=pools[1])
        flags |= dict(truth=lambda job: dict(steps=2 * job.settings.num_inference_steps - 1, tokens=job.tokens + 5))
        self.bench = Bench(num_replicas=2, max_replicas=4, max_num_seqs=3, max_paused_requests=2, **flags)
        self.bench.finish()
        self.profile_calls = []
        self.alone_at_faults, self.failed_starts, self.ended = Counter(), 0, {}

    def witness(self, index):
        """Counts, apart from the dispatcher, what could excuse a failure."""
        group = self.bench.groups[index]
        self.failed_starts += group.phase == "starting"
        at_work = [name for each in group.commands.values() if not isinstance(each, Drop) for name in each.ids]
        if group.phase == "ready" and len(at_work) == 1:
            self.alone_at_faults[at_work[0].split("/")[0]] += 1

    @rule(
        steps=st.integers(1, 3),
        count=st.integers(1, 3),
        tokens=st.sampled_from([10, 40, 150]),
        slo=st.sampled_from([None, 5]),
        previews=st.integers(0, 1),
    )
    def arrive(self, steps, count, tokens, slo, previews):
        ticket = self.bench.submit(steps, count, tokens, slo_seconds=slo, previews=previews)
        ticket.add_done_callback(lambda _: self.ended.update({ticket.id: self.bench.now}))

    @rule(error=errors, during=st.sampled_from([Encode, Step, Decode]))
    def poison(self, error, during):
        self.bench.submit(poison=error, during=during)

    @precondition(lambda self: self.bench.dispatcher.ledger.entries)
    @rule(data=st.data())
    def cancel(self, data):
        name = data.draw(st.sampled_from(list(self.bench.dispatcher.ledger.entries)))
        self.bench.cancel(self.bench.entries[name].ticket)

    @rule(index=indices, turns=st.integers(1, 5), lane=st.sampled_from([None, *Stage]))
    def work(self, index, turns, lane):
        for _ in range(turns):
            self.bench.turn(index, lane=lane)

    @rule(rounds=st.integers(1, 4))
    def all_work(self, rounds):
        for index in list(self.bench.groups) * rounds:
            self.bench.turn(index)

    @rule(index=indices, error=errors)
    def lose(self, index, error):
        if index in self.bench.groups:
            self.witness(index)
            self.bench.lose(index, error)

    @rule(index=indices)
    def fail_one_job(self, index):
        group = self.bench.groups.get(index)
        if group and group.phase == "ready" and isinstance(group.command, Encode | Admit | Step | Decode | Preview):
            name = group.command.ids[-1]
            self.alone_at_faults[name.split("/")[0]] += 1
            self.bench.turn(index, Done(failures={name: GenerationError("raised")}))

    @rule(seconds=st.sampled_from([1, 10, 200]))
    def wait(self, seconds):
        for index in self.bench.groups:
            if self.bench.dispatcher.groups[index].deadline <= self.bench.now + seconds:
                self.witness(index)
        self.bench.wait(seconds)

    @rule(count=st.integers(1, 4))
    def resize(self, count):
        self.bench.resize(count)

    @rule(starts=st.booleans())
    def profile(self, starts):
        self.profile_calls.append(self.bench.start_profile() if starts else self.bench.stop_profile())

    @invariant()
    def every_request_is_open_or_answered_once_and_rightly(self):
        bench = self.bench
        for name, entry in bench.entries.items():
            ticket = entry.ticket
            assert bench.answers[name] == (name not in bench.dispatcher.ledger.entries)
            assert bench.progress[name] == sorted(set(bench.progress[name]))
            if ticket.done() and not ticket.cancelled():
                match ticket.exception():
                    case None:
                        assert bench.is_right(ticket)
                        parts = ticket.result().stage_durations.values()
                        assert sum(parts) == pytest.approx(self.ended[name] - entry.submitted)
                    case RequestTimeoutError():
                        assert bench.now >= entry.submitted + 300
                    case UnavailableError():
                        assert self.failed_starts >= 3
                    case _:
                        assert name in bench.poisons or self.alone_at_faults[name]

    @invariant()
    def every_open_job_is_queued_once_while_a_replica_is_ready(self):
        schedulers = [replica.scheduler for replica in self.bench.dispatcher.replicas.values()]
        queued = sorted(chain(*{each.waiting for each in schedulers}, *(each.running for each in schedulers)))
        owed = sorted(task.id for entry in self.bench.dispatcher.ledger.entries.values() for task in entry.unfinished)
        assert len(set(queued)) == len(queued)
        assert queued == owed if "ready" in self.bench.states else set(queued) <= set(owed)

    def teardown(self):
        if bench := self.bench:
            bench.finish()
            self.every_request_is_open_or_answered_once_and_rightly()
            assert all(call.done() for call in self.profile_calls)
            assert not any(vars(bench.dispatcher.ledger).values())
            assert len(bench.groups) == bench.dispatcher.scaler.wanted + len(bench.config.pool_devices)
            for index, replica in bench.dispatcher.replicas.items():
                assert not (bench.groups[index].held or replica.tasks or replica.scheduler.prefetched)
                assert replica.scheduler.work_left == 0


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(max_examples=60, stateful_step_count=60)


@pytest.mark.slow
def test_many_more_histories():
    run_state_machine_as_test(AnyHistory, settings=settings(max_examples=200, stateful_step_count=60))
