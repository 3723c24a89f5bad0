"""What a ControlNet hands to its transformer: terms to add after some blocks, for some rows of a packed batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from torch import Tensor

from impasto.models.family import Branch
from impasto.models.modulation import StepModulation
from impasto.models.tokens import Tokens
from impasto.parallel.tokens import TokenLayout
from impasto.tensors import join


@dataclass(frozen=True)
class Control:
    """What a ControlNet reads in one step of one job. The job's branches share it."""

    picture: Tensor  # (image tokens, channels)
    scale: Tensor  # a scalar; as a number, each value would need a CUDA graph of its own
    modulation: StepModulation
    text: Tensor | None = None  # where the ControlNet embeds the prompt itself
    text_rope: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ControlledBranch(Branch):
    """A row that a ControlNet steers."""

    control: Control


@dataclass(frozen=True)
class _Target:
    """Where a row's share of a residual goes, among this rank's tokens."""

    source: slice
    target: slice
    scale: Tensor


@dataclass(frozen=True)
class Residuals:
    """The terms for one forward, by the index of the block that each follows."""

    by_block: Mapping[int, Tensor] = field(default_factory=dict)
    targets: Sequence[_Target] = ()

    def added_to(self, tokens: Tokens, block: int) -> Tokens:
        """The result of a block, with its term added in place. Plain rows are not touched."""
        if (residual := self.by_block.get(block)) is not None:
            for each in self.targets:
                tokens.values[each.target].addcmul_(residual[each.source], each.scale)
        return tokens


NO_RESIDUALS = Residuals()
# A transformer calls this with its branches, and with what its ControlNet reads of their tokens.
Steer = Callable[..., Residuals]


class ControlledRows:
    """The rows of a batch that the ControlNet runs. Each token stays on its rank, so a residual needs no exchange."""

    def __init__(self, branches: list[Branch], layout: TokenLayout, once_per_job: bool = False) -> None:
        """With `once_per_job`, a job's branches share one run, as long as the ranks cut their tokens alike."""
        self._controls = {row: each.control for row, each in enumerate(branches) if isinstance(each, ControlledBranch)}
        first_rows: dict[object, int] = {}
        self._run_by: dict[int, int] = {}  # for each controlled row, the row whose result it takes
        for row, control in self._controls.items():
            cut = tuple(counts[row] for counts in layout.counts)
            self._run_by[row] = first_rows.setdefault((id(control), cut) if once_per_job else row, row)
        self.rows = list(first_rows.values())
        self.controls = [self._controls[row] for row in self.rows]

    def of(self, tokens: Tokens) -> Tokens:
        """The tokens of these rows alone, as a batch of their own."""
        layout = tokens.layout
        segments = [segment for segment, row in enumerate(layout.rows) if row in self.rows]
        if len(segments) == len(layout.rows):
            return tokens
        own = TokenLayout(
            layout.group,
            tuple(self.rows.index(layout.rows[segment]) for segment in segments),
            tuple(tuple(counts[segment] for segment in segments) for counts in layout.counts),
            batch_rows=tuple(layout.rows[segment] for segment in segments),
        )
        spans = _spans(layout)

        def selected(values: Tensor) -> Tensor:
            return join([values[spans[segment]] for segment in segments])

        rope = None if tokens.rope is None else selected(tokens.rope)
        return Tokens(selected(tokens.values), rope, own.row_index(tokens.values.device), own)

    def residuals(self, by_block: Mapping[int, Tensor], own: TokenLayout, whole: TokenLayout) -> Residuals:
        """Terms that lie as in `own`, for tokens that lie as in `whole`. Both have a row's streams in one order."""
        targets = []
        for row, control in self._controls.items():
            pairs = zip(_spans_of(own, self.rows.index(self._run_by[row])), _spans_of(whole, row), strict=True)
            targets += [_Target(source, target, control.scale) for source, target in pairs]
        return Residuals(by_block, targets)


def _spans(layout: TokenLayout) -> list[slice]:
    """Where each segment lies among this rank's tokens."""
    return [slice(*ends) for ends in pairwise(accumulate(layout.local_counts, initial=0))]


def _spans_of(layout: TokenLayout, row: int) -> list[slice]:
    return [span for span, owner in zip(_spans(layout), layout.rows, strict=True) if owner == row]
