"""A request's adapter, fitted to the parameters that one rank has loaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from impasto.accel.shifts import Shift, shifted
from impasto.accel.side_path import SidePath, through
from impasto.models.fitting import shift, side_path
from impasto.weights.changes import Changes
from impasto.weights.lora_formats import AdapterError
from impasto.weights.placeholders import Piece


@dataclass(frozen=True)
class UsedParameter:
    """A parameter that this rank has loaded."""

    module: nn.Module
    name: str
    pieces: tuple[Piece, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    """A request's adapter, on the device."""

    paths: dict[nn.Linear, SidePath] = field(default_factory=dict)
    shifts: dict[nn.Module, dict[str, Shift]] = field(default_factory=dict)

    @contextmanager
    def applied(self, scale: float) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, path in self.paths.items():
                stack.enter_context(through(layer, path, scale))
            for module, shifts in self.shifts.items():
                stack.enter_context(shifted(module, shifts, scale))
            yield


def fit_adapter(changes: Changes, parameters: Sequence[UsedParameter], device: torch.device) -> FittedAdapter:
    fitted = FittedAdapter()
    for used in parameters:
        if isinstance(used.module, nn.Linear) and used.name == "weight":
            if (path := side_path(changes, used.pieces)) is not None:
                fitted.paths[used.module] = path.to(device, used.dtype)
        elif (own := shift(changes, used.pieces, device)) is not None:
            if not used.module.get_parameter(used.name).numel():  # a stand-in, which no shift would reach
                raise AdapterError(
                    f"changes {used.pieces[0].key!r}, a vocabulary that is kept in its file's small form;"
                    " only an adapter in --lora-path can do that"
                )
            fitted.shifts.setdefault(used.module, {})[used.name] = own
    return fitted
