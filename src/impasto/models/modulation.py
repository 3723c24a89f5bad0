"""The blocks' modulation: shifts, scales and gates that follow from the time, and never from the latents.

So it is computed for many steps at once. Its weights, a third of Qwen-Image's, are then read once for a request and
not in every step, and need not be on the device at all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.offload import Offload
from impasto.accel.prompt_cache import PromptCache

STEPS_AT_ONCE = 64  # which bounds a job's table: 290 MB for Qwen-Image
_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class StepModulation:
    """One branch's modulation in one step, with all layers' outputs end to end."""

    noisy: Tensor
    clean: Tensor | None  # at time zero, if the branch has tokens that hold no noise


class Modulation(nn.Module):
    """The layers from a time to every block's table. `layers` are in the order of their use, and may recur.

    With `by_time_alone`, no request brings a bias of its own, so those with the same schedule share a table.
    """

    def __init__(
        self, embed_time: nn.Module, activation: nn.Module, layers: Sequence[nn.Module], by_time_alone: bool = False
    ) -> None:
        super().__init__()
        self.embed_time = embed_time
        self.activation = activation
        distinct = list(dict.fromkeys(layers))
        self.layers = nn.ModuleList(nn.Sequential(layer) for layer in distinct)
        self.by_time_alone = by_time_alone
        self.cached = PromptCache(_KEPT_BYTES if by_time_alone else 0)
        self.offload: Offload | None = None  # where the layers wait in the host's memory
        self._widths = [_width(layer) for layer in distinct]
        self._uses = [distinct.index(layer) for layer in layers]

    def forward(self, times: Tensor, bias: Tensor | None) -> Tensor:
        """A row for each time, and a last one for time zero."""
        time = self.embed_time(torch.cat([times, times.new_zeros(1, *times.shape[1:])]))
        time = self.activation(time if bias is None else time + bias)
        table = torch.cat([layer(time) for layer in self.layers], dim=1)
        if self.offload is not None:
            self.offload.clear()
        return table

    def tables(self, steps: Sequence[StepModulation | None]) -> Iterator[Tensor]:
        """Each layer's output in turn, with the rows of `times_of`: one for each branch, and then time zero's."""
        rows = [step for step in steps if step is not None]
        assert len(rows) == len(steps), "a branch must come from Denoiser.modulated"
        at_zero = [row.noisy if row.clean is None else row.clean for row in rows]
        if all(row.clean is None for row in rows):
            at_zero = at_zero[:1]  # which no token reads
        parts = torch.stack([*(row.noisy for row in rows), *at_zero]).split(self._widths, dim=1)
        return (parts[index] for index in self._uses)


class TimeEmbedding(nn.Module):
    """A time's sinusoids, through a small MLP in the model's dtype."""

    def __init__(self, features: nn.Module, embed: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.features = features
        self.embed = embed
        self.dtype = dtype

    def forward(self, times: Tensor) -> Tensor:
        return self.embed(self.features(times).to(self.dtype))


def with_ends(times: Tensor) -> Tensor:
    """(steps, 2): each step's time and the next step's, which is zero after the last."""
    return torch.stack([times, F.pad(times[1:], (0, 1))], dim=1)


def _width(layer: nn.Module) -> int:
    """The outputs of a layer that is not loaded yet."""
    *_, last = (each for each in layer.modules() if isinstance(each, nn.Linear))
    return len(last.weight)
