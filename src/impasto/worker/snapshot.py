"""The part of a job's state that its steps change. The rest is prepared again wherever the job goes on."""

from typing import Any

import torch

from impasto.messages import Snapshot
from impasto.models.family import State
from impasto.worker.serialization import from_bytes, to_bytes

_CHANGING = ("latents", "scheduler", "step", "previous", "cache")


def take_snapshot(state: State[Any]) -> Snapshot:
    return Snapshot(state.step, to_bytes({name: getattr(state, name) for name in _CHANGING}))


def restore(state: State[Any], snapshot: Snapshot, device: torch.device) -> None:
    for name, value in from_bytes(snapshot.data, device).items():
        setattr(state, name, value)
