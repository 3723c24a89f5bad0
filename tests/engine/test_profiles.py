"""When workers start and stop recording, with pretended workers. `Bench` checks that their lanes are idle then."""

import pytest

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.errors import ConfigError, ProfileError, UnavailableError
from impasto.messages import MAIN_LANE, Done, StartProfile, Step, StopProfile, Wake
from tests.support.pretend import Bench

TORCH = dict(profiler="torch", torch_profiler_dir="/d")


def started(profiler=None, **flags):
    bench = Bench(profiler_config=TORCH | (profiler or {}), **flags)
    bench.finish()
    return bench


def recording(**flags):
    bench = started(**flags)
    start = bench.start_profile()
    bench.finish()
    assert start.result(0) is None
    return bench


def stopped(bench):
    stop = bench.stop_profile()
    bench.finish()
    return stop.result(0)


def test_each_call_is_answered_once_every_group_has_done_it():
    bench = started(num_replicas=2, decoder_devices="5")
    for call in (bench.start_profile, bench.stop_profile):
        first = call()
        bench.turn(0), bench.turn(1)
        second = call()
        assert not first.done() and not second.done()
        bench.turn(2)
        assert first.result(0) == second.result(0)
    assert first.result(0) == dict(traces=["/d/p/pool_device5", "/d/p/replica0", "/d/p/replica1"], lost=[])
    assert bench.stop_profile().result(0) == dict(traces=[], lost=[])


def test_a_busy_replica_starts_after_its_current_commands_and_then_goes_on():
    bench = started(max_num_seqs=1)
    tickets = [bench.submit(steps=5) for _ in range(3)]
    bench.until(Step)
    start = bench.start_profile()
    for _ in range(len(bench.groups[0].commands) + 1):
        bench.turn()
    assert start.done()
    bench.finish()
    assert all(map(bench.is_right, tickets))


def test_a_new_profile_waits_for_the_last_one_to_be_written():
    bench = recording()
    stop = bench.stop_profile()
    start = bench.start_profile("next")
    bench.turn()
    assert stop.result(0)["traces"] == ["/d/p/replica0"] and not start.done()
    bench.turn()
    assert start.done() and stopped(bench)["traces"] == ["/d/next/replica0"]


def test_a_lost_recording_is_named_and_the_next_workers_record_beside_it():
    bench = recording()
    bench.lose(0)
    bench.finish()
    assert stopped(bench) == dict(traces=["/d/p/replica0-2"], lost=["replica 0"])


def test_a_worker_that_dies_as_it_writes_does_not_hold_up_the_answer():
    bench = recording()
    stop = bench.stop_profile()
    bench.lose(0)
    assert stop.result(0) == dict(traces=[], lost=["replica 0"])


def test_a_replica_that_comes_and_goes_leaves_its_trace():
    bench = recording(max_replicas=2)
    for count in (2, 1):
        bench.resize(count)
        bench.finish()
    assert bench.states == ["ready"]
    assert stopped(bench) == dict(traces=["/d/p/replica0", "/d/p/replica1"], lost=[])


def test_sleeping_workers_stay_asleep_and_wake_afterwards():
    bench = started(enable_sleep_mode=True, decoder_devices="1")
    bench.set_asleep(True), bench.finish()
    bench.start_profile(), bench.finish()
    assert len(stopped(bench)["traces"]) == 2
    assert bench.set_asleep(True).result(0) == {0: "asleep"}
    assert len(bench.sent) == 2 * 3
    bench.set_asleep(False)
    assert [group.command for group in bench.groups.values()] == [Wake(), Wake()]


def test_the_watchdog_allows_a_trace_as_long_as_a_start():
    bench = recording(watchdog_timeout=1, startup_timeout=1000)
    stop = bench.stop_profile()
    bench.wait(999)
    assert bench.states == ["ready"]
    bench.wait(1)
    assert stop.result(0)["lost"] == ["replica 0"]


def test_one_ranks_failure_to_start_ends_the_profile_on_all():
    bench = started(num_replicas=2)
    start = bench.start_profile()
    bench.turn(1, second_rank=Done(profile_error="has no room"))
    bench.finish()
    with pytest.raises(ProfileError, match="rank 1 of replica 1 has no room"):
        start.result(0)
    assert [group.profile for group in bench.groups.values()] == [None, None]


def test_delay_and_limit_choose_the_steps():
    bench = recording(profiler=dict(delay_iterations=2, max_iterations=3))
    bench.submit(steps=6)
    bench.finish()
    kinds = [type(command) for _, command in bench.sent if isinstance(command, Step | StartProfile | StopProfile)]
    assert kinds == [Step, Step, StartProfile, Step, Step, Step, StopProfile, Step]
    assert stopped(bench)["traces"] == ["/d/p/replica0"]


def test_stages_take_turns_only_while_memory_is_recorded():
    bench = recording(profiler=dict(torch_profiler_with_memory=True))
    bench.submit()
    assert list(bench.groups[0].commands) == [MAIN_LANE]
    bench.finish(), stopped(bench)
    bench.submit()
    assert list(bench.groups[0].commands) == [Stage.ENCODE]


def test_closing_answers_those_who_wait():
    bench = recording()
    stop = bench.stop_profile()
    bench.dispatcher.profiles.close()
    assert isinstance(stop.exception(0), UnavailableError)


def test_vllm_omnis_full_config_is_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = dict(delay_iterations=0, max_iterations=0, wait_iterations=0, warmup_iterations=0, active_iterations=1)
    config = build_config(profiler_config=TORCH | counts | dict(torch_profiler_dir="./perf", ignore_frontend=True))
    assert config.profiler_config.torch_profiler_dir == str(tmp_path / "perf")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(profiler="torch"), "needs a torch_profiler_dir"),
        (dict(profiler="proton"), "profiler_config.profiler"),
        (dict(torch_profiler_dir="/d"), "torch_profiler_dir needs the profiler torch"),
        (dict(profiler="cuda", torch_profiler_with_flops=True), "torch_profiler_with_flops needs the profiler torch"),
        (dict(max_iterations=1), "max_iterations needs a profiler"),
        (TORCH | dict(torch_profiler_dir="s3://bucket"), "local folder"),
        (TORCH | dict(warmup_iterations=2), "warmup_iterations is not supported; use delay_iterations"),
        (TORCH | dict(proton_data="tree"), "proton_data' is not a supported setting"),
        ("{", "profiler_config"),
    ],
)
def test_a_key_that_cannot_apply_is_refused_by_name(given, message):
    with pytest.raises(ConfigError, match=message):
        build_config(profiler_config=given)
