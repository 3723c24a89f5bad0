"""Stages, pools and a job's course: the engine's decisions, with pretended workers."""

import pytest

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.errors import ConfigError, GenerationError, OutOfMemoryError, UnavailableError
from impasto.messages import MAIN_LANE, Admit, Decode, Done, Encode, Preview, Sleep, Step
from tests.support.pretend import CRASHED, Bench

ENCODER, DECODER = 1, 2  # of the bench below
RAISED = GenerationError("raised")


def started(**flags):
    bench = Bench(**flags)
    bench.finish()
    return bench


def with_pools(**flags):
    return started(**dict(encoder_devices="1", decoder_devices="2") | flags)


def sent_to(bench, index):
    return [type(command) for group, command in bench.sent if group == index]


@pytest.mark.parametrize("slow", [Stage.ENCODE, Stage.DECODE])
def test_steps_go_on_while_another_stage_gives_no_answer(slow):
    bench = started()
    long = bench.submit(steps=10)
    bench.until(Step)
    other = bench.submit(steps=1)
    while slow not in bench.groups[0].commands:
        bench.turn()
    while bench.turn(lane=MAIN_LANE):
        pass
    assert bench.progress[long.id][-1] == (10, 10)
    assert not other.done()
    bench.finish()
    assert bench.is_right(long) and bench.is_right(other)


@pytest.mark.parametrize("pools", [{}, dict(encoder_devices="1", decoder_devices="2")])
def test_under_a_full_queue_the_denoiser_always_has_a_command(pools):
    bench = started(max_num_seqs=1, **pools)
    tickets = [bench.submit(steps=3) for _ in range(5)]
    bench.until(Admit)
    while len(bench.batches) < 15:
        assert MAIN_LANE in bench.groups[0].commands
        assert len(bench.dispatcher.replicas[0].scheduler.prefetched) <= 1
        for index in list(bench.groups):
            bench.turn(index)
    bench.finish()
    assert all(map(bench.is_right, tickets))
    assert [command.ids for _, command in bench.sent if isinstance(command, Encode)] == [[f"{n}/0"] for n in range(5)]


def test_a_slow_decoder_stops_new_jobs_from_starting():
    bench = with_pools(max_num_seqs=1)
    tickets = [bench.submit() for _ in range(6)]
    while bench.turn(0) or bench.turn(ENCODER):
        pass
    assert len(bench.dispatcher.replicas[0].scheduler.running) == 2
    bench.finish()
    assert all(map(bench.is_right, tickets))


def test_a_job_that_was_encoded_ahead_still_waits_and_moves_to_a_new_replica():
    bench = started(max_replicas=2, max_num_seqs=1)
    first, second = bench.submit(steps=50), bench.submit()
    bench.until(Step)
    assert list(bench.dispatcher.replicas[0].scheduler.prefetched) == ["1/0"]
    assert list(bench.dispatcher.ledger.unstarted) == [second.id]
    bench.resize(2)
    bench.finish()
    assert [ticket.result(0).replica for ticket in (first, second)] == [0, 1]


def test_an_idle_elastic_replica_takes_what_was_encoded_for_a_busy_one():
    bench = started(num_replicas=2, elastic=True, max_num_seqs=1)
    tickets = [bench.submit(steps=steps) for steps in (50, 3, 2)]
    bench.until(Step)
    assert list(bench.dispatcher.replicas[0].scheduler.prefetched) == ["2/0"]
    bench.finish()
    assert [ticket.result(0).replica for ticket in tickets] == [0, 1, 1]


def test_a_job_ends_when_the_worker_says_so():
    bench = started(truth=lambda job: dict(steps=7))
    ticket = bench.submit(steps=4)
    bench.finish()
    assert ticket.result(0).outputs[0].data == ("0/0", 7)
    assert bench.progress["0"] == [(0, 4), *((step, 7) for step in range(1, 8))]


@pytest.mark.parametrize("policy", ["fifo", "deadline"])
def test_a_step_keeps_to_the_budget_by_the_workers_count_of_tokens(policy):
    bench = started(scheduling_policy=policy, truth=lambda job: dict(tokens=30))
    ticket = bench.submit(count=8, tokens=4)
    bench.finish()
    assert bench.is_right(ticket)
    assert max(map(len, bench.batches)) <= 100 // 30


def test_progress_never_goes_backwards_when_steps_run_again():
    bench = started()
    bench.submit(steps=5)
    while len(bench.batches) < 3:
        bench.turn()
    bench.lose(0)
    bench.finish()
    assert len(bench.batches) == 3 + 5
    assert bench.progress["0"] == [(step, 5) for step in range(6)]


def test_an_overtaken_requests_durations_add_up_with_its_pause():
    bench = started(parameters=10**8, scheduling_policy="deadline", max_num_seqs=1)
    long = bench.submit(steps=20, tokens=1000)
    bench.until(Step)
    bench.submit(steps=5, tokens=1000)
    while not long.done():
        bench.wait(1)
        bench.turn()
    durations = long.result().stage_durations
    assert sum(durations.values()) == bench.now
    assert durations["paused"] >= 5
    assert durations["denoise"] >= 20


@pytest.mark.parametrize("is_fatal", [False, True])
def test_stages_take_turns_for_an_hour_after_running_out_of_memory_side_by_side(is_fatal):
    bench, error = started(), OutOfMemoryError("out of memory")
    tickets = [bench.submit(steps=1), bench.submit(steps=9)]
    while len(bench.groups[0].commands) < 2 or Stage.DECODE not in bench.groups[0].commands:
        bench.turn()
    bench.lose(0, error) if is_fatal else bench.turn(0, Done(failures={"0/0": error}), lane=Stage.DECODE)
    bench.finish()
    assert all(map(bench.is_right, tickets))
    for pause, lane in [(0, MAIN_LANE), (3600, Stage.ENCODE)]:
        bench.wait(pause)
        bench.submit()
        assert list(bench.groups[0].commands) == [lane]
        bench.finish()


def test_with_pools_each_group_gets_only_its_own_stage():
    bench = with_pools()
    ticket = bench.submit(count=2, previews=1)
    bench.finish()
    assert bench.is_right(ticket)
    assert set(sent_to(bench, 0)) <= {Admit, Step}
    assert set(sent_to(bench, ENCODER)) == {Encode}
    assert sent_to(bench, DECODER).count(Decode) == 2


@pytest.mark.parametrize(("index", "during"), [(ENCODER, Encode), (DECODER, Decode)])
def test_a_lost_pool_worker_is_restarted_and_no_step_runs_again(index, during):
    bench = with_pools()
    ticket = bench.submit(steps=3)
    bench.until(during, index)
    bench.lose(index)
    assert bench.dispatcher.trouble == "the workers are restarting"
    bench.finish()
    assert bench.is_right(ticket)
    assert len(bench.batches) == 3
    assert [group.restarts for group in bench.dispatcher.groups.values()] == [int(index == n) for n in range(3)]


@pytest.mark.parametrize("is_fatal", [False, True])
@pytest.mark.parametrize(("index", "during"), [(ENCODER, Encode), (DECODER, Preview), (DECODER, Decode)])
def test_a_pools_failure_costs_the_requests_other_jobs_no_step(index, during, is_fatal):
    bench = with_pools(max_num_seqs=2)
    ticket = bench.submit(steps=5, count=5, previews=1)
    while not bench.batches or not isinstance(bench.groups[index].command, during):
        assert bench.turn(0) or bench.turn(ENCODER) or bench.turn(DECODER)
    (job_id,) = bench.groups[index].command.ids
    bench.lose(index) if is_fatal else bench.turn(index, Done(failures={job_id: RAISED}))
    bench.finish()
    assert bench.is_right(ticket)
    assert sum(map(len, bench.batches)) == 5 * 5


@pytest.mark.parametrize("flags", [dict(decoder_devices="1,2"), dict(num_replicas=2, elastic=True)], ids=str)
def test_workers_that_die_together_with_a_job_each_count_once_against_their_request(flags):
    bench = started(**flags)
    victims, during = ((1, 2), Decode) if "decoder_devices" in flags else ((0, 1), Step)
    ticket = bench.submit(count=2)
    while not all(isinstance(bench.groups[index].command, during) for index in victims):
        assert any(bench.turn(index) for index, each in bench.groups.items() if not isinstance(each.command, during))
    for index in victims:
        bench.lose(index)
    bench.finish()
    assert bench.is_right(ticket)


def test_a_request_whose_every_job_kills_its_decoder_still_fails():
    bench = started(decoder_devices="1,2")
    poison, other = bench.submit(count=4, poison=CRASHED, during=Decode), bench.submit()
    bench.finish()
    assert "failed twice" in str(poison.exception(0))
    assert bench.is_right(other)
    assert bench.losses <= 4


def test_a_pools_worker_never_has_two_attempts_at_one_job():
    bench = with_pools(encoder_devices="1", decoder_devices="1", num_replicas=2)
    ticket = bench.submit(steps=3, previews=1)
    bench.until(Preview, 2)
    bench.lose(0)
    assert list(bench.groups[2].commands) == [Stage.DECODE]
    bench.finish()
    assert bench.is_right(ticket)


def test_denoised_latents_outlive_their_replica():
    bench = with_pools()
    ticket = bench.submit(steps=3)
    bench.until(Decode, DECODER)
    bench.lose(0)
    bench.finish()
    assert bench.is_right(ticket)
    assert len(bench.batches) == 3


@pytest.mark.parametrize("during", [Encode, Decode])
@pytest.mark.parametrize("devices", [("1", "2"), ("1", "1")])
def test_a_request_that_kills_a_pools_worker_fails_alone(during, devices):
    bench = with_pools(encoder_devices=devices[0], decoder_devices=devices[1])
    first, poison, last = bench.submit(), bench.submit(poison=CRASHED, during=during), bench.submit(count=2)
    bench.finish()
    assert "failed twice" in str(poison.exception(0))
    assert bench.is_right(first) and bench.is_right(last)
    assert bench.losses <= 3
    assert bench.dispatcher.replicas[0].restarts == 0


def test_encoders_that_die_together_count_once_against_a_request():
    bench = started(encoder_devices="1,2,3")
    ticket = bench.submit()
    for index in (1, 2, 3):
        bench.lose(index)
    bench.finish()
    assert bench.is_right(ticket)


def test_a_broken_decoder_does_not_get_the_second_try():
    bench = started(decoder_devices="1,2")
    ticket = bench.submit()
    bench.until(Decode, 1)
    bench.turn(1, Done(failures={"0/0": RAISED}))
    bench.finish()
    assert bench.is_right(ticket)
    assert sent_to(bench, 1).count(Decode) == sent_to(bench, 2).count(Decode) == 1


def test_the_watchdog_ends_a_silent_pool_worker():
    bench = with_pools(watchdog_timeout=5)
    ticket = bench.submit()
    bench.wait(20)
    assert "the encoder of device 1 gave no answer" in bench.dispatcher.groups[ENCODER].last_error
    bench.finish()
    assert bench.is_right(ticket)


def test_requests_stop_waiting_for_a_pool_that_cannot_start():
    bench = with_pools()
    ticket = bench.submit()
    for _ in range(4):
        bench.lose(DECODER)
        bench.turn(DECODER)
        bench.wait(5)
    assert isinstance(ticket.exception(0), UnavailableError)


def test_pools_sleep_and_wake_with_the_replicas():
    bench = with_pools()
    for asleep in (True, False):
        moved = bench.set_asleep(asleep)
        assert not moved.done()
        bench.finish()
        assert moved.result(0) == {0: "asleep" if asleep else "ready"}
    assert [sent_to(bench, index).count(Sleep) for index in range(3)] == [1, 1, 1]


def test_replicas_take_the_devices_that_no_pool_has():
    groups = build_config(num_replicas=2, ulysses_degree=2, encoder_devices="0,3", decoder_devices=[3]).groups
    assert [(group.devices, sorted(group.stages)) for group in groups] == [
        *(((1, 2), ["denoise"]), ((4, 5), ["denoise"])),
        *(((0,), ["encode"]), ((3,), ["decode", "encode"])),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(devices="0", decoder_devices="0"), "device 0 is in both devices and decoder_devices"),
        (dict(devices="0,1", encoder_devices="1"), "a pool's devices stay out of that list"),
        (dict(encoder_devices="1,1"), "names a device twice"),
        (dict(encoder_devices="cuda:1"), "must be device ids"),
        (dict(ulysses_degree=2, text_encoder_tp_size=2, encoder_devices="2"), "text_encoder_tp_size cannot apply"),
        (dict(ulysses_degree=2, vae_patch_parallel_size=2, decoder_devices="2"), "vae_patch_parallel_size cannot"),
    ],
)
def test_pools_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        build_config(**flags)
