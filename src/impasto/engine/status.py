"""What the engine tells of itself: plain data, ready for JSON."""

from typing import Literal, TypedDict

# "down" waits out its back-off, "draining" finishes its work before it leaves, and "stopping" frees its devices.
# "unresponsive" has not answered a probe in time, and is replaced unless it does.
State = Literal["starting", "ready", "unresponsive", "down", "draining", "stopping", "asleep"]


class ReplicaStatus(TypedDict):
    index: int
    state: State
    place: str
    pids: list[int]
    restarts: int
    waiting: int
    running: int
    last_error: str | None


class PoolWorkerStatus(TypedDict):
    device: int  # as in encoder_devices or decoder_devices
    stages: list[str]
    state: State
    place: str
    pids: list[int]
    restarts: int
    last_error: str | None


class Status(TypedDict):
    """The engine's load and its workers. Counts are of requests."""

    waiting: int
    running: int
    queued_bytes: int
    wanted_replicas: int
    replicas: list[ReplicaStatus]
    pool_workers: list[PoolWorkerStatus]
