"""A request's adapter, fitted to the parameters that one rank has loaded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from impasto.accel.compiler import Compiler
from impasto.accel.row_adapters import LayerChange
from impasto.accel.shifts import Shift, shifted
from impasto.accel.side_path import SidePath, through
from impasto.models.fitting import shift, side_path
from impasto.parallel.tensor import PairLinear, RowLinear
from impasto.torch_private import parameter_table
from impasto.weights.changes import Changes
from impasto.weights.lora_formats import AdapterError
from impasto.weights.placeholders import Piece

_EAGER = "A LoRA that changes more than the transformer's linear layers runs eagerly, in a forward of its own"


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
    # The same paths, and the shifts of linear layers' biases, as a forward takes them that several rows share.
    layers: dict[nn.Module, LayerChange] = field(default_factory=dict)
    # Those layers, and any other module with a shift. It is alike on all ranks, even where one's share is empty.
    changed: set[nn.Module] = field(default_factory=set)


def fit_adapter(changes: Changes, parameters: Sequence[UsedParameter], device: torch.device) -> FittedAdapter:
    """This rank's share of the changes. It neither changes the model nor waits for another rank."""
    fitted = FittedAdapter()
    for used in parameters:
        if not any(map(changes.of, used.pieces)):
            continue
        if isinstance(used.module, nn.Linear) and used.name == "weight":
            fitted.changed.add(used.module)
            if (path := side_path(changes, used.pieces)) is not None:
                fitted.paths[used.module] = path.to(device, used.dtype)
                fitted.layers[used.module] = replace(fitted.layers.get(used.module, LayerChange()), path=path)
        else:
            _fit_shift(fitted, used, shift(changes, used.pieces, device))
    return fitted


def _fit_shift(fitted: FittedAdapter, used: UsedParameter, own: Shift | None) -> None:
    module = used.module
    layer = module
    is_own_bias = True
    if isinstance(module, RowLinear | PairLinear):  # its bias joins the sum once, with the first rank's product
        layer = module.part if isinstance(module, RowLinear) else module.first
        is_own_bias = module.group.index == 0
    fitted.changed.add(layer)
    if own is None:
        return
    values = parameter_table(module).get(used.name)  # `get` skips the shifts of a forward on another thread
    if values is None or not values.numel():  # a stand-in, which no shift would reach
        raise AdapterError(
            f"changes {used.pieces[0].key!r}, a vocabulary that is kept in its file's small form;"
            " only an adapter in --lora-path can do that"
        )
    fitted.shifts.setdefault(module, {})[used.name] = own
    if isinstance(layer, nn.Linear) and is_own_bias:
        fitted.layers[layer] = replace(fitted.layers.get(layer, LayerChange()), bias=own.difference)


@contextmanager
def applied_in_order(adapters: Sequence[tuple[FittedAdapter, float]], compiler: Compiler) -> Iterator[None]:
    """Puts one request's adapters, each with its scale, on all that this thread runs for a while.

    Each acts on the model as the earlier ones left it. Compiled code would not see them, so none runs meanwhile.
    """
    paths: dict[nn.Linear, list[tuple[SidePath, float]]] = defaultdict(list)
    shifts: dict[nn.Module, list[tuple[Mapping[str, Shift], float]]] = defaultdict(list)
    for fitted, scale in adapters:
        for layer, path in fitted.paths.items():
            paths[layer].append((path, scale))
        for module, own in fitted.shifts.items():
            shifts[module].append((own, scale))
    with ExitStack() as stack:
        for layer, beside in paths.items():
            stack.enter_context(through(layer, beside))
        for module, steps in shifts.items():
            stack.enter_context(shifted(module, steps))
        if adapters:
            stack.enter_context(compiler.eagerly("lora", _EAGER))
        yield
