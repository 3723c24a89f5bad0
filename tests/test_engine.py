"""The engine with real workers: routing, cancelling, and what happens when things fail."""

import json
import signal
import socket
import threading
from concurrent.futures import wait
from contextlib import closing, contextmanager

import psutil
import pytest
import uvicorn

from impasto.config.engine import build_config
from impasto.engine.engine import Engine
from impasto.errors import GenerationError, UnavailableError
from impasto.messages import Admit, Drop, Step
from impasto.request import Request
from impasto.server.app import build_app
from impasto.server.lobby import Lobby
from impasto.server.service import Service
from tests.support.server import is_gone, wait_until
from tests.support.stock import assert_same_picture

SMALL = dict(height=48, width=48, num_inference_steps=3)
SLOW = dict(height=512, width=512, num_inference_steps=1000)

# Workers import this at start. On the last rank, a forward that holds an 80-pixel square runs out of memory.
FAULTY = """
import sys
if "impasto.worker" in sys.orig_argv:
    from impasto.models.family import Family
    def forward(self, branches, group, real=Family.forward):
        if group.whole.index == group.whole.size - 1 and any(len(branch.tokens) == 25 for branch in branches):
            raise MemoryError("out of memory")
        return real(self, branches, group)
    Family.forward = forward
"""
POISON = dict(SMALL, height=80, width=80)


@contextmanager
def started(folder, scratch, **settings):
    (scratch / "sitecustomize.py").write_text(FAULTY)
    config = build_config(
        model=folder, dtype="float32", enforce_eager=True, env={"PYTHONPATH": str(scratch)}, **settings
    )
    with closing(Engine(config)) as engine:
        engine.started.result()
        yield engine


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    folder, scratch = checkpoint("z-image"), tmp_path_factory.mktemp("faulty")
    with started(folder, scratch, num_replicas=2, omni_lb_policy="round-robin") as engine:
        yield engine


@pytest.fixture
def commands(pair, monkeypatch):
    """What each replica's workers are told."""
    logs = [[], []]
    for replica, log in zip(pair.replicas, logs, strict=True):
        monkeypatch.setattr(
            replica.workers,
            "call",
            lambda command, call=replica.workers.call, log=log: log.append(command) or call(command),
        )
    return logs


def assert_empty(engine):
    wait_until(lambda: not engine.ledger.entries)
    assert [replica.scheduler.work_left for replica in engine.replicas] == [0] * len(engine.replicas)


def submit_running(engine, settings):
    stepped = threading.Event()
    ticket = engine.submit(Request("slow", settings), lambda *_: stepped.set())
    assert stepped.wait(60)
    return ticket


def test_round_robin_alternates_and_both_replicas_give_stock(pair, stock):
    results = [ticket.result() for ticket in [pair.submit(Request("a cat", SMALL, seed=seed)) for seed in range(4)]]
    assert [result.replica for result in results] in ([0, 1, 0, 1], [1, 0, 1, 0])
    for seed, result in enumerate(results):
        assert_same_picture(result.outputs[0].data, stock("z-image").pixels("a cat", seed, **SMALL))
    assert_empty(pair)


def test_cpu_workers_are_pinned_to_separate_cores(pair):
    first, second = (set(psutil.Process(replica.workers.pids[0]).cpu_affinity()) for replica in pair.replicas)
    assert not first & second or len(psutil.Process().cpu_affinity()) == 1


def test_progress_counts_every_step_of_every_picture(pair):
    seen = []
    pair.submit(Request("a cat", SMALL, count=2), lambda *counts: seen.append(counts)).result()
    assert seen == [(0, 6), (2, 6), (4, 6), (6, 6)]


def test_a_short_request_passes_a_long_one_and_an_abort_stays_on_its_replica(pair, commands):
    slow = submit_running(pair, SLOW)
    home = pair.ledger.entries[slow.id].replica
    assert {pair.submit(Request("quick", SMALL)).result().replica for _ in range(2)} == {0, 1}
    assert not slow.done()
    slow.cancel()
    assert wait([slow], 10).done
    wait_until(lambda: Drop([f"{slow.id}/0"]) in commands[home])
    assert slow.id not in repr(commands[1 - home])
    assert_empty(pair)


def test_a_client_that_disconnects_stops_its_work_within_a_step(pair, commands):
    http = uvicorn.Server(
        uvicorn.Config(
            build_app(Service(pair, Lobby(pair), ["tiny"], frozenset(), None)), log_config=None, lifespan="off"
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        body = json.dumps(dict(prompt="a cat", size="1024x1024", num_inference_steps=200))
        head = "POST /v1/images/generations HTTP/1.1\r\nHost: x\r\nContent-Type: application/json"
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            log = wait_until(lambda: next((log for log in commands if len(log) == 2), None))  # a step of seconds began
        wait_until(lambda: isinstance(log[-1], Drop))
        http.should_exit = True
        thread.join()
    assert [type(command) for command in log] == [Admit, Step, Drop]
    assert_empty(pair)


def test_a_request_that_fails_takes_none_of_its_batch_with_it(pair, commands, stock):
    kinds = [dict(SMALL, num_inference_steps=30)] * 4 + [POISON] * 2
    tickets = [pair.submit(Request("a cat", settings, seed=1)) for settings in kinds]
    for ticket in tickets[:4]:
        assert_same_picture(ticket.result().outputs[0].data, stock("z-image").pixels("a cat", 1, **kinds[0]))
    for ticket in tickets[4:]:
        with pytest.raises(GenerationError, match="MemoryError: out of memory"):
            ticket.result()
    assert any(isinstance(command, Step) and len(command.ids) == 3 for command in commands[0])
    assert_empty(pair)


def test_output_that_is_not_finite_is_an_error_and_not_a_black_picture(pair):
    with pytest.raises(GenerationError, match="not finite"):
        pair.submit(Request("a cat", dict(SMALL, guidance_scale=1e38))).result()


def test_a_killed_worker_fails_its_running_request_and_comes_back(pair, stock):
    running = submit_running(pair, dict(SLOW, height=1024, width=1024))  # fills its replica's token budget
    replica = pair.replicas[pair.ledger.entries[running.id].replica]
    others = [pair.submit(Request("a cat", SMALL, seed=2)) for _ in range(2)]
    wait_until(lambda: replica.scheduler.waiting)
    psutil.Process(replica.workers.pids[0]).send_signal(signal.SIGKILL)
    with pytest.raises(GenerationError, match="ended by signal 9"):
        running.result(30)
    expected = stock("z-image").pixels("a cat", 2, **SMALL)
    for ticket in others:
        assert ticket.result(30).replica != replica.index
        assert_same_picture(ticket.result().outputs[0].data, expected)
    assert pair.trouble() is None
    wait_until(lambda: replica.state == "ready", 120)
    results = [pair.submit(Request("a cat", SMALL, seed=2)).result() for _ in range(2)]
    assert_same_picture(next(each for each in results if each.replica == replica.index).outputs[0].data, expected)
    assert_empty(pair)


def test_a_failure_on_one_rank_is_an_error_and_the_group_starts_again(checkpoint, stock, tmp_path):
    with started(checkpoint("z-image"), tmp_path, ulysses_degree=2) as engine:
        first_workers = [psutil.Process(pid) for pid in engine.replicas[0].workers.pids]
        addresses = {each.laddr.ip for worker in first_workers for each in worker.net_connections()}
        assert addresses == {"127.0.0.1"}
        with pytest.raises(GenerationError, match="MemoryError: out of memory"):
            engine.submit(Request("a cat", POISON)).result(60)
        assert engine.trouble() == "the workers are restarting"
        result = engine.submit(Request("a cat", SMALL, seed=2)).result(120)
        assert_same_picture(result.outputs[0].data, stock("z-image").pixels("a cat", 2, **SMALL))
        assert all(map(is_gone, first_workers))

        # Now the restart fails too: whatever waits for it is answered.
        (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
        psutil.Process(engine.replicas[0].workers.pids[1]).kill()
        wait_until(engine.trouble)
        with pytest.raises(UnavailableError, match="could not be restarted"):
            engine.submit(Request("a cat", SMALL)).result(60)
        assert_empty(engine)


def test_closing_answers_what_is_open_and_leaves_no_worker(pair):
    ticket, workers = submit_running(pair, SLOW), [psutil.Process(each.workers.pids[0]) for each in pair.replicas]
    pair.close()
    assert isinstance(ticket.exception(0), UnavailableError)
    assert all(map(is_gone, workers))
    with pytest.raises(UnavailableError, match="closed"):
        pair.submit(Request("a cat", SMALL))
