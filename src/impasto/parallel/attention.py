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
    tensors = [tensor for tensor, _ in streams]
    layout = reduce(add, (layout for _, layout in streams))
    ulysses, ring = layout.group.ulysses, layout.group.ring
    if ulysses.size == 1:
        pieces = [piece for tensor, own in streams for piece in tensor.split(own.local_counts)]
        outputs = iter(_attend_by_row(pieces, layout, prefixes))
        return [join([next(outputs) for _ in own.rows]).flatten(1) for _, own in streams]

    # Trade some tokens of all heads for all tokens of some heads, and back. A rank's own part stays where it is.
    _, _, head_count, head_size = tensors[0].shape
    heads, here = ulysses.sizes(head_count), ulysses.index
    peers = layout.counts[ring.index * ulysses.size :][: ulysses.size]
    by_stream = [tensor.split(own.local_counts) for tensor, own in streams]
    segments = [segment.split(heads, dim=2) for stream in by_stream for segment in stream]
    received = ulysses.exchange(
        list(zip(*segments, strict=True)),
        [[(count, 3, heads[here], head_size) for count in counts] for counts in peers],
    )
    prefixes = [prefix.split(heads, dim=2)[here] for prefix in prefixes]
    outputs = iter(_attend_by_row([piece for pieces in received for piece in pieces], layout, prefixes))
    returned = ulysses.exchange(
        [[next(outputs) for _ in layout.rows] for _ in peers],
        [[(count, share, head_size) for count in layout.local_counts] for share in heads],
    )
    result = tensors[0].new_empty(sum(layout.local_counts), head_count, head_size)
    for columns, parts in zip(result.split(heads, dim=1), returned, strict=True):
        for slot, part in zip(columns.split(layout.local_counts), parts, strict=True):
            slot.copy_(part)
    return list(result.flatten(1).split([len(tensor) for tensor in tensors]))


def cross_attention(query: Tensor, layout: TokenLayout, keys_and_values: Sequence[Tensor]) -> Tensor:
    """Local queries against keys that every rank holds whole: one (tokens, 2, heads, head size) for each row."""
    pieces = zip(query.split(layout.local_counts), layout.rows, strict=True)
    return join([attend(piece, *keys_and_values[row].unbind(1)) for piece, row in pieces]).flatten(1)


def spread_attention(queries: Sequence[Tensor], keys_and_values: Tensor, layout: TokenLayout) -> Tensor:
    """Queries that every rank holds whole, one tensor for each row, against keys that are shared among the ranks."""
    group, pieces = layout.group.whole, list(zip(queries, keys_and_values.split(layout.local_counts), strict=True))
    if group.size == 1:
        return join([attend(query, *own.unbind(1)) for query, own in pieces]).flatten(1)
    parts = []
    for query, own in pieces:
        nothing = torch.zeros_like(query), torch.full_like(query[..., :1], -torch.inf, dtype=torch.float32)
        output, lse = attend_with_lse(query, *own.unbind(1)) if len(own) else nothing
        parts.append(torch.cat([output.float(), lse], dim=-1))
    everyone = torch.cat(group.gather(join(parts)[None], [1] * group.size))
    return (everyone[..., :-1] * everyone[..., -1:].softmax(0)).sum(0).flatten(1).to(queries[0].dtype)


def _attend_by_row(pieces: list[Tensor], layout: TokenLayout, prefixes: Sequence[Tensor]) -> list[Tensor]:
    """One output for each piece. The pieces are the layout's segments, for each Ulysses rank in turn."""
    ring, ulysses_size = layout.group.ring, layout.group.ulysses.size
    owners = layout.rows * ulysses_size
    members: list[list[int]] = [[] for _ in range(max(owners) + 1)]
    for position, row in enumerate(owners):
        members[row].append(position)
    rows = [_join_by_head([pieces[position] for position in positions]) for positions in members]

    if ring.size == 1 and prefixes:
        pairs = zip(rows, prefixes, strict=True)
        outputs = [attend(row[:, 0], *_join_by_head([prefix, row[:, 1:]]).unbind(1)) for row, prefix in pairs]
    elif ring.size == 1:
        outputs = [attend(*row.unbind(1)) for row in rows]
    else:
        counts = [sum(layout.counts[index * ulysses_size :][:ulysses_size], ()) for index in range(ring.size)]
        lengths = [[sum(held[position] for position in positions) for positions in members] for held in counts]
        outputs = _ring_attention(rows, lengths, ring, prefixes)

    results = list(pieces)
    for output, positions in zip(outputs, members, strict=True):
        for position, part in zip(positions, output.split([len(pieces[at]) for at in positions]), strict=True):
            results[position] = part
    return results


def _join_by_head(parts: list[Tensor]) -> Tensor:
    """A copy keeps each head's tokens together in memory, which makes a CPU's attention up to a quarter faster."""
    if parts[0].device.type != "cpu":
        return join(parts)
    return join([part.movedim(0, 2) for part in parts], dim=2).movedim(2, 0)


def _ring_attention(
    rows: list[Tensor], lengths: list[list[int]], ring: Group, prefixes: Sequence[Tensor]
) -> list[Tensor]:
    """Keys and values go round the ring, the next block in flight while this one is used. `lengths` is [rank][row]."""
    queries = [row[:, 0] for row in rows]
    block = join([row[:, 1:].movedim(0, 2) for row in rows], dim=2).contiguous()  # (2, heads, tokens, head size)
    partial: dict[int, tuple[Tensor, Tensor]] = {}
    for hop in range(ring.size):
        last = hop == ring.size - 1
        if not last:
            tokens = sum(lengths[(ring.index - hop - 1) % ring.size])
            incoming = block.new_empty(*block.shape[:2], tokens, block.shape[3])
            wait = ring.transfer([(ring.index + 1, block)], [(ring.index - 1, incoming)])
        held = block.movedim(2, 0).split(lengths[(ring.index - hop) % ring.size])
        for row, keys_and_values in (*enumerate(held), *enumerate(prefixes if hop == 0 else ())):
            if queries[row].numel() and len(keys_and_values):
                part = attend_with_lse(queries[row], *keys_and_values.unbind(1))
                partial[row] = merge(partial[row], part) if row in partial else part
        if not last:
            wait()
            block = incoming
    return [partial[row][0].to(query.dtype) if row in partial else query for row, query in enumerate(queries)]
