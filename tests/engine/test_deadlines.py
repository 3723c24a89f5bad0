"""Preemption, deadlines and teams: the engine's decisions, with pretended workers."""

import random
from statistics import median

import pytest

from impasto.config.build import build_config
from impasto.engine.costs import Costs
from impasto.errors import ConfigError, GenerationError
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import Assist, Job, Ready, Save, Step
from impasto.request import Noise
from tests.support.pretend import Bench

# With these parameters a step of LARGE tokens is expected to take a few seconds, nearly all of it for the tokens.
PARAMETERS, LARGE = 10**8, 1000


def started(**flags):
    bench = Bench(PARAMETERS, **dict(scheduling_policy="deadline", max_num_batched_tokens=10**6) | flags)
    bench.finish()
    return bench


def order_of_ends(bench):
    bench.finish()
    assert all(bench.is_right(entry.ticket) for entry in bench.entries.values())
    return [int(name) for name in bench.answers]


@pytest.mark.parametrize(("policy", "order"), [("deadline", [1, 0]), ("fifo", [0, 1])])
def test_short_work_overtakes_long_work_unless_the_policy_is_fifo(policy, order):
    bench = started(scheduling_policy=policy, max_num_seqs=1)
    bench.submit(steps=20, tokens=LARGE)
    bench.until(Step)
    bench.submit(steps=2, tokens=LARGE)
    assert order_of_ends(bench) == order


def test_a_long_request_ends_under_an_endless_stream_of_short_ones():
    bench = started(max_num_seqs=1)
    long = bench.submit(steps=20, tokens=LARGE)
    for _ in range(2000):
        if len(bench.dispatcher.ledger.entries) < 3:
            bench.submit(steps=1, tokens=LARGE)
        bench.wait(4)
        bench.turn()
    assert bench.is_right(long)


def test_priority_beats_a_deadline_and_a_deadline_beats_length():
    bench = started(max_num_seqs=1)
    bench.submit(steps=2, tokens=LARGE, priority=1)
    bench.submit(steps=2, tokens=LARGE)
    bench.submit(steps=8, tokens=LARGE, slo_seconds=60)
    bench.submit(steps=20, tokens=LARGE, priority=-1)
    assert order_of_ends(bench) == [3, 2, 1, 0]


def test_a_deadline_that_cannot_be_met_gives_way_to_one_that_can():
    bench = started(max_num_seqs=1)
    bench.submit(steps=20, tokens=LARGE, slo_seconds=10)
    bench.submit(steps=20, tokens=LARGE, slo_seconds=300)
    assert order_of_ends(bench) == [1, 0]


@pytest.mark.parametrize("most", [0, 2])
def test_paused_state_is_bounded(most):
    bench, held = started(max_paused_requests=most, max_num_seqs=1), []
    for steps in (160, 80, 40, 20, 10, 5):
        bench.submit(steps=steps, tokens=LARGE)
        bench.turn(), bench.turn()
        held.append(len(bench.groups[0].steps))
    assert max(held) == most + 1
    assert len(order_of_ends(bench)) == 6


@pytest.mark.parametrize(("tokens", "is_batched"), [(4, True), (LARGE, False)])
def test_a_batch_is_formed_only_where_it_pays(tokens, is_batched):
    bench = started()
    bench.submit(count=4, tokens=tokens)
    bench.finish()
    assert (len(bench.batches[0]) > 1) == is_batched


def teams(bench):
    return [len(command.team.members) if command.team else 1 for _, command in bench.sent if isinstance(command, Step)]


def test_idle_replicas_join_a_lone_request_and_part_for_the_next():
    bench = started(num_replicas=4, elastic=True)
    first = bench.submit(steps=20, tokens=LARGE)
    bench.until(Step)
    assert [type(group.command) for group in bench.groups.values()] == [Step, Assist, Assist, Assist]
    second = bench.submit(steps=20, tokens=LARGE)
    for index in (0, 1, 2, 3, 2, 2):
        bench.turn(index)
    assert teams(bench) == [4, 2, 2]
    bench.finish()
    assert bench.is_right(first) and bench.is_right(second)


def test_under_load_no_team_forms_and_every_replica_works():
    bench = started(num_replicas=2, elastic=True)
    tickets = [bench.submit(steps=3, tokens=LARGE) for _ in range(8)]
    bench.finish()
    assert set(teams(bench)) == {1}
    assert sorted(ticket.result(0).replica for ticket in tickets) == [0] * 4 + [1] * 4


def test_paused_work_moves_to_an_idle_replica_and_repeats_no_step():
    bench = started(num_replicas=2, elastic=True)
    long, other = bench.submit(steps=50, tokens=LARGE), bench.submit(steps=5, tokens=LARGE)
    bench.turn(0), bench.turn(0), bench.turn(1)
    bench.submit(steps=20, tokens=LARGE)
    bench.finish()
    assert (0, Save(["0/0"], leave=True)) in bench.sent
    assert long.result(0).replica == other.result(0).replica == 1
    assert bench.is_right(long)
    assert bench.batches.count(["0/0"]) == 50


def test_a_long_job_goes_on_from_its_snapshot():
    bench = started(snapshot_interval=30)
    ticket = bench.submit(steps=20, tokens=LARGE)
    bench.until(Step)
    while len(bench.batches) < 15:
        bench.wait(5)
        bench.turn()
    bench.lose(0)
    bench.finish()
    assert bench.is_right(ticket)
    assert len(bench.batches) == 20 + 15 - 12
    assert bench.entries["0"].steps_done == 20


def test_a_lost_helper_takes_its_team_down_and_fails_no_request():
    bench = started(num_replicas=3, elastic=True)
    ticket = bench.submit(steps=20, tokens=LARGE)
    bench.until(Step)
    bench.lose(1)
    assert bench.states == ["stopping", "stopping", "ready"]
    bench.finish()
    assert bench.is_right(ticket)
    assert bench.entries["0"].blame.failures_alone == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "at least two replicas"),
        (dict(num_replicas=2, ulysses_degree=2), "one device each"),
        (dict(num_replicas=2, distributed_executor_backend="ray"), "not on Ray"),
        (dict(num_replicas=2, omni_lb_policy="random"), "share one queue"),
    ],
)
def test_elastic_names_what_it_needs(flags, message):
    with pytest.raises(ConfigError, match=message):
        build_config(elastic=True, **flags)


@pytest.mark.parametrize("seed", range(5))
def test_the_cost_model_learns_a_machine_from_two_timings_and_noisy_steps(seed):
    rng = random.Random(seed)
    forward, token, pair = (rate * 10 ** rng.uniform(-1, 1) for rate in (1e-2, 1e-4, 1e-8))

    def job(tokens):
        return Job("", ZImageSettings(prompt=""), Noise(0), tokens, rows=2)

    def true(tokens, degree=1):
        return forward + (token * tokens + pair * tokens**2 / 2) / degree * (1 + 0.1 * (degree > 1))

    costs, errors = Costs(parameters=10**9), []
    costs.calibrate(Ready("cpu", "", False, 0, 0, [(Step, job(size), true(size)) for size in (32, 512)]))
    for _ in range(200):
        tokens, degree = 2 ** rng.randint(5, 13), rng.choice([1, 2])
        errors.append(abs(costs.expected(Step, [job(tokens)], degree) / true(tokens, degree) - 1))
        costs.record(Step, [job(tokens)], degree, true(tokens, degree) * rng.lognormvariate(0, 0.1))
    assert median(errors) < 0.08


def test_a_request_returns_to_the_replica_where_it_failed_when_the_other_leaves():
    bench = started(num_replicas=2, elastic=True)
    bench.submit(steps=3, count=2)
    bench.lose(0, GenerationError("raised"))
    while bench.states != ["ready", "ready"]:
        bench.turn(0)
    bench.until(Step, 1)
    bench.resize(1)
    assert order_of_ends(bench) == [0]
