from collections import Counter
from itertools import chain
from math import inf

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from impasto.accel.prompt_cache import PromptCache
from impasto.engine.router import Router
from impasto.engine.scheduler import Scheduler
from impasto.engine.task import Task
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import Admit, Decode, Encode, Job, Step
from impasto.request import Noise
from tests.support.pretend import OVERLAPPING, Bench


def job(name, tokens=10, steps=2):
    return Job(name, ZImageSettings(prompt="", num_inference_steps=steps), Noise(0), tokens)


def add(scheduler, job):
    scheduler.waiting.add(Task(job, job.estimate, seconds=job.tokens * job.estimate.steps))


def in_turns(**flags):
    """A replica whose stages take turns, so that its commands come in one order."""
    bench = Bench(overlapping=frozenset(), **flags)
    bench.finish()
    return bench


def test_jobs_join_and_leave_between_steps():
    bench = in_turns()
    bench.submit(steps=3)
    bench.until(Step)
    bench.submit(steps=1)
    bench.finish()
    long, short = "0/0", "1/0"
    assert [(type(command), command.ids) for _, command in bench.sent] == [
        *((Encode, [long]), (Admit, [long]), (Step, [long])),
        *((Encode, [short]), (Admit, [short]), (Step, [long, short]), (Decode, [short])),
        *((Step, [long]), (Decode, [long])),
    ]


def test_a_job_over_the_budget_runs_alone_and_is_not_overtaken():
    bench = Bench()
    for tokens in (10, 500, 10):
        bench.submit(tokens=tokens)
    bench.finish()
    assert bench.batches == [["0/0"]] * 2 + [["1/0"]] * 2 + [["2/0"]] * 2


@given(
    st.lists(st.tuples(st.sampled_from(["add", "cancel", "turn", "turn"]), st.integers(1, 150), st.integers(1, 4))),
    st.integers(1, 4),
    st.sampled_from([frozenset(), OVERLAPPING]),
)
def test_any_history_runs_each_job_exactly_and_leaves_nothing(events, max_jobs, overlapping):
    bench, tickets, cancelled_at = Bench(overlapping=overlapping, max_num_seqs=max_jobs), [], {}
    for kind, number, count in events:
        if kind == "add":
            tickets.append(bench.submit(steps=count, tokens=number))
        elif kind == "cancel" and tickets:
            ticket = tickets[number % len(tickets)]
            cancelled_at.setdefault(f"{ticket.id}/0", len(bench.sent))
            bench.cancel(ticket)
        else:
            bench.turn()
    bench.finish()
    assert not bench.groups[0].held
    assert bench.dispatcher.replicas[0].scheduler.work_left == 0
    jobs = {entry.jobs[0].id: entry.jobs[0] for entry in bench.entries.values()}
    for position, (_, command) in enumerate(bench.sent):
        if isinstance(command, Step):
            assert all(position < cancelled_at.get(name, inf) for name in command.ids)
            assert len(command.ids) <= max_jobs
            assert len(command.ids) == 1 or sum(jobs[name].tokens for name in command.ids) <= 100
    steps = Counter(chain(*bench.batches))
    for ticket in (ticket for ticket in tickets if not ticket.cancelled()):
        assert bench.is_right(ticket)
        assert steps[f"{ticket.id}/0"] == jobs[f"{ticket.id}/0"].settings.num_inference_steps


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("round-robin", [0, 1, 2, 0, 1, 2]),
        ("least-queue-length", [0, 1, 2, 0, 1, 2]),
        ("least-work", [0, 1, 2, 1, 2, 1]),
    ],
)
def test_routing_after_one_large_request(policy, expected):
    router, schedulers, chosen = Router(policy), {index: Scheduler(8, 100) for index in range(3)}, []
    for index, tokens in enumerate([1000, 10, 10, 10, 10, 10]):
        chosen.append(router.choose(schedulers))
        add(schedulers[chosen[-1]], job(str(index), tokens))
    assert chosen == expected


@pytest.mark.parametrize("policy", ["round-robin", "least-work", "least-queue-length", "random"])
def test_routing_uses_every_candidate_and_no_other(policy):
    router = Router(policy)
    assert {router.choose({0: Scheduler(8, 100), 2: Scheduler(8, 100)}) for _ in range(64)} == {0, 2}


def test_the_prompt_cache_evicts_the_least_recently_used():
    encoded = []
    cached = PromptCache(capacity_bytes=80)
    for prompt in "abacab":
        cached(lambda prompt, _: encoded.append(prompt) or torch.zeros(10), prompt, 512)
    assert encoded == list("abcb")
