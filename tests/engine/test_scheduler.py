from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from impasto.accel.prompt_cache import PromptCache
from impasto.catalog.image_settings import ZImageSettings
from impasto.engine.queue import Task
from impasto.engine.router import Router
from impasto.engine.scheduler import Scheduler
from impasto.messages import Admit, Decode, Drop, Job, Step
from impasto.request import Noise


def job(name, tokens=10, steps=2):
    return Job(name, ZImageSettings(prompt="", num_inference_steps=steps), Noise(0), tokens)


def add(scheduler, job):
    scheduler.waiting.add(Task(job, seconds=job.tokens * job.settings.num_inference_steps))


def turn(scheduler, meanwhile=lambda: None):
    command = scheduler.next_command()
    meanwhile()
    if command:
        scheduler.record(command)
    for job_id in command.ids if isinstance(command, Decode) else ():
        scheduler.running.pop(job_id, None)
    return command


def test_jobs_join_and_leave_between_steps():
    scheduler, long, short = Scheduler(8, 100), job("long", steps=3), job("short", steps=1)
    add(scheduler, long)
    commands = [turn(scheduler), turn(scheduler)]
    add(scheduler, short)
    commands += iter(lambda: turn(scheduler), None)
    assert commands == [
        *(Admit([long]), Step(["long"])),
        *(Admit([short]), Step(["long", "short"]), Decode(["short"])),
        *(Step(["long"]), Decode(["long"])),
    ]


def test_a_job_over_the_budget_runs_alone_and_is_not_overtaken():
    scheduler = Scheduler(8, 100)
    for each in (job("first"), job("huge", tokens=500), job("last")):
        add(scheduler, each)
    steps = [command.ids for command in iter(lambda: turn(scheduler), None) if isinstance(command, Step)]
    assert steps == [["first"]] * 2 + [["huge"]] * 2 + [["last"]] * 2


@given(
    st.lists(st.tuples(st.sampled_from(["add", "cancel", "turn", "turn"]), st.integers(1, 150), st.integers(1, 4))),
    st.integers(1, 4),
)
def test_any_history_runs_each_job_exactly_and_leaves_nothing(events, max_jobs):
    scheduler, jobs, cancelled = Scheduler(max_jobs, 100), {}, set()
    held, steps, decoded = set(), Counter(), []

    def play(meanwhile=lambda: None):
        cancelled_before = set(cancelled)
        match command := turn(scheduler, meanwhile):
            case Admit(admitted):
                held.update(each.id for each in admitted)
            case Step(ids):
                assert set(ids) <= held - cancelled_before
                assert len(ids) == 1 or (len(ids) <= max_jobs and sum(jobs[name].tokens for name in ids) <= 100)
                steps.update(ids)
            case Decode(ids):
                assert set(ids) <= held
                decoded.extend(ids)
                held.difference_update(ids)
            case Drop(ids):
                held.difference_update(ids)
        return command

    def cancel(name):
        cancelled.add(name)
        scheduler.cancel(name)

    for kind, number, count in events:
        if kind == "add":
            name = str(len(jobs))
            jobs[name] = job(name, number, count)
            add(scheduler, jobs[name])
        elif kind == "cancel" and jobs:
            play(lambda number=number: cancel(str(number % len(jobs))))  # while a command is at the workers
        else:
            play()
    while play():
        pass
    assert not held
    assert scheduler.work_left == 0
    for name in jobs.keys() - cancelled:
        assert (steps[name], decoded.count(name)) == (jobs[name].settings.num_inference_steps, 1)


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
