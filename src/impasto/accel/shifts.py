"""Changes small parameters for a while: biases, norms, tables and convolutions, which can have no side path.

The stored values are never written to. The sum is made whenever the parameter is read, because offload and HSDP put
its values on the device only just before that.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from impasto.torch_private import parameter_table, set_parameter_table


@dataclass(frozen=True)
class Shift:
    """An adapter's change to one parameter, in float32.

    At full strength the parameter becomes `(parameter + difference) * (1 + growth)`.
    """

    difference: Tensor
    growth: Tensor | None

    def applied_to(self, values: Tensor, scale: float) -> nn.Parameter:
        step = self.difference
        if self.growth is not None:
            step = step + (values + step) * self.growth
        return nn.Parameter(values.add(step, alpha=scale).to(values.dtype), requires_grad=False)


# Each adapter's shifts of one module, by the names of its own parameters, with its scale. They apply in this order.
ScaledShifts = Sequence[tuple[Mapping[str, Shift], float]]


class _ShiftedParameters(dict[str, Any]):
    """A module's parameters. Those that it reads by name come with their shifts."""

    def __init__(self, parameters: Mapping[str, Any], shifts: ScaledShifts) -> None:
        super().__init__(parameters)
        self._shifts = shifts

    def __getitem__(self, name: str) -> Any:
        values = super().__getitem__(name)
        if type(values) is not nn.Parameter:  # HSDP's shard, which only FSDP2 itself reads
            return values
        for shifts, scale in self._shifts:
            if name in shifts:
                values = shifts[name].applied_to(values, scale)
        return values


@contextmanager
def shifted(module: nn.Module, shifts: ScaledShifts) -> Iterator[None]:
    """Applies the shifts for a while. A module takes all of its adapters' at once."""
    own = parameter_table(module)
    set_parameter_table(module, _ShiftedParameters(own, shifts))
    try:
        yield
    finally:
        own.update(parameter_table(module).items())  # HSDP exchanges parameters as it runs
        set_parameter_table(module, own)
