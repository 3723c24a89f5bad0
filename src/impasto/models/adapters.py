"""Fits LoRA adapters to this rank's layers, which are fused and sharded pieces of the stored ones.

Start-up adapters are merged into each piece as it is read. A request's adapter is a side path beside the layer.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import diffusers
import torch
from torch import Tensor, nn

from impasto.accel.side_path import SidePath, through
from impasto.catalog.lora import Lora, LoraFile
from impasto.catalog.model import Model
from impasto.errors import CheckpointError, ImpastoError, RequestError, one_line
from impasto.parallel.group import Group
from impasto.weights.lora_formats import AdapterError, Change, Target, read_changes, target_of
from impasto.weights.placeholders import Piece, pieces_of

_KEPT = 4  # adapters that stay on the device after their requests have ended

Changes = dict[Target, Change]


@dataclass(frozen=True, eq=False)
class _Fitted:
    paths: list[SidePath]


def _target(piece: Piece) -> Target:
    return target_of(piece.component, piece.key.rpartition(".")[0])


@contextmanager
def _blaming(lora: Lora, kind: type[ImpastoError]) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise kind(f"the LoRA {lora.name!r:.200} {error}") from None
    except OSError as error:  # whose message has the server's path
        raise kind(f"the LoRA {lora.name!r:.200} cannot be read ({type(error).__name__})") from None
    except Exception as error:  # diffusers' converters fail in many ways
        raise kind(f"the LoRA {lora.name!r:.200} cannot be loaded for this model: {one_line(error)}") from None


class Adapters:
    def __init__(self, model: Model, device: torch.device, ranks: Group) -> None:
        self._pipeline, self._device, self._ranks = model.checkpoint.pipeline, device, ranks
        self._stored: dict[Target, tuple[tuple[int, ...], bool]] = {}  # a weight's shape, and whether it has a bias
        self._layers: list[tuple[nn.Linear, tuple[Piece, ...], torch.dtype]] = []
        self._fitted: weakref.WeakValueDictionary[tuple[LoraFile, ...], _Fitted] = weakref.WeakValueDictionary()
        self._recent: deque[_Fitted] = deque(maxlen=_KEPT)
        self._merging: list[tuple[Lora, Changes]] = []
        for lora in model.loras:
            with _blaming(lora, CheckpointError):
                self._merging.append((lora, self._read(lora)))

    def note_stored(self, component: str, model: nn.Module) -> None:
        """Before a family rearranges the model. A start-up adapter that does not fit is refused here, early."""
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                (piece,) = pieces_of(layer.weight)
                self._stored[_target(piece)] = piece.shape, layer.bias is not None
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                self._check_shapes({target: each for target, each in changes.items() if target[0] == component})

    def note_used(self, module: nn.Module) -> None:
        """Just before its placeholders are filled."""
        for layer in module.modules():
            if isinstance(layer, nn.Linear) and (pieces := pieces_of(layer.weight)):
                self._layers.append((layer, pieces, layer.weight.dtype))

    def merge(self, piece: Piece, data: Tensor) -> None:
        """Adds the start-up adapters to a piece that has just been read. The sum is rounded once."""
        found = [(each[_target(piece)], lora.scale) for lora, each in self._merging if _target(piece) in each]
        if not found:
            return
        total, (rows, *columns) = data.float(), piece.slices
        for change, scale in found:
            if columns:
                total.addmm_(change.up[rows].to(data.device), change.down[:, columns[0]].to(data.device), alpha=scale)
            elif change.bias is not None:
                total.add_(change.bias[rows].to(data.device), alpha=scale)
        data.copy_(total)

    def finish_merging(self) -> None:
        """When the whole model is loaded."""
        for lora, changes in self._merging:
            with _blaming(lora, CheckpointError):
                self._check(changes)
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
        return nullcontext() if lora is None else through(self._load(lora).paths, lora.scale)

    def clear(self) -> None:
        self._recent.clear()

    def _all(self, own: bool, ranks: Group) -> bool:
        return not ranks.sum(torch.tensor([float(not own)], device=self._device)).item()

    def _load(self, lora: Lora) -> _Fitted:
        if (fitted := self._fitted.get(lora.files)) is None:
            with _blaming(lora, RequestError):
                self._check(changes := self._read(lora))
                paths = (self._side_path(changes, *layer) for layer in self._layers)
                fitted = self._fitted[lora.files] = _Fitted([path for path in paths if path is not None])
        if fitted in self._recent:
            self._recent.remove(fitted)
        self._recent.append(fitted)
        return fitted

    def _read(self, lora: Lora) -> Changes:
        pipeline = getattr(diffusers, self._pipeline, None)
        changes = {target: each for file in lora.files for target, each in read_changes(file, pipeline).items()}
        adaptable = getattr(pipeline, "_lora_loadable_modules", ["transformer"])
        if others := sorted({component for component, _ in changes}.difference(adaptable)):
            raise AdapterError(f"has weights for {others[0]}, where {self._pipeline} takes none")
        return changes

    def _check(self, changes: Changes) -> None:
        """Some stored layers are never loaded, since nothing reads their output. Changing those too is harmless."""
        self._check_shapes(changes)
        if not any(_target(piece) in changes for _, pieces, _ in self._layers for piece in pieces):
            raise AdapterError("matches no layer that this model runs")

    def _check_shapes(self, changes: Changes) -> None:
        if unknown := sorted(".".join(target) for target in changes if target not in self._stored):
            if len(unknown) == len(changes):
                raise AdapterError(f"matches no layer of this model; its first is {unknown[0]!r:.200}")
            raise AdapterError(f"has weights for layers that this model lacks, such as {unknown[0]!r:.200}")
        for target, change in changes.items():
            (shape, has_bias), own = self._stored[target], (len(change.up), change.down.shape[1])
            if own != shape:
                raise AdapterError(f"is for another model: its {'.'.join(target)!r} is {own}, and here {shape}")
            if change.bias is not None and not has_bias:
                raise AdapterError(f"has a bias for {'.'.join(target)!r}, which has none")

    def _side_path(
        self, changes: Changes, layer: nn.Linear, pieces: tuple[Piece, ...], dtype: torch.dtype
    ) -> SidePath | None:
        """A fused layer's pieces each have their own rank, so its `up` is block-diagonal."""
        if not any(_target(piece) in changes for piece in pieces):
            return None
        downs, ups, biases = [], [], []
        for piece in pieces:
            (rows, columns), (outputs, inputs) = piece.slices, map(len, piece.index)
            change = changes.get(_target(piece))
            downs.append(torch.zeros(0, inputs) if change is None else change.down[:, columns])
            ups.append(torch.zeros(outputs, 0) if change is None else change.up[rows])
            # Pieces that share out the inputs are summed, so only the first brings the bias.
            own = change.bias if change and 0 in piece.index[1] else None
            biases.append(torch.zeros(outputs) if own is None else own[rows])
        joined = torch.cat(downs), torch.block_diag(*ups), torch.cat(biases)
        return SidePath(layer, *(each.to(self._device, dtype) for each in joined))
