"""Where a rank's queries, keys and values go for self-attention, and where the results are then found.

One buffer holds them all, with a slot for each key head of each token. The slots are in the order in which Ulysses
sends them, and on one rank in the order in which the kernel reads them. A compiled region writes straight into the
slots, so nothing is copied to join a row's segments or to sort the heads by rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import add

import torch
from torch import Tensor

from impasto.attention.kernel import Lengths
from impasto.parallel.tokens import TokenLayout
from impasto.tensors import join

_MOST_WAVES = 4  # more rows than this are small ones, for which one exchange is quicker than several
LEAST_WAVE = 12_288  # tokens x heads. A smaller attention leaves much of an H100 idle.


@dataclass(frozen=True)
class Wave:
    """A part of the batch that Ulysses exchanges at once. One wave is in flight while another is attended to."""

    rows: range
    heads: range  # the key heads that this rank attends with
    sent: list[int]  # slots, to each Ulysses rank
    received: list[int]  # slots, from each
    lengths: list[Lengths]  # of this rank's queries, against the keys at each place in the ring
    order: Tensor | None  # sorts the received tokens by row, where they are of several


class Route:
    """The slots of some streams' local tokens, and the waves in which they travel. It serves every block of a forward.

    With `least_wave` of None, everything travels at once.
    """

    def __init__(
        self, streams: Sequence[TokenLayout], heads: int, device: torch.device, least_wave: int | None
    ) -> None:
        self._layout = layout = reduce(add, streams)
        self._device = device
        self.group = layout.group
        self.counts = [sum(stream.local_counts) for stream in streams]  # of each stream's tokens
        self.waves: list[Wave] = []
        self._starts: dict[tuple[int, int], tuple[int, int]] = {}  # by segment and first head: a slot, and the heads
        self.size = 0
        for rows, heads_by_rank in self._parts(heads, least_wave):
            self._add_wave(rows, heads_by_rank)
        self._all_slots = join([self._slots_of(segment, heads) for segment in range(len(layout.rows))])
        self.slots = self._all_slots.split(self.counts)  # for each stream, (tokens, key heads)
        bounds = accumulate((len(stream.rows) for stream in streams), initial=0)
        self._runs = [self._run_of(range(*pair), heads) for pair in pairwise(bounds)]

    def by_stream(self, results: Tensor) -> list[Tensor]:
        """Each stream's (tokens, width), from a result for each slot. Slots that lie in order are not copied."""
        if not any(self._runs):
            return list(_rows_at(results, self._all_slots).split(self.counts))
        return [
            results[run.start : run.stop].view(len(slots), -1) if run else _rows_at(results, slots)
            for run, slots in zip(self._runs, self.slots, strict=True)
        ]

    def _parts(self, heads: int, least_wave: int | None) -> list[tuple[range, list[range]]]:
        """Each wave's rows, and its key heads for each Ulysses rank."""
        ulysses = self.group.ulysses
        rows = range(max(self._layout.rows) + 1)
        shares = _ranges(ulysses.sizes(heads))
        if ulysses.size == 1 or least_wave is None or len(rows) > _MOST_WAVES:
            return [(rows, shares)]
        if len(rows) > 1:
            return [(range(row, row + 1), shares) for row in rows]
        tokens = sum(map(sum, self._layout.counts)) // self.group.ring.size
        half = len(shares[0]) // 2
        if half == 0 or tokens * half < least_wave:
            return [(rows, shares)]
        return [(rows, [share[:half] for share in shares]), (rows, [share[half:] for share in shares])]

    def _add_wave(self, rows: range, heads_by_rank: list[range]) -> None:
        layout = self._layout
        segments = [segment for row in rows for segment in self._segments_of(row)]
        sent = []
        for heads in heads_by_rank:
            first = self.size
            for segment in segments if heads else ():
                self._starts[segment, heads.start] = self.size, len(heads)
                self.size += layout.local_counts[segment] * len(heads)
            sent.append(self.size - first)

        own_heads = heads_by_rank[self.group.ulysses.index]
        by_place = [self._row_counts(place, rows) for place in range(self.group.ring.size)]
        totals = [tuple(map(sum, zip(*counts, strict=True))) for counts in by_place]
        arriving = by_place[self.group.ring.index]
        wave = Wave(
            rows=rows,
            heads=own_heads,
            sent=sent,
            received=[sum(counts) * len(own_heads) for counts in arriving],
            lengths=[Lengths(totals[self.group.ring.index], keys, self._device) for keys in totals],
            order=self._order_by_row(arriving) if len(rows) > 1 and len(arriving) > 1 else None,
        )
        self.waves.append(wave)

    def _segments_of(self, row: int) -> list[int]:
        """A row's segments. The first row's are reversed, which puts the pictures of a guided pair side by side."""
        segments = [segment for segment, owner in enumerate(self._layout.rows) if owner == row]
        return segments[::-1] if row == 0 and max(self._layout.rows) > 0 else segments

    def _row_counts(self, place: int, rows: range) -> list[list[int]]:
        """The tokens of the Ulysses group at this place in the ring, as [Ulysses rank][row]."""
        size = self.group.ulysses.size
        return [
            [sum(counts[segment] for segment in self._segments_of(row)) for row in rows]
            for counts in self._layout.counts[place * size : (place + 1) * size]
        ]

    def _order_by_row(self, arriving: list[list[int]]) -> Tensor:
        rows = len(arriving[0])
        pieces = _ranges([count for counts in arriving for count in counts])
        return torch.cat([self._arange(piece.start, len(piece)) for row in range(rows) for piece in pieces[row::rows]])

    def _slots_of(self, segment: int, heads: int) -> Tensor:
        tokens = self._layout.local_counts[segment]
        columns = []
        head = 0
        while head < heads:
            start, width = self._starts[segment, head]
            columns.append(self._arange(start, tokens * width).view(tokens, width))
            head += width
        return join(columns, dim=1)

    def _run_of(self, segments: range, heads: int) -> range | None:
        """The segments' slots, if they lie in order with nothing between them."""
        if self.group.ulysses.size > 1:
            return None
        start = stop = self._starts[segments[0], 0][0]
        for segment in segments:
            if self._starts[segment, 0][0] != stop:
                return None
            stop += self._layout.local_counts[segment] * heads
        return range(start, stop)

    def _arange(self, start: int, count: int) -> Tensor:
        return torch.arange(start, start + count, device=self._device)


def _ranges(sizes: Sequence[int]) -> list[range]:
    """Ranges of these sizes, end to end."""
    return [range(*pair) for pair in pairwise(accumulate(sizes, initial=0))]


def _rows_at(results: Tensor, slots: Tensor) -> Tensor:
    return results.index_select(0, slots.flatten()).view(len(slots), slots.shape[1] * results.shape[1])
