"""The adapters of one rank.

Start-up adapters are merged into each piece as it is read. A request's adapter leaves the weights as they are: it is a
side path beside each linear layer, and a shift of each other parameter.
"""

import logging
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor, nn

from impasto.accel.shifts import Shift, shifted
from impasto.accel.side_path import SidePath, SidePaths, through
from impasto.catalog.lora import Lora, LoraFile
from impasto.catalog.model import Model
from impasto.errors import CheckpointError, ImpastoError, RequestError, one_line
from impasto.models.fitting import shift, side_path
from impasto.parallel.group import Group
from impasto.weights.changes import Changes
from impasto.weights.layer_names import LayerNames
from impasto.weights.lora_formats import AdapterError, read_adapter
from impasto.weights.placeholders import Piece, pieces_of

logger = logging.getLogger(__name__)

_KEPT = 4  # adapters that stay on the device after their requests have ended


@dataclass(frozen=True)
class _Used:
    """A parameter that this rank has loaded."""

    module: nn.Module
    name: str
    pieces: tuple[Piece, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class _Fitted:
    """A request's adapter, on the device."""

    paths: dict[nn.Linear, SidePath] = field(default_factory=dict)
    shifts: dict[nn.Module, dict[str, Shift]] = field(default_factory=dict)

    @contextmanager
    def applied(self, scale: float) -> Iterator[None]:
        """Compiled code would not see the adapter, so it is set aside. It stays valid for the calls without one."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for layer, path in self.paths.items():
                stack.enter_context(through(layer, path, scale))
            for module, shifts in self.shifts.items():
                stack.enter_context(shifted(module, shifts, scale))
            yield


@contextmanager
def _blaming(lora: Lora, kind: type[ImpastoError]) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise kind(f"the LoRA {lora.name!r:.200} {error}") from None
    except OSError as error:  # whose message has the server's path
        raise kind(f"the LoRA {lora.name!r:.200} cannot be read ({type(error).__name__})") from None
    except Exception as error:  # such as a lack of memory, which must not end the replica
        raise kind(f"the LoRA {lora.name!r:.200} cannot be loaded for this model: {one_line(error)}") from None


class Adapters:
    """Learns the model's tensors while it loads, and fits adapters to them."""

    def __init__(self, model: Model, device: torch.device, ranks: Group) -> None:
        self._device, self._ranks = device, ranks
        self._components = model.checkpoint.components()
        self._names: dict[str, LayerNames] = {}
        self._used: list[_Used] = []
        self._fitted: weakref.WeakValueDictionary[tuple[LoraFile, ...], _Fitted] = weakref.WeakValueDictionary()
        self._recent: deque[_Fitted] = deque(maxlen=_KEPT)
        self._merging: list[tuple[Lora, Changes]] = []
        for lora in model.loras:
            with _blaming(lora, CheckpointError):
                self._merging.append((lora, self._read(lora)))

    def note_stored(self, component: str, model: nn.Module) -> None:
        """Before a family rearranges the model. A start-up adapter that does not fit is refused here, early."""
        tensors = [piece for parameter in model.parameters() for piece in pieces_of(parameter)]
        self._names[component] = LayerNames(type(model).__name__, tensors)
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                changes.place(component, self._names[component])

    def note_used(self, module: nn.Module) -> None:
        """Just before its placeholders are filled."""
        for owner in module.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                if pieces := pieces_of(parameter):
                    self._used.append(_Used(owner, name, pieces, parameter.dtype))

    def merge(self, piece: Piece, data: Tensor) -> None:
        """Adds the start-up adapters to a piece that has just been read. The sum is rounded once."""
        found = [(change, lora.scale) for lora, changes in self._merging if (change := changes.of(piece))]
        if not found or not data.numel():
            return
        total = data.float()
        for change, scale in found:
            change.add_to(total, piece, scale)
        data.copy_(total)

    def beside(self, pieces: tuple[Piece, ...], dtype: torch.dtype) -> nn.Module | None:
        """In place of `merge`, for the weight of a linear layer that stays quantized: the start-up adapters' paths."""
        found = [(path, lora.scale) for lora, changes in self._merging if (path := side_path(changes, pieces))]
        if not found:
            return None
        paths, scales = zip(*found, strict=True)
        return SidePaths(paths, scales).to(self._device, dtype)

    def finish_merging(self) -> None:
        """When the whole model is loaded."""
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                self._finish(lora, changes)
        self._merging = []

    def admit(self, lora: Lora) -> None:
        """Keeps the adapter loaded while its request lives. If one rank cannot load it, all of them raise."""
        problem = None
        try:
            weakref.finalize(lora, lambda _: None, self._load(lora))
        except RequestError as error:
            problem = str(error)
        if not self._all(problem is None, self._ranks):
            raise RequestError(
                self._ranks.from_first(problem) or f"the LoRA {lora.name!r:.200} cannot be loaded on every rank"
            )

    def loads_on_all(self, lora: Lora | None, ranks: Group) -> bool:
        """For ranks that lend a hand with a request that they have not admitted. Its file may be gone by now."""
        if lora is None:
            return True
        try:
            self._load(lora)
        except RequestError:
            return self._all(False, ranks)
        return self._all(True, ranks)

    def applied(self, lora: Lora | None) -> AbstractContextManager[None]:
        return nullcontext() if lora is None else self._load(lora).applied(lora.scale)

    def clear(self) -> None:
        self._recent.clear()

    def _all(self, own: bool, ranks: Group) -> bool:
        return not ranks.sum(torch.tensor([float(not own)], device=self._device)).item()

    def _load(self, lora: Lora) -> _Fitted:
        if (fitted := self._fitted.get(lora.files)) is None:
            with _blaming(lora, RequestError):
                changes = self._read(lora)
                for component, names in self._names.items():
                    changes.place(component, names)
                self._finish(lora, changes)
                fitted = self._fitted[lora.files] = self._fit(changes)
        if fitted in self._recent:
            self._recent.remove(fitted)
        self._recent.append(fitted)
        return fitted

    def _read(self, lora: Lora) -> Changes:
        entries, warnings = zip(*(read_adapter(file, self._components) for file in lora.files), strict=True)
        return Changes(list(chain(*entries)), list(chain(*warnings)))

    def _finish(self, lora: Lora, changes: Changes) -> None:
        """Some stored layers are never loaded, since nothing reads their output. Changing those too is harmless."""
        warnings = changes.finish()
        if not any(changes.of(piece) for used in self._used for piece in used.pieces):
            raise AdapterError("matches no layer that this model runs")
        if self._ranks.index == 0:
            for warning in warnings:
                logger.warning("the LoRA %.200r %s", lora.name, warning)

    def _fit(self, changes: Changes) -> _Fitted:
        fitted = _Fitted()
        for used in self._used:
            if isinstance(used.module, nn.Linear) and used.name == "weight":
                if (path := side_path(changes, used.pieces)) is not None:
                    fitted.paths[used.module] = path.to(self._device, used.dtype)
            elif (own := shift(changes, used.pieces, self._device)) is not None:
                if not used.module.get_parameter(used.name).numel():  # a stand-in, which no shift would reach
                    raise AdapterError(
                        f"changes {used.pieces[0].key!r}, a vocabulary that is kept in its file's small form;"
                        " only an adapter in --lora-path can do that"
                    )
                fitted.shifts.setdefault(used.module, {})[used.name] = own
        return fitted
