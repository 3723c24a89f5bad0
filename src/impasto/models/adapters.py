"""The adapters of one rank.

Start-up adapters are merged into each piece as it is read. A request's adapter leaves the weights as they are: it is a
side path beside each linear layer, and a shift of each other parameter.
"""

import logging
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.accel.side_path import SidePaths
from impasto.catalog.lora import Lora, LoraFiles, Loras
from impasto.catalog.model import Model
from impasto.config.stages import Stage
from impasto.errors import CheckpointError, ImpastoError, RequestError, one_line
from impasto.models.fitted_adapter import FittedAdapter, UsedParameter, applied_in_order, fit_adapter
from impasto.models.fitting import side_path
from impasto.parallel.group import Group
from impasto.weights.changes import Changes
from impasto.weights.layer_names import LayerNames
from impasto.weights.lora_formats import AdapterError, read_adapter
from impasto.weights.placeholders import Piece, pieces_of

logger = logging.getLogger(__name__)


def problem_with(error: Exception) -> str:
    """Why an adapter could not be loaded, as the rest of a sentence that begins with its name."""
    if isinstance(error, AdapterError):
        return str(error)
    if isinstance(error, OSError):  # whose message has the server's path
        return f"cannot be read ({type(error).__name__})"
    return f"cannot be loaded for this model: {one_line(error)}"


@contextmanager
def _blaming(lora: Lora, kind: type[ImpastoError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as a lack of memory, which must not end the replica
        raise kind(f"the LoRA {lora.name!r:.200} {problem_with(error)}") from None


class AdapterTargets:
    """The tensors of the whole model, which an adapter is judged against. It is filled while the model loads."""

    def __init__(self, model: Model) -> None:
        self._components = model.checkpoint.components()
        self.own_loras = model.own_loras
        self.names: dict[str, LayerNames] = {}  # by component
        self._used: dict[tuple[str, str], Piece] = {}  # by component and key

    def note_stored(self, component: str, model: nn.Module) -> None:
        """Learns a component's names, before a family rearranges it."""
        tensors = [piece for parameter in model.parameters() for piece in pieces_of(parameter)]
        self.names[component] = LayerNames(type(model).__name__, tensors)

    def note_used(self, module: nn.Module) -> None:
        """Learns that some stage runs this module, just before its placeholders are filled."""
        for parameter in module.parameters():
            self._used.update({(piece.component, piece.key): piece for piece in pieces_of(parameter)})

    def read(self, lora: Lora) -> Changes:
        entries, warnings = zip(*(read_adapter(file, self._components) for file in lora.files), strict=True)
        return Changes(list(chain(*entries)), list(chain(*warnings)))

    def placed(self, lora: Lora, warn: bool) -> Changes:
        """A request's adapter: read, placed on the loaded model and judged. Any thread may ask."""
        changes = self.read(lora)
        for component, names in self.names.items():
            changes.place(component, names)
        self.judge(lora, changes, warn)
        return changes

    def judge(self, lora: Lora, changes: Changes, warn: bool) -> None:
        """Refuses an adapter that has been placed on every component, if it would change nothing.

        Some stored layers are never loaded, since nothing reads their output. Changing those too is harmless.
        """
        warnings = changes.finish()
        if not any(map(changes.of, self._used.values())):
            raise AdapterError("matches no layer that this model runs")
        if warn:
            for warning in warnings:
                logger.warning("the LoRA %.200r %s", lora.name, warning)


class StartupAdapters:
    """The adapters that are merged into the weights as those are read."""

    def __init__(self, model: Model, targets: AdapterTargets, device: torch.device, warn: bool) -> None:
        self._warn = warn
        self._targets = targets
        self._device = device
        self._merging: list[tuple[Lora, Changes]] = []
        for lora in model.loras:
            with _blaming(lora, CheckpointError):
                self._merging.append((lora, targets.read(lora)))

    def place(self, component: str) -> None:
        """Fits them to a component whose names are known. One that does not fit is refused here, early."""
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                changes.place(component, self._targets.names[component])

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
        """The start-up adapters as side paths, for a linear layer that stays quantized and so cannot `merge`."""
        found = [(path, lora.scale) for lora, changes in self._merging if (path := side_path(changes, pieces))]
        if not found:
            return None
        paths, scales = zip(*found, strict=True)
        return SidePaths(paths, scales).to(self._device, dtype)

    def finish(self) -> None:
        """Judges them against the whole model, once that is loaded, and lets go of them."""
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                self._targets.judge(lora, changes, self._warn)
        self._merging = []


class Adapters:
    """The adapters that requests ask for, fitted to the layers of one stage."""

    def __init__(
        self, targets: AdapterTargets, stage: Stage, device: torch.device, ranks: Group, compiler: Compiler
    ) -> None:
        self._compiler = compiler
        self.targets = targets
        self._stage = stage
        self._device = device
        self._ranks = ranks
        self._used: list[UsedParameter] = []
        self.held: dict[LoraFiles, FittedAdapter] = {}  # read in the background, and kept until the engine frees them
        self._unheld: weakref.WeakValueDictionary[LoraFiles, FittedAdapter] = weakref.WeakValueDictionary()

    def note_used(self, module: nn.Module) -> None:
        """Learns the stage's parameters in this module, just before its placeholders are filled."""
        for owner in module.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                if pieces := pieces_of(parameter):
                    self._used.append(UsedParameter(owner, name, pieces, parameter.dtype))

    def fit(self, changes: Changes) -> FittedAdapter:
        """The changes to this stage's layers, on the device. Any thread may ask."""
        return fit_adapter(changes, self._used, self._device)

    def admit(self, loras: Loras) -> None:
        """Keeps the adapters loaded while their request lives. If one rank cannot load one, all of them raise."""
        for lora in loras:
            self._admit(lora)

    def _admit(self, lora: Lora) -> None:
        problem = None
        try:
            fitted = self.fitted(lora)
            if lora.files not in self.held:
                _keep_with(lora, fitted)
        except RequestError as error:
            problem = str(error)
        if not self._all(problem is None, self._ranks):
            raise RequestError(
                self._ranks.from_first(problem) or f"the LoRA {lora.name!r:.200} cannot be loaded on every rank",
                param="lora",
            )

    def loads_on_all(self, loras: Loras, ranks: Group) -> bool:
        """Whether all ranks have the adapter of a request that only one admitted. Its file may be gone by now."""
        if not loras:
            return True
        try:
            for lora in loras:
                self.fitted(lora)
        except RequestError:
            return self._all(False, ranks)
        return self._all(True, ranks)

    def applied(self, loras: Loras) -> AbstractContextManager[None]:
        """Puts one request's adapters beside this stage's layers for a while."""
        return applied_in_order([(self.fitted(lora), lora.scale) for lora in loras], self._compiler)

    def clear(self) -> None:
        self.held.clear()

    def _all(self, own: bool, ranks: Group) -> bool:
        if ranks.size == 1:  # the vote would wait for the queued step
            return own
        failures = torch.tensor([0.0 if own else 1.0], device=self._device)
        return ranks.sum(failures).item() == 0

    def fitted(self, lora: Lora) -> FittedAdapter:
        """The adapter. An engine sends no job before it is held; for a runner that has none, it is read on the spot."""
        if fitted := self.held.get(lora.files) or self._unheld.get(lora.files):
            return fitted
        with _blaming(lora, RequestError):
            warn = self._stage is Stage.DENOISE and self._ranks.index == 0
            fitted = self._unheld[lora.files] = self.fit(self.targets.placed(lora, warn))
        if lora in self.targets.own_loras:  # no engine has these read or freed
            self.held[lora.files] = fitted
        else:
            _keep_with(lora, fitted)
        return fitted


def _keep_with(lora: Lora, fitted: FittedAdapter) -> None:
    """Keeps the weights for as long as a request has this very object."""
    weakref.finalize(lora, lambda _: None, fitted)
