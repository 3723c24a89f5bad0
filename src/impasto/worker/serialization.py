"""Data with tensors in it, on its way from one worker to another."""

import io
from typing import Any

import torch


def to_bytes(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data: bytes, device: torch.device) -> Any:
    """The value, with what lay on the sender's accelerator on `device`.

    Unpickling is safe here: the data comes from one of this engine's own workers, by the way that commands do.
    """

    def locate(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(data), map_location=locate, weights_only=False)
