"""The engine with real workers: routing, cancelling, and what happens when things fail."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
import uvicorn

from impasto.config.build import build_config
from impasto.engine.engine import Engine, Prepared
from impasto.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from impasto.messages import Admit, Drop, Encode, Step, Synchronize
from impasto.request import Request
from impasto.server.app import build_app
from impasto.server.guards.admission import AdmissionControl
from impasto.server.service import Service
from tests.support.faults import Faults
from tests.support.server import is_gone, suspended, wait_until, wait_until_idle
from tests.support.stock import assert_same_picture

SMALL = dict(height=48, width=48, num_inference_steps=3)
SLOW = dict(height=512, width=512, num_inference_steps=1000)


@contextmanager
def started(folder, faults, **settings):
    """Under fifo, what shares a batch does not depend on how fast the machine is. Nor does a stopped worker's fate."""
    settings |= dict(dtype="float32", enforce_eager=True, scheduling_policy="fifo", probe_timeout=300)
    config = build_config(model=folder, env=faults.env, **settings)
    with closing(Engine(config)) as engine:
        engine.started.result()
        yield engine


@pytest.fixture(scope="module")
def shared_faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def faults(shared_faults):
    yield shared_faults
    shared_faults.clear()


def two_replicas(checkpoint, faults):
    limits = dict(max_queued_requests=40, max_queued_bytes=20_000)
    return started(checkpoint("z-image"), faults, num_replicas=2, omni_lb_policy="round-robin", **limits)


@pytest.fixture(scope="module")
def shared_pair(checkpoint, shared_faults):
    with two_replicas(checkpoint, shared_faults) as engine:
        yield engine


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    assert_empty(shared_pair)


@pytest.fixture
def own_pair(checkpoint, faults):
    """For a test that kills, removes or closes a replica."""
    with two_replicas(checkpoint, faults) as engine:
        yield engine


@pytest.fixture
def commands(pair, monkeypatch):
    """What each replica's workers are told."""
    logs = [[], []]
    for index, log in enumerate(logs):
        group = pair._driver.groups[index]

        def send(lane, command, send=group.send, log=log):
            if not isinstance(command, Synchronize):  # a probe
                log.append(command)
            send(lane, command)

        monkeypatch.setattr(group, "send", send)
    return logs


def replicas(engine, key):
    return [replica[key] for replica in engine.status()["replicas"]]


def workers(engine):
    return [psutil.Process(pid) for pids in replicas(engine, "pids") for pid in pids]


def assert_empty(engine):
    wait_until(lambda: not engine.open_requests and not engine.status()["queued_bytes"])
    # A cancelled request stops counting at once, perhaps before the engine's thread has even seen it arrive.
    caught_up = threading.Event()
    engine._driver.post(caught_up.set)
    assert caught_up.wait(180)
    wait_until(lambda: not engine.ledger.entries)
    wait_until(lambda: all(replica.is_idle for replica in engine._dispatcher.replicas.values()))
    assert replicas(engine, "waiting") == replicas(engine, "running") == [0] * len(replicas(engine, "index"))


def assert_stock(stock, ticket, prompt, seed, settings=SMALL):
    assert_same_picture(ticket.result(180).outputs[0].data, stock("z-image").pixels(prompt, seed, **settings))


def submit_running(engine, settings):
    stepped = threading.Event()
    ticket = engine.submit(Request("slow", settings), lambda *_: stepped.set())
    assert stepped.wait(180)
    return ticket


def test_round_robin_alternates_and_both_replicas_give_stock(pair, stock):
    results = [ticket.result() for ticket in [pair.submit(Request("a cat", SMALL, seed=seed)) for seed in range(4)]]
    assert [result.replica for result in results] in ([0, 1, 0, 1], [1, 0, 1, 0])
    for seed, result in enumerate(results):
        assert_same_picture(result.outputs[0].data, stock("z-image").pixels("a cat", seed, **SMALL))
    assert_empty(pair)


def test_cpu_workers_are_pinned_to_separate_cores(pair):
    first, second = (set(worker.cpu_affinity()) for worker in workers(pair))
    assert not first & second or len(psutil.Process().cpu_affinity()) == 1


def test_progress_counts_every_step_of_every_picture(pair):
    seen = []
    pair.submit(Request("a cat", SMALL, count=2), lambda *counts: seen.append(counts)).result()
    assert seen == [(0, 6), (2, 6), (4, 6), (6, 6)]


def test_a_short_request_passes_a_long_one_and_an_abort_stays_on_its_replica(pair, commands):
    slow = submit_running(pair, SLOW)
    home = pair.ledger.entries[slow.id].tasks[f"{slow.id}/0"].replica
    assert {pair.submit(Request("quick", SMALL)).result().replica for _ in range(2)} == {0, 1}
    assert not slow.done()
    slow.cancel()
    assert wait([slow], 180).done
    wait_until(lambda: Drop([f"{slow.id}/0"]) in commands[home])
    assert slow.id not in repr(commands[1 - home])
    assert_empty(pair)


def test_a_client_that_disconnects_stops_its_work_within_a_step(pair, faults, commands):
    faults.arm("stop", at=1, times=1)  # so the step lasts until the client has gone
    http = uvicorn.Server(
        uvicorn.Config(
            build_app(Service(pair, AdmissionControl(pair), ["tiny"], frozenset(), None)),
            log_config=None,
            lifespan="off",
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        body = json.dumps(dict(prompt="a cat", size="48x48", num_inference_steps=200))
        head = "POST /v1/images/generations HTTP/1.1\r\nHost: x\r\nContent-Type: application/json"
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            (busy,) = wait_until(lambda: [each for each in workers(pair) if each.status() == psutil.STATUS_STOPPED])
        wait_until(lambda: not pair.open_requests)
        busy.resume()
        (log,) = filter(None, commands)
        wait_until(lambda: isinstance(log[-1], Drop))
        http.should_exit = True
        thread.join()
    assert [type(command) for command in log] == [Encode, Admit, Step, Drop]
    assert_empty(pair)


def test_equal_requests_at_one_moment_each_get_their_own_answer(pair, stock):
    barrier = threading.Barrier(32)

    def call(seed):
        barrier.wait()
        return pair.submit(Request("a cat", SMALL, seed=seed))

    with ThreadPoolExecutor(32) as pool:
        tickets = list(pool.map(call, [0, 1, 2, 3] * 8))
    assert len({ticket.id for ticket in tickets}) == 32
    expected = [stock("z-image").pixels("a cat", seed, **SMALL) for seed in range(4)]
    for ticket, pixels in zip(tickets, expected * 8, strict=True):
        assert_same_picture(ticket.result(180).outputs[0].data, pixels)
    assert_empty(pair)


def test_the_queue_is_bounded_by_count_and_by_bytes_and_cancelling_empties_it(pair):
    with pytest.raises(RequestError, match="max_queued_bytes"):
        pair.submit(Request("a" * 20_001, SMALL))
    tickets = [pair.submit(Request("a" * 15_000, SLOW))]
    with pytest.raises(OverloadedError, match="20000 bytes"):
        pair.submit(Request("a" * 15_000, SMALL))
    tickets += [pair.submit(Request("slow", SLOW)) for _ in range(39)]
    with pytest.raises(OverloadedError, match="40 requests") as refusal:
        pair.submit(Request("a cat", SMALL))
    assert refusal.value.retry_after >= 1
    patient = pair.submit(Request("a cat", SMALL), patient=True)
    wait_until(lambda: (status := pair.status())["running"] and status["waiting"] + status["running"] == 41)
    for ticket in tickets:
        ticket.cancel()
    assert patient.result(180).outputs
    assert_empty(pair)


def test_a_request_counts_before_the_engines_thread_has_seen_it(pair):
    async def admit_two_uploads():
        admission = AdmissionControl(pair)
        admission.admit(1)
        with pytest.raises(OverloadedError, match="40 requests"):
            admission.admit(1)

    with pair._driver.lock:  # which stops that thread, and not this one
        tickets = [pair.submit(Request("slow", SLOW)) for _ in range(39)]
        try:
            asyncio.run(admit_two_uploads())
            assert (pair.status()["waiting"], pair.status()["running"]) == (39, 0)
        finally:
            for ticket in tickets:
                ticket.cancel()
    assert_empty(pair)


def test_a_request_that_fails_takes_none_of_its_batch_with_it(pair, faults, commands, stock):
    faults.arm("oom", "poison")
    longer = dict(SMALL, num_inference_steps=30)
    with suspended(workers(pair)):  # so that none is far ahead before the last has come
        tickets = [pair.submit(Request(prompt, longer, seed=1)) for prompt in ["a cat"] * 4 + ["poison"] * 2]
        wait_until(lambda: sum(replicas(pair, "waiting") + replicas(pair, "running")) == 6)
    for ticket in tickets[:4]:
        assert_stock(stock, ticket, "a cat", 1, longer)
    for ticket in tickets[4:]:
        with pytest.raises(GenerationError, match="failed twice: OutOfMemoryError: out of memory"):
            ticket.result()
    assert any(isinstance(command, Step) and len(command.ids) == 3 for command in commands[0])
    assert replicas(pair, "restarts") == [0, 0]
    assert_empty(pair)


@pytest.mark.parametrize(("kind", "at"), [("crowded", None), ("raise", 2), ("oom", "decode")])
def test_a_fault_that_passes_costs_no_picture(pair, faults, stock, kind, at):
    faults.arm(kind, at=at, times=1)
    outputs = pair.submit(Request("a cat", SMALL, count=2, seed=0)).result(180).outputs
    for seed, output in enumerate(outputs):
        assert_same_picture(output.data, stock("z-image").pixels("a cat", seed, **SMALL))
    assert not faults.armed
    assert replicas(pair, "restarts") == [0, 0]


def test_output_that_is_not_finite_is_an_error_for_that_request_only(pair, faults, stock):
    faults.arm("nan", "poison", at=2)
    tickets = [pair.submit(Request(prompt, SMALL, seed=1)) for prompt in ("a cat", "a cat", "poison")]
    request_id, (job,) = pair.prepare(Request("a cat", dict(SMALL, guidance_scale=2)))
    overflowing = replace(job, settings=job.settings.model_copy(update=dict(guidance_scale=1e38)))  # past the limits
    for spoilt in (tickets.pop(), pair.submit(Prepared(request_id, [overflowing]))):
        with pytest.raises(GenerationError, match="not finite"):
            spoilt.result(180)
    for ticket in tickets:
        assert_stock(stock, ticket, "a cat", 1)


def test_a_progress_callback_that_raises_harms_nothing(pair, stock):
    assert_stock(stock, pair.submit(Request("a cat", SMALL, seed=1), lambda *_: 1 / 0), "a cat", 1)
    assert replicas(pair, "restarts") == [0, 0]


def test_an_idle_engine_only_probes_its_workers(pair, commands, monkeypatch):
    answered = []
    monkeypatch.setattr(pair._dispatcher, "on_command_done", lambda group, *_: answered.append(group.index))
    wait_until(lambda: set(answered) == {0, 1})
    wait_until_idle(*workers(pair))
    assert commands == [[], []]


@pytest.mark.slow
def test_a_killed_worker_loses_no_request_and_comes_back(own_pair, stock):
    victim, longer = workers(own_pair)[0], dict(SMALL, num_inference_steps=30)
    victim.suspend()  # so that its share is still open at the kill
    tickets = [own_pair.submit(Request("a cat", longer, seed=2)) for _ in range(10)]
    wait_until(lambda: replicas(own_pair, "running")[0])
    victim.kill()
    expected = stock("z-image").pixels("a cat", 2, **longer)
    for ticket in tickets:
        assert_same_picture(ticket.result(180).outputs[0].data, expected)
    assert own_pair.trouble() is None
    wait_until(lambda: replicas(own_pair, "state") == ["ready", "ready"], 180)
    assert replicas(own_pair, "restarts") == [1, 0]
    assert "ended by signal 9" in replicas(own_pair, "last_error")[0]
    results = [own_pair.submit(Request("a cat", longer, seed=2)).result() for _ in range(2)]
    assert_same_picture(next(each for each in results if each.replica == 0).outputs[0].data, expected)
    assert_empty(own_pair)


def test_a_leaving_replica_drains_first(own_pair, stock):
    with pytest.raises(RequestError, match="from 1 to 2"):
        own_pair.resize(3)
    leaver = workers(own_pair)[1]
    leaver.suspend()
    tickets = [own_pair.submit(Request("a cat", SMALL, seed=2)) for _ in range(2)]
    wait_until(lambda: replicas(own_pair, "running")[1])
    own_pair.resize(1)
    wait_until(lambda: replicas(own_pair, "state") == ["ready", "draining"])
    assert {own_pair.submit(Request("a cat", SMALL)).result(180).replica for _ in range(2)} == {0}
    leaver.resume()
    assert {ticket.result(180).replica for ticket in tickets} == {0, 1}
    wait_until(lambda: replicas(own_pair, "index") == [0])
    assert is_gone(leaver)


def test_closing_answers_what_is_open_and_leaves_no_worker(own_pair):
    ticket, processes = submit_running(own_pair, SLOW), workers(own_pair)
    own_pair.close()
    assert isinstance(ticket.exception(0), UnavailableError)
    assert (own_pair.alive, own_pair.trouble()) == (False, "the engine is closed")
    assert all(map(is_gone, processes))
    with pytest.raises(UnavailableError, match="closed"):
        own_pair.submit(Request("a cat", SMALL), patient=True)


def test_a_request_after_a_failed_start_is_told_the_cause():
    with closing(Engine(build_config(startup_timeout=0.001))) as engine:
        wait_until(lambda: engine.closed)
        for patient in (False, True):
            with pytest.raises(UnavailableError, match=r"could not start: .*\(startup_timeout\)"):
                engine.submit(Request("a cat"), patient=patient)


def test_a_worker_that_outlasts_its_kill_does_not_hold_up_the_close(monkeypatch, caplog):
    monkeypatch.setattr("impasto.executors.local._EXIT_SECONDS", 0.1)
    monkeypatch.setattr("impasto.executors.local.os.killpg", lambda *_: None)  # as when it is stuck in a GPU's driver
    with closing(Engine(build_config())) as engine:
        (stuck,) = wait_until(lambda: workers(engine))
        stuck.suspend()
        closer = threading.Thread(target=engine.close)
        closer.start()
        closer.join(120)
        hung = closer.is_alive()
        stuck.kill()
    assert not hung
    assert f"{stuck.pid}" in caplog.text


@pytest.mark.slow
def test_a_group_outlives_one_rank_out_of_memory_and_then_gives_up_restarting(checkpoint, stock, tmp_path):
    faults = Faults(tmp_path)
    with started(checkpoint("z-image"), faults, ulysses_degree=2) as engine:
        first_workers = workers(engine)
        addresses = {each.laddr.ip for worker in first_workers for each in worker.net_connections()}
        assert addresses == {"127.0.0.1"}

        # A rank that decodes by itself keeps no other waiting, so its failure needs no restart.
        faults.arm("oom", "too large", at="decode", times=2)
        with pytest.raises(GenerationError, match="failed twice: OutOfMemoryError: out of memory"):
            engine.submit(Request("too large", SMALL)).result(180)
        assert (engine.trouble(), replicas(engine, "restarts")) == (None, [0])

        faults.arm("oom", "poison", rank=1, at=2)  # while rank 0 waits for it
        with pytest.raises(GenerationError, match="failed twice: OutOfMemoryError: out of memory"):
            engine.submit(Request("poison", SMALL)).result(180)
        assert (engine.alive, engine.trouble(), faults.armed) == (True, "the workers are restarting", 1)
        assert_stock(stock, engine.submit(Request("a cat", SMALL, seed=2)), "a cat", 2)
        assert replicas(engine, "restarts") == [2]
        assert all(map(is_gone, first_workers))

        # Now every restart fails: whatever waits for one is answered.
        (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
        workers(engine)[1].kill()
        with pytest.raises(UnavailableError, match=r"could not be restarted: .* exited with status 3"):
            engine.submit(Request("a cat", SMALL)).result(180)
        assert not engine.alive
        assert_empty(engine)


@pytest.mark.slow
def test_the_watchdog_ends_a_worker_that_hangs_and_the_request_waits_for_the_restart(checkpoint, faults, stock):
    with started(checkpoint("z-image"), faults, watchdog_timeout=5) as engine:
        (hung,) = workers(engine)
        faults.arm("hang", at=2, times=1)
        assert_stock(stock, engine.submit(Request("a cat", SMALL, seed=2)), "a cat", 2)
        assert "watchdog_timeout" in replicas(engine, "last_error")[0]
        assert is_gone(hung)


@pytest.mark.slow
def test_nothing_is_left_of_stopped_and_stuck_ranks_after_the_parent_is_killed(checkpoint, faults, tmp_path):
    faults.arm("stop", rank=1, at=2)  # so rank 0 is stuck in a collective
    script = f"""
from impasto import Omni
Omni({str(checkpoint("z-image"))!r}, ulysses_degree=2, enforce_eager=True).generate("a cat", **{SMALL})
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | faults.env | {"TMPDIR": str(tmp_path)}
    ) as parent:
        try:
            family = psutil.Process(parent.pid).children
            wait_until(lambda: any(child.status() == psutil.STATUS_STOPPED for child in family()), 180)
            children = family(recursive=True)
            assert list(tmp_path.glob("impasto-*"))
        finally:
            parent.kill()
    wait_until(lambda: all(map(is_gone, children)) and not list(tmp_path.glob("impasto-*")))
