"""When the head counts as silent or lost, and which error a loss on Ray becomes. No cluster runs."""

import asyncio
import pickle
import sys

import pytest
from ray import exceptions

from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, GenerationError, NotFiniteError, OutOfMemoryError, WorkerLostError
from impasto.executors import ray_link
from impasto.executors.ray_backend import RayBackend
from impasto.executors.ray_head import JOIN_SECONDS, LOST, HeadWatch, patience
from impasto.executors.ray_losses import as_loss, first_cause
from impasto.messages import MAIN_LANE, Fatal, Sleep

# Joins a cluster of its first argument's resource, and ends as Ray ends its driver, at the first command.
MORTAL_BRIDGE = """
import os, sys
from multiprocessing.connection import Connection
from impasto.executors.ray_messages import FromGroup, Joined, Open, Placed
from impasto.messages import Ready

engine = Connection(int(sys.argv[2]))
engine.recv()
engine.send(Joined(sys.argv[1]))
while isinstance(order := engine.recv(), Open):
    engine.send(FromGroup(order.key, Placed(order.resource, [order.index])))
    engine.send(FromGroup(order.key, Ready("cpu", "float32", False, token_budget=1, weight_bytes=1)))
os._exit(1)
"""


def wait(watch, seconds):
    for _ in range(seconds):
        watch.second_passed()


def test_five_silent_seconds_are_trouble_and_one_heartbeat_ends_it():
    watch = HeadWatch(patience=60)
    watch.answered()
    wait(watch, 4)
    assert watch.trouble() is None
    wait(watch, 1)
    assert watch.trouble() == "the Ray head, or this machine's Ray node, has not answered for 5 s"
    watch.answered()
    assert watch.trouble() is None


def test_a_head_is_given_up_only_after_one_unbroken_silence():
    watch = HeadWatch(patience=60)
    for _ in range(3):
        watch.answered()
        wait(watch, 60)
        assert not watch.is_overdue
    wait(watch, 1)
    assert watch.is_overdue


def test_a_first_join_has_its_own_time_and_is_no_trouble():
    watch = HeadWatch(patience=10)
    wait(watch, JOIN_SECONDS)
    assert (watch.trouble(), watch.is_overdue) == (None, False)
    wait(watch, 1)
    assert watch.is_overdue


def test_a_loss_is_trouble_until_a_new_connection_answers():
    watch = HeadWatch(patience=60, is_rejoining=True)
    assert watch.trouble() == LOST
    watch.answered()
    assert watch.trouble() is None


def test_the_patience_is_rays_own(monkeypatch):
    monkeypatch.delenv("RAY_gcs_rpc_server_reconnect_timeout_s", raising=False)
    assert patience() == 60
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "600")
    assert patience() == 600


def test_the_bridges_end_loses_every_group_and_the_next_start_joins_for_the_same_devices(monkeypatch):
    backend = RayBackend(EngineConfig(model="demo", distributed_executor_backend="ray"), None)

    def bridge_finds(resource):
        monkeypatch.setattr(ray_link, "_BRIDGE", (sys.executable, "-c", MORTAL_BRIDGE, resource))

    async def lose_and_rejoin():
        bridge_finds("GPU")
        groups = [backend(0), backend(1)]
        await asyncio.gather(*(group.start({}) for group in groups))
        assert [group.pids for group in groups] == [[0], [1]] and backend.trouble() is None
        groups[0].send(MAIN_LANE, Sleep())
        for group in groups:
            with pytest.raises(WorkerLostError, match=r"Ray head.*status 1"):
                await group.receive()
            await group.close()
        assert backend.trouble() == LOST

        bridge_finds("CPU")
        group = backend(0)
        await group.start({})
        assert (group.description, backend.trouble()) == ("GPU", None)

    try:
        asyncio.run(lose_and_rejoin())
    finally:
        backend.close()


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (exceptions.ActorDiedError(), WorkerLostError),
        (exceptions.ActorUnavailableError("no route", None), WorkerLostError),
        (exceptions.NodeDiedError("gone"), WorkerLostError),
        (exceptions.LocalRayletDiedError(), WorkerLostError),
        (exceptions.OutOfMemoryError("low on memory\nadvice"), OutOfMemoryError),
        (exceptions.RayTaskError("slot", "", ConfigError("no interface")).as_instanceof_cause(), ConfigError),
    ],
)
def test_rays_errors_become_ours_and_ours_keep_their_class(raised, kind):
    relayed = pickle.loads(pickle.dumps(Fatal(as_loss(raised, "Ray lost rank 0"))))
    assert type(relayed.error) is kind and "\n" not in str(relayed.error)


@pytest.mark.parametrize("kind", [WorkerLostError, OutOfMemoryError, NotFiniteError])
def test_a_peers_broken_collective_does_not_hide_the_cause(kind):
    echo = GenerationError("Connection closed by peer")
    cause = kind("rank 1")
    assert first_cause([echo, cause, WorkerLostError("rank 2")]) is cause
    assert first_cause([echo, GenerationError("later")]) is echo
