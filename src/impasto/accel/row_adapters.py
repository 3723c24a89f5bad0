"""Gives each row of a packed batch its own adapters, in one forward that stays compiled.

While a batch has adapters, every linear layer is followed by one operator that the compiler cannot see into. That
looks up whose tokens the layer was given, and adds to each run of them what its own adapters change. So one more set of
graphs serves every kind, rank, number and mix of adapters, and no row's values are ever multiplied with another's.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from impasto.accel.side_path import SidePath, add_paths

Owners = Sequence[tuple[int, int]]  # packed tokens, as runs: the row of the batch that owns each, and its length


@dataclass(frozen=True)
class LayerChange:
    """What one adapter does to one linear layer, at full strength."""

    path: SidePath | None = None
    bias: Tensor | None = None  # is added to the outputs


Stack = Sequence[tuple[Mapping[nn.Module, LayerChange], float]]  # one row's adapters in order, each with its scale


class _Run(NamedTuple):
    """Neighbouring tokens that have the same adapters."""

    start: int
    stop: int
    stack: Stack


class RowAdapters:
    """The adapters of the rows in the forward that is running, and which rows' tokens its layers are now given."""

    def __init__(self) -> None:
        self.is_on = False  # all that a graph depends on
        self.layers: set[nn.Module] = set()  # that can give each row its own adapters
        self._stacks: Sequence[Stack] = ()
        self._runs: list[_Run] | None = None  # None outside `over`
        self._is_rehearsal = False

    def attach(self, network: nn.Module) -> None:
        """Makes a loaded network's linear layers follow the rows' adapters."""
        for layer in network.modules():
            if isinstance(layer, nn.Linear) and not isinstance(layer, _Adaptable):
                kind: Any = type(layer)
                layer.__class__ = _adaptable(kind)
                vars(layer).update(row_adapters=self, handle=torch.tensor([id(layer)], device="cpu"))
                _BY_HANDLE[id(layer)] = layer
                self.layers.add(layer)

    @contextmanager
    def applied(self, stacks: Sequence[Stack]) -> Iterator[None]:
        """Gives each row its stack for one forward. Neighbours that have the same object are multiplied together."""
        self._stacks = stacks
        self.is_on = self._is_rehearsal or any(stacks)
        try:
            yield
        finally:
            self._stacks = ()
            self.is_on = False

    @contextmanager
    def over(self, owners: Owners | None) -> Iterator[None]:
        """Says whose tokens the layers are given for a while."""
        outer = self._runs
        if self.is_on and owners is not None:
            self._runs = self._joined(owners)
        try:
            yield
        finally:
            self._runs = outer

    def for_row(self, row: int, layer: nn.Module, tokens: Tensor) -> Tensor:
        """`layer(tokens)`, where all the tokens are one row's."""
        with self.over([(row, len(tokens))]):
            return layer(tokens)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Runs plain forwards as if they had adapters, which compiles the graphs for those.

        It also strikes from `layers` any that is called outside `over`, as in a family that knows nothing of this.
        """
        self._is_rehearsal = True
        try:
            yield
        finally:
            self._is_rehearsal = False

    def add_to(self, output: Tensor, features: Tensor, layer: Any) -> None:
        """Adds each row's changes to the layer's output, in place."""
        for start, stop, stack in self._runs_for(layer, len(output)):
            if own := [(changes[layer], scale) for changes, scale in stack if layer in changes]:
                _add_changes(own, output[start:stop], features[start:stop], layer)

    def _joined(self, owners: Owners) -> list[_Run]:
        runs: list[_Run] = []
        stop = 0
        for row, count in owners:
            stack = self._stacks[row]
            if count:
                start = runs.pop().start if runs and runs[-1].stack is stack else stop
                stop += count
                runs.append(_Run(start, stop, stack))
        return runs

    def _runs_for(self, layer: nn.Module, tokens: int) -> list[_Run]:
        if self._runs is not None and tokens == (self._runs[-1].stop if self._runs else 0):
            return self._runs
        if self._is_rehearsal:
            self.layers.discard(layer)
        if all(stack is self._stacks[0] for stack in self._stacks):
            return [_Run(0, tokens, self._stacks[0])]
        if any(layer in changes for stack in self._stacks for changes, _ in stack):
            raise RuntimeError("a layer has to apply several rows' adapters, and was not told whose tokens it has")
        return []


def _add_changes(changes: list[tuple[LayerChange, float]], output: Tensor, features: Tensor, layer: Any) -> None:
    paths = [(change.path, scale) for change, scale in changes if change.path is not None]
    add_paths(paths, output, features, layer.unadapted, layer.bias)
    for change, scale in changes:
        if change.bias is not None:
            output.add_(change.bias, alpha=scale)


def is_adapting(layer: nn.Module) -> bool:
    """Whether adapters may now change the layer's output, so that nothing can be fused with its product."""
    return isinstance(layer, _Adaptable) and layer.row_adapters.is_on


class _Adaptable(nn.Linear):
    """A linear layer of any class, followed by the rows' adapters."""

    row_adapters: RowAdapters
    handle: Tensor  # on the host. A number would be a constant, and so need a graph for each layer.

    def forward(self, input: Tensor) -> Tensor:
        output = self.unadapted(input)
        if not self.row_adapters.is_on:
            return output
        if torch.compiler.is_compiling():
            torch.ops.impasto.adapt(output, input, self.handle)
        else:
            self.row_adapters.add_to(output, input, self)
        return output

    def unadapted(self, features: Tensor) -> Tensor:
        return super().forward(features)


@cache
def _adaptable(kind: Any) -> Any:
    return _Adaptable if kind is nn.Linear else type(kind.__name__, (_Adaptable, kind), {})


# An operator takes only tensors and constants, so it finds its layer here.
_BY_HANDLE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _adapt(output: Tensor, features: Tensor, handle: Tensor) -> None:
    layer = _BY_HANDLE[int(handle)]
    layer.row_adapters.add_to(output, features, layer)


_OPERATORS = torch.library.Library("impasto", "FRAGMENT")
_OPERATORS.define("adapt(Tensor(a!) output, Tensor features, Tensor handle) -> ()")
_OPERATORS.impl("adapt", _adapt, "CompositeExplicitAutograd")
torch.library.register_fake("impasto::adapt", lambda output, features, handle: None)
