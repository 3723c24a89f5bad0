"""Attention over a packed batch, with Ulysses and Ring, for every family.

Nothing is padded and nothing is masked: ranks hold different numbers of tokens and heads, perhaps none.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

import torch
from torch import Tensor

from impasto.parallel.group import Group
from impasto.parallel.kernels import attend, attend_with_lse, merge
from impasto.parallel.tokens import TokenLayout, join


def self_attention(*streams: tuple[Tensor, TokenLayout], prefixes: Sequence[Tensor] = ()) -> list[Tensor]:
    """Each token attends to all the tokens of its row, in every stream and on every rank.

    A stream is (local tokens, 3, heads, head size), holding query, key and value. Its result is (local tokens, width).
    `prefixes` are more keys and values, which every rank holds whole: one (tokens, 2, heads, head size) for each row.
    """
    layout = reduce(add, (stream_layout for _, stream_layout in streams))
    segments = [segment for tensor, own in streams for segment in tensor.split(own.local_counts)]
    if layout.group.ulysses.size > 1:
        result = _ulysses_attention(segments, layout, prefixes)
        return list(result.flatten(1).split([len(tensor) for tensor, _ in streams]))
    outputs = iter(_attend_by_row(segments, layout, prefixes))
    return [join([next(outputs) for _ in own.rows]).flatten(1) for _, own in streams]


def cross_attention(query: Tensor, layout: TokenLayout, keys_and_values: Sequence[Tensor]) -> Tensor:
    """Local queries against keys that every rank holds whole: one (tokens, 2, heads, head size) for each row."""
    pieces = zip(query.split(layout.local_counts), layout.rows, strict=True)
    return join([attend(piece, *keys_and_values[row].unbind(1)) for piece, row in pieces]).flatten(1)


def spread_attention(queries: Sequence[Tensor], keys_and_values: Tensor, layout: TokenLayout) -> Tensor:
    """Queries that every rank holds whole, one tensor for each row, against keys that are shared among the ranks."""
    group = layout.group.whole
    rows = list(zip(queries, keys_and_values.split(layout.local_counts), strict=True))
    if group.size == 1:
        return join([attend(query, *own.unbind(1)) for query, own in rows]).flatten(1)
    parts = []
    for query, own in rows:
        output = torch.zeros_like(query)
        lse = torch.full_like(query[..., :1], -torch.inf, dtype=torch.float32)  # a rank with no keys has no weight
        if len(own):
            output, lse = attend_with_lse(query, *own.unbind(1))
        parts.append(torch.cat([output.float(), lse], dim=-1))
    by_rank = torch.cat(group.gather(join(parts)[None], [1] * group.size))  # (ranks, queries, heads, head size + 1)
    outputs = by_rank[..., :-1]
    weights = by_rank[..., -1:].softmax(0)
    return (outputs * weights).sum(0).flatten(1).to(queries[0].dtype)


def _ulysses_attention(segments: list[Tensor], layout: TokenLayout, prefixes: Sequence[Tensor]) -> Tensor:
    """The output for this rank's segments, packed as (local tokens, heads, head size).

    The ranks trade some tokens of all heads for all tokens of some heads, attend, and trade back.
    """
    ulysses = layout.group.ulysses
    _, _, head_count, head_size = segments[0].shape
    heads_by_rank = ulysses.sizes(head_count)
    own_heads = heads_by_rank[ulysses.index]
    counts_by_rank = _ulysses_counts(layout, layout.group.ring.index)

    split_segments = [segment.split(heads_by_rank, dim=2) for segment in segments]
    received = ulysses.exchange(
        outgoing=list(zip(*split_segments, strict=True)),
        shapes=[[(count, 3, own_heads, head_size) for count in counts] for counts in counts_by_rank],
    )
    own_prefixes = [prefix.split(heads_by_rank, dim=2)[ulysses.index] for prefix in prefixes]
    outputs = iter(_attend_by_row([piece for pieces in received for piece in pieces], layout, own_prefixes))
    returned = ulysses.exchange(
        outgoing=[[next(outputs) for _ in segments] for _ in range(ulysses.size)],
        shapes=[[(count, heads, head_size) for count in layout.local_counts] for heads in heads_by_rank],
    )

    result = segments[0].new_empty(sum(layout.local_counts), head_count, head_size)
    for columns, parts in zip(result.split(heads_by_rank, dim=1), returned, strict=True):
        for slot, part in zip(columns.split(layout.local_counts), parts, strict=True):
            slot.copy_(part)
    return result


def _ulysses_counts(layout: TokenLayout, ring_index: int) -> Sequence[Sequence[int]]:
    """The token counts of the Ulysses group at this place in the ring, as [Ulysses rank][segment]."""
    size = layout.group.ulysses.size
    return layout.counts[ring_index * size : (ring_index + 1) * size]


def _attend_by_row(pieces: list[Tensor], layout: TokenLayout, prefixes: Sequence[Tensor]) -> list[Tensor]:
    """One output for each piece: joins the pieces of each row, attends within the row, and cuts the output up again.

    The pieces are the layout's segments, for each Ulysses rank in turn.
    """
    pieces_of_rows = _pieces_of_rows(layout)
    rows = [_join_by_head([pieces[index] for index in indices]) for indices in pieces_of_rows]

    ring = layout.group.ring
    if ring.size == 1:
        row_outputs = _local_attention(rows, prefixes)
    else:
        lengths = [_row_lengths(layout, ring_index, pieces_of_rows) for ring_index in range(ring.size)]
        row_outputs = _ring_attention(rows, lengths, ring, prefixes)

    piece_outputs: dict[int, Tensor] = {}
    for output, indices in zip(row_outputs, pieces_of_rows, strict=True):
        piece_lengths = [len(pieces[index]) for index in indices]
        piece_outputs.update(zip(indices, output.split(piece_lengths), strict=True))
    return [piece_outputs[index] for index in range(len(pieces))]


def _pieces_of_rows(layout: TokenLayout) -> list[list[int]]:
    """For each row, the indices of its pieces."""
    row_of_piece = layout.rows * layout.group.ulysses.size
    pieces_of_rows: list[list[int]] = [[] for _ in range(max(layout.rows) + 1)]
    for index, row in enumerate(row_of_piece):
        pieces_of_rows[row].append(index)
    return pieces_of_rows


def _row_lengths(layout: TokenLayout, ring_index: int, pieces_of_rows: list[list[int]]) -> list[int]:
    """How many tokens of each row are held at this place in the ring."""
    piece_lengths = [count for counts in _ulysses_counts(layout, ring_index) for count in counts]
    return [sum(piece_lengths[index] for index in indices) for indices in pieces_of_rows]


def _join_by_head(parts: list[Tensor]) -> Tensor:
    """The parts' tokens, end to end.

    On a CPU the copy keeps each head's tokens together in memory, which makes attention up to a quarter faster.
    """
    if parts[0].device.type != "cpu":
        return join(parts)
    return join([part.movedim(0, 2) for part in parts], dim=2).movedim(2, 0)


def _local_attention(rows: list[Tensor], prefixes: Sequence[Tensor]) -> list[Tensor]:
    """Each row's output, where this rank holds all of the row's keys and values."""
    if not prefixes:
        return [attend(*row.unbind(1)) for row in rows]
    outputs = []
    for row, prefix in zip(rows, prefixes, strict=True):
        query = row[:, 0]
        key, value = _join_by_head([prefix, row[:, 1:]]).unbind(1)
        outputs.append(attend(query, key, value))
    return outputs


def _ring_attention(
    rows: list[Tensor], lengths: list[list[int]], ring: Group, prefixes: Sequence[Tensor]
) -> list[Tensor]:
    """Each row's output, where its keys and values are spread round the ring. `lengths` is [rank][row].

    The next block of keys and values is in flight while this one is used.
    """
    queries = [row[:, 0] for row in rows]
    so_far: dict[int, tuple[Tensor, Tensor]] = {}  # by row: the output and the log-sum-exp

    def attend_to(keys_and_values_by_row: Sequence[Tensor]) -> None:
        for row, keys_and_values in enumerate(keys_and_values_by_row):
            if queries[row].numel() and len(keys_and_values):
                part = attend_with_lse(queries[row], *keys_and_values.unbind(1))
                so_far[row] = merge(so_far[row], part) if row in so_far else part

    block = join([row[:, 1:].movedim(0, 2) for row in rows], dim=2).contiguous()  # (2, heads, tokens, head size)
    _, heads, _, head_size = block.shape
    for hop in range(ring.size):
        origin = (ring.index - hop) % ring.size  # the rank whose block is here now
        is_last = hop == ring.size - 1
        if not is_last:
            next_origin = (origin - 1) % ring.size
            incoming = block.new_empty(2, heads, sum(lengths[next_origin]), head_size)
            wait = ring.transfer(sends=[(ring.index + 1, block)], receives=[(ring.index - 1, incoming)])
        attend_to(block.movedim(2, 0).split(lengths[origin]))
        if hop == 0:
            attend_to(prefixes)
        if not is_last:
            wait()
            block = incoming
    # A row with no result has no queries here, so its empty query has the output's shape.
    return [so_far[row][0].to(query.dtype) if row in so_far else query for row, query in enumerate(queries)]
