"""A few hundred histories; that a seed replays one; and that the judge finds faults which are planted."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from impasto.engine.blame import Blame, Failure
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.group_state import GroupState
from impasto.engine.ledger import Ticket
from impasto.server.stored_jobs.attempts import Attempts
from tests.simulation.history import History

pytestmark = pytest.mark.usefixtures("no_logs")


@pytest.fixture
def no_logs(caplog):
    caplog.set_level("CRITICAL", "impasto")


def run(seed):
    history = History(seed)
    try:
        history.run()
    except Exception as breach:
        breach.add_note(f"python -m benchmarks.histories --replay {seed}")
        raise
    return history


def breach_of(seed):
    try:
        History(seed).run()
    except AssertionError as breach:
        return str(breach)
    return ""


def test_histories_keep_the_invariants():
    outcomes = sum((run(seed).judge.outcomes for seed in range(300)), Counter())
    assert {
        *("right", "cancelled", "GenerationError", "RequestTimeoutError", "UnavailableError"),
        *("restarts", "restarts of the front", "long steps cut short", "health checks"),
        *("sleeps", "wake-ups", "sleep calls overtaken", "stored jobs completed", "stored jobs pinned"),
    } <= outcomes.keys()


def test_a_seed_replays_its_history_in_another_process():
    script = "from tests.simulation.test_histories import run; print([run(seed).timeline.log for seed in range(20)])"
    elsewhere = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True, text=True
    )
    logs = [run(seed).timeline.log for seed in range(20)]
    assert elsewhere.stdout == f"{logs}\n", elsewhere.stderr
    assert len(set(map(str, logs))) == 20


def _settle_without_an_answer(self, entry, answer):
    self.withdraw(entry.ticket.id)


def _run_callbacks_twice(self, result, set_result=Ticket.set_result):
    set_result(self, result)
    self._invoke_callbacks()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "breach"),
    [
        (GroupState, "probe_is_late", lambda self, now: setattr(self.probe, "deadline", now + 60), "^ready, though"),
        (GroupState, "has_left_its_devices", True, "asleep, with weights in place"),
        (GroupState, "is_awake", True, "awake, with weights parked|^ready, though"),
        (Failure, "came_from_outside", False, "given up without evidence"),
        (Blame, "verdict", lambda self, error: None, "for ever"),
        (Attempts, "is_proven_faulty", False, "brings the server down for ever"),
        (Dispatcher, "_stays_down", lambda self, group: False, "said to be free"),
        (Dispatcher, "_settle", _settle_without_an_answer, "waits for ever"),
        (Ticket, "set_result", _run_callbacks_twice, "settled twice"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_planted_fault_is_found(owner, name, fault, breach, monkeypatch):
    monkeypatch.setattr("tests.simulation.history._LONGEST_CALM", 1500)
    monkeypatch.setattr(owner, name, fault)
    assert any(re.search(breach, breach_of(seed)) for seed in range(1000))
