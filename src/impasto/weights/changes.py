"""An adapter's changes to the stored tensors of one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from impasto.catalog.checkpoint import DENOISERS
from impasto.weights.differences import Difference, Full, stacked
from impasto.weights.layer_names import LayerNames, Place
from impasto.weights.lora_formats import AdapterError, Entry
from impasto.weights.placeholders import Piece
from impasto.weights.reader import read_piece


@dataclass(frozen=True, eq=False)
class Change:
    """An adapter's change to one stored tensor, which at full strength becomes `(tensor + difference) * gain`.

    Only DoRA has a gain: for the outputs, or for the inputs. At any other strength the tensor moves that share of the
    way, as in ComfyUI.
    """

    difference: Difference  # with all dimensions but the first joined
    output_gain: Tensor | None = None
    input_gain: Tensor | None = None

    def difference_at(self, piece: Piece, device: torch.device) -> Tensor:
        """The difference, multiplied out, in the piece's shape."""
        if len(piece.shape) == 2:
            return self.difference.part(*piece.index).to(device).matrix()
        whole = self.difference.part(range(self.difference.outputs), range(self.difference.inputs))
        return whole.matrix().reshape(piece.shape)[piece.slices].to(device)

    def gain_at(self, piece: Piece) -> Tensor | None:
        """The gain, if there is one, in a shape that broadcasts over the piece."""
        for dim, gain in enumerate([self.output_gain, self.input_gain]):
            if gain is not None:
                return gain[piece.slices[dim]].reshape(-1, *[1] * (len(piece.shape) - dim - 1))
        return None

    def add_to(self, values: Tensor, piece: Piece, scale: float) -> None:
        """Applies the change in place to the piece's values, which are in float32."""
        step = self.difference_at(piece, values.device)
        if (gain := self.gain_at(piece)) is not None:
            step = step + (values + step) * (gain.to(values.device) - 1)
        values.add_(step, alpha=scale)


class Changes:
    """The entries of one adapter, which are placed on the model a component at a time."""

    def __init__(self, entries: Sequence[Entry], warnings: Sequence[str] = ()) -> None:
        self._warnings = warnings
        self._for_denoisers = [entry.name for entry in entries if entry.component in (*DENOISERS, "unet")]
        self._count = len(entries)
        self._waiting = list(entries)
        self._placed: dict[tuple[str, str], Change] = {}
        self._lacking: list[str] = []
        self._repeated: list[str] = []

    def of(self, piece: Piece) -> Change | None:
        """The change to the tensor that this is a piece of."""
        return self._placed.get((piece.component, piece.key))

    def place(self, component: str, names: LayerNames) -> None:
        """Matches entries to a component's tensors. Raises as soon as the adapter is plainly for another model."""
        entries = [entry for entry in self._waiting if entry.component == component]
        self._waiting = [entry for entry in self._waiting if entry.component != component]
        for entry in sorted(entries, key=lambda entry: not names.is_own_name(entry.layer, entry.leaf)):
            places = names.find(entry.layer, entry.leaf)
            if not places and entry.leaf == "bias" and names.find(entry.layer, "weight"):
                raise AdapterError(f"has a bias for {entry.name!r:.200}, which has none")
            if not places:
                self._lacking.append(entry.name)
            elif not any(self.of(place.tensor) for place in places):
                for place, change in zip(places, _changes(entry, places), strict=True):
                    self._placed[component, place.tensor.key] = change
            elif all(self.of(place.tensor) for place in places) and not names.is_own_name(entry.layer, entry.leaf):
                self._repeated.append(entry.name)  # some trainers save both layouts
            else:
                raise AdapterError(f"has {entry.name!r:.200} twice, under two names")
        self._require_majority()
        self._require_denoiser()

    def finish(self) -> list[str]:
        """Ends the placing, and returns warnings, which continue a sentence that begins with the adapter's name."""
        self._lacking += [entry.name for entry in self._waiting]
        self._waiting = []
        self._require_majority()
        self._require_denoiser()
        skipped = {"this model lacks": self._lacking, "it also has under diffusers' names": self._repeated}
        return list(self._warnings) + [
            f"has weights for layers that {reason}, such as {min(names)!r:.200}:"
            f" {len(names)} of its {self._count} changes are skipped"
            for reason, names in skipped.items()
            if names
        ]

    def _require_denoiser(self) -> None:
        """Refuses an adapter that fits none of the transformer. Models share text encoders, so those prove nothing."""
        if self._for_denoisers and set(self._for_denoisers) <= set(self._lacking):
            raise AdapterError(
                f"matches no layer of this model's transformer, so it seems to be for another model;"
                f" its first is {min(self._for_denoisers)!r:.200}"
            )

    def _require_majority(self) -> None:
        """Refuses an adapter with half or more of its entries for layers that the model lacks."""
        if not self._lacking or 2 * len(self._lacking) < self._count:
            return
        if len(self._lacking) == self._count:
            raise AdapterError(f"matches no layer of this model; its first is {min(self._lacking)!r:.200}")
        raise AdapterError(
            f"has weights for layers that this model lacks, such as {min(self._lacking)!r:.200}:"
            f" {len(self._lacking)} of its {self._count} changes, so it seems to be for another model"
        )


def _changes(entry: Entry, places: Sequence[Place]) -> list[Change]:
    """The entry, cut into a change for each stored tensor that its layer is made of."""
    shape = (sum(place.tensor.shape[0] for place in places), *places[0].tensor.shape[1:])
    whole = _fitted(entry, shape)
    differences = [whole]
    if [place.rows for place in places] != [(range(whole.outputs),)]:
        differences = [stacked([whole.part(rows, range(whole.inputs)) for rows in place.rows]) for place in places]
    if entry.magnitude is None:
        return [Change(difference) for difference in differences]

    dim = _magnitude_dim(entry.name, entry.magnitude, shape)
    magnitude = entry.magnitude.float().flatten()
    squares = [_squared_norms(place.tensor, each, dim) for place, each in zip(places, differences, strict=True)]
    if dim == 1:  # a fused layer's columns run through all of its tensors
        gain = _gain(magnitude, torch.stack(squares).sum(0))
        return [Change(difference, input_gain=gain) for difference in differences]
    magnitudes = [torch.cat([magnitude[rows.start : rows.stop] for rows in place.rows]) for place in places]
    return [
        Change(difference, output_gain=_gain(own, square))
        for difference, own, square in zip(differences, magnitudes, squares, strict=True)
    ]


def _fitted(entry: Entry, shape: tuple[int, ...]) -> Difference:
    """The entry's difference, if it has the layer's shape. A table's may come without the leading 1."""
    difference = entry.difference
    own = (difference.outputs, difference.inputs)
    if own == (shape[0], prod(shape[1:])):
        return difference
    if isinstance(difference, Full) and shape[0] == 1 and own == (prod(shape[1:2]), prod(shape[2:])):
        return Full(difference.matrix().reshape(1, -1))
    raise AdapterError(f"is for another model: its {entry.name!r:.200} is {own}, and here {shape}")


def _magnitude_dim(name: str, magnitude: Tensor, shape: tuple[int, ...]) -> int:
    """The dimension along which DoRA's magnitudes lie: the outputs, unless they are stored as one row."""
    dim = 1 if magnitude.ndim > 1 and len(magnitude) == 1 and magnitude.numel() > 1 else 0
    if len(shape) < 2 or magnitude.numel() != shape[dim]:
        raise AdapterError(f"has DoRA magnitudes of shape {tuple(magnitude.shape)} for {name!r:.200}, which is {shape}")
    return dim


def _squared_norms(tensor: Piece, difference: Difference, dim: int) -> Tensor:
    """The squared norms of the stored tensor plus the difference, for each output or each input."""
    total = read_piece(tensor) + Change(difference).difference_at(tensor, torch.device("cpu"))
    return total.square_().sum([other for other in range(total.ndim) if other != dim])


def _gain(magnitude: Tensor, squared_norms: Tensor) -> Tensor:
    return magnitude / squared_norms.sqrt().clamp_min(torch.finfo(torch.float32).eps)
