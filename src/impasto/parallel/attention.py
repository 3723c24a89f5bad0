"""Attention over a packed batch, with Ulysses and Ring, for every family.

Nothing is padded and nothing is masked: ranks hold different numbers of tokens and heads, perhaps none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from impasto.accel.regions import Regions
from impasto.attention.kernel import Attended, Heads, Kernel, Lengths
from impasto.attention.merge import merge
from impasto.attention.pytorch import Portable
from impasto.parallel.ring import ring_attention
from impasto.parallel.routes import Route, Wave
from impasto.parallel.tokens import TokenLayout

QueryKeyValue = tuple[Tensor, Tensor, Tensor]  # each (tokens, heads, head size)


@dataclass(frozen=True)
class Source:
    """One stream's part in a self-attention. `region(layers, tokens, *rest)` gives its query, key and value."""

    region: Callable[..., QueryKeyValue]
    arguments: tuple[Any, ...]
    layout: TokenLayout


@dataclass(frozen=True)
class Keys:
    """Keys and values that every rank holds whole, for each row in turn."""

    keys_and_values: Tensor  # (tokens, 2, key heads, head size)
    counts: tuple[int, ...]  # of each row's tokens


@dataclass(frozen=True)
class Projected:
    """The streams' queries, keys and values, in their slots."""

    buffer: Tensor  # (slots, a group of queries + key + value, head size)
    route: Route

    def values(self) -> list[Tensor]:
        """Each stream's values, as (tokens, width)."""
        return self.route.by_stream(self.buffer[:, -1].contiguous())


class Attention:
    """How one model's blocks attend. Its kernel is chosen once the model is loaded, and its heads are known."""

    def __init__(self, regions: Regions) -> None:
        self.regions = regions
        self.kernel: Kernel = Portable()
        self.least_wave: int | None = None  # until a trial allows more, Ulysses exchanges everything at once

    def __call__(self, heads: Heads, *sources: Source, prefix: Keys | None = None) -> list[Tensor]:
        """Self-attention: each token attends to all the tokens of its row, in every stream and on every rank.

        A stream's result is (local tokens, width). `prefix` has more keys and values.
        """
        return self.attend(self.project(heads, *sources), prefix)

    def project(self, heads: Heads, *sources: Source) -> Projected:
        """The first half of a self-attention."""
        tokens = sources[0].arguments[1]
        layouts = tuple(source.layout for source in sources)
        route = layouts[0].derived(Route, layouts, heads.keys, tokens.device, self.least_wave)
        buffer = tokens.new_empty(route.size, heads.group + 2, heads.size)
        for source, slots in zip(sources, route.slots, strict=True):
            if sum(route.counts) <= self.regions.most_tokens:
                with self.regions.adapters.over(source.layout.owners):
                    self.regions.compiler.run(_write, source.region, buffer.flatten(0, 1), slots, *source.arguments)
            else:
                self._write_in_chunks(source, buffer, slots)
        return Projected(buffer, route)

    def attend(self, projected: Projected, prefix: Keys | None = None) -> list[Tensor]:
        """The second half. The ranks trade some tokens of all heads for all tokens of some, attend, and trade back."""
        buffer = projected.buffer
        route = projected.route
        ulysses = route.group.ulysses
        if ulysses.size == 1:
            return route.by_stream(self._attend_to_wave(buffer, route.waves[0], route, prefix))

        sizes = [sum(wave.sent) for wave in route.waves]
        arrivals = []
        for wave, outgoing in zip(route.waves, buffer.split(sizes), strict=True):
            incoming = buffer.new_empty(sum(wave.received), *buffer.shape[1:])
            arrivals.append((incoming, ulysses.start_all_to_all(incoming, outgoing, wave.received, wave.sent)))
        results = buffer.new_empty(route.size, (buffer.shape[1] - 2) * buffer.shape[2])
        returns = []
        for wave, (incoming, wait), own in zip(route.waves, arrivals, results.split(sizes), strict=True):
            wait()
            output = self._attend_to_wave(incoming, wave, route, prefix)
            returns.append(ulysses.start_all_to_all(own, output, wave.sent, wave.received))
        for wait in returns:
            wait()
        return route.by_stream(results)

    def cross(self, query: Tensor, layout: TokenLayout, keys: Keys) -> Tensor:
        """One stream's local queries against keys that every rank holds whole."""
        lengths = layout.derived(Lengths, layout.local_counts, keys.counts, query.device)
        key, value = keys.keys_and_values.unbind(1)
        return self.kernel(query, key, value, lengths).output.flatten(1)

    def spread(self, query: Tensor, counts: tuple[int, ...], keys_and_values: Tensor, layout: TokenLayout) -> Tensor:
        """Queries that every rank holds whole, `counts` of them for each row, against keys that the ranks share."""
        group = layout.group.whole
        lengths = layout.derived(Lengths, counts, layout.local_counts, query.device)
        key, value = keys_and_values.unbind(1)
        output, lse = self.kernel(query, key, value, lengths, with_lse=group.size > 1)
        if group.size == 1:
            return output.flatten(1)
        assert lse is not None
        own = torch.cat([output.float(), lse[..., None]], dim=-1)
        by_rank = torch.cat(group.gather(own[None], [1] * group.size))  # (ranks, queries, heads, head size + 1)
        weights = by_rank[..., -1:].softmax(0)
        return (by_rank[..., :-1] * weights).sum(0).flatten(1).to(query.dtype)

    def _write_in_chunks(self, source: Source, buffer: Tensor, slots: Tensor) -> None:
        """For a buffer that no graph can address, each chunk of tokens goes by way of a small one."""
        for (own, *arguments), owners in self.regions.chunks((slots, *source.arguments), source.layout.owners):
            part = buffer.new_empty(own.numel(), *buffer.shape[1:])
            in_order = torch.arange(own.numel(), device=own.device).view(own.shape)
            with self.regions.adapters.over(owners):
                self.regions.compiler.run(_write, source.region, part.flatten(0, 1), in_order, *arguments)
            buffer.index_copy_(0, own.flatten(), part)

    def _attend_to_wave(self, slots: Tensor, wave: Wave, route: Route, prefix: Keys | None) -> Tensor:
        """A result for each of the wave's slots that this rank has received, as (slots, group x head size)."""
        _, parts, head_size = slots.shape
        if not wave.heads:
            return slots.new_empty(0, (parts - 2) * head_size)
        inputs = slots.unflatten(0, (len(slots) // len(wave.heads), len(wave.heads)))
        if wave.order is not None:
            inputs = inputs.index_select(0, wave.order)
        query = inputs[:, :, :-2].flatten(1, 2)
        ring = route.group.ring
        if ring.size == 1 and prefix is None:
            output = self.kernel(query, inputs[:, :, -2], inputs[:, :, -1], wave.lengths[0]).output
        else:
            blocks = ring_attention(self.kernel, query, inputs[:, :, -2:], wave.lengths, ring)
            if prefix is not None:
                blocks.append(self._attend_to_prefix(query, wave, prefix))
            output = merge(blocks, self.regions.compiler).output
        if wave.order is not None:
            output = output.new_empty(output.shape).index_copy_(0, wave.order, output)
        return output.reshape(len(slots), (parts - 2) * head_size).contiguous()

    def _attend_to_prefix(self, query: Tensor, wave: Wave, prefix: Keys) -> Attended:
        counts = prefix.counts[wave.rows.start : wave.rows.stop]
        start = sum(prefix.counts[: wave.rows.start])
        own = prefix.keys_and_values[start : start + sum(counts), :, wave.heads.start : wave.heads.stop]
        lengths = Lengths(wave.lengths[0].queries, counts, query.device)
        return self.kernel(query, own[:, 0], own[:, 1], lengths, with_lse=True)


def _write(region: Callable[..., QueryKeyValue], buffer: Tensor, slots: Tensor, *arguments: Any) -> None:
    """Runs the region, and puts its results in their slots. The buffer is (slots x parts of a slot, head size).

    Compiled, the kernels that compute them store them there.
    """
    query, key, value = region(*arguments)
    group = query.shape[1] // key.shape[1]
    first = slots * (group + 2)
    of_queries = (first[..., None] + torch.arange(group, device=slots.device)).flatten(1)
    buffer.index_put_((of_queries,), query.to(buffer.dtype))
    buffer.index_put_((first + group,), key.to(buffer.dtype))
    buffer.index_put_((first + group + 1,), value.to(buffer.dtype))
