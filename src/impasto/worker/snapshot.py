"""The part of a job's state that its steps change. The rest is prepared again wherever the job goes on."""

import io
from typing import Any

import torch

from impasto.messages import Snapshot
from impasto.models.family import State

_CHANGING = ("latents", "scheduler", "step", "previous", "cache")


def take_snapshot(state: State[Any]) -> Snapshot:
    torch.save({name: getattr(state, name) for name in _CHANGING}, file := io.BytesIO())
    return Snapshot(state.step, file.getvalue())


def restore(state: State[Any], snapshot: Snapshot, device: torch.device) -> None:
    """The data comes from one of this engine's own workers, by the way that commands do."""

    def locate(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    vars(state).update(torch.load(io.BytesIO(snapshot.data), map_location=locate, weights_only=False))
