"""Decides which rows can share a forward despite their adapters, and applies those for it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from impasto.accel.row_adapters import RowAdapters, Stack
from impasto.catalog.lora import Loras
from impasto.models.adapters import Adapters
from impasto.models.modulation import Modulation


class AdapterMixer:
    """The adapters of a denoiser's forwards. All ranks that run one come to the same answers."""

    def __init__(self, adapters: Adapters, rows: RowAdapters) -> None:
        self._adapters = adapters
        self._rows = rows
        self._modules: dict[nn.Module, set[nn.Module]] = {}  # by network

    def can_share(self, network: nn.Module, loras: Loras) -> bool:
        """Whether a row with these adapters can be in one forward with any other that can.

        It cannot if they change more of the forward than its linear layers: a norm, say, or a table of offsets.
        """
        changed = (self._adapters.fitted(lora).changed & self._in_forward(network) for lora in loras)
        return all(modules <= self._rows.layers for modules in changed)

    def applied(self, network: nn.Module, loras_of_rows: Sequence[Loras]) -> AbstractContextManager[None]:
        """Applies each row's adapters for one forward. Either all rows `can_share`, or all have the same."""
        distinct = list(dict.fromkeys(loras_of_rows))
        if not all(self.can_share(network, loras) for loras in distinct):
            (loras,) = distinct
            return self._adapters.applied(loras)
        stacks = {loras: self._stack(network, loras) for loras in distinct}
        return self._rows.applied([stacks[loras] for loras in loras_of_rows])

    def _stack(self, network: nn.Module, loras: Loras) -> Stack:
        """Those of the adapters that change this network's forward. With none, a row is a plain one."""
        fitted = [(self._adapters.fitted(lora), lora.scale) for lora in loras]
        return [(own.layers, scale) for own, scale in fitted if not own.changed.isdisjoint(self._in_forward(network))]

    def _in_forward(self, network: nn.Module) -> set[nn.Module]:
        """The network's modules, less its modulation, which is computed for each request apart."""
        if network not in self._modules:
            apart = [child.modules() for child in network.children() if isinstance(child, Modulation)]
            self._modules[network] = set(network.modules()).difference(*apart)
        return self._modules[network]


def changing(adapters: Adapters, loras: Loras, part: nn.Module | None = None) -> Loras:
    """Those of the adapters that change the stage, or a part of it. Requests that agree in them can share a cache."""

    def changes(modules: set[nn.Module]) -> bool:
        return bool(modules) if part is None else not modules.isdisjoint(part.modules())

    return tuple(lora for lora in loras if changes(adapters.fitted(lora).changed))
