"""PyTorch's own kernels."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from impasto import torch_private
from impasto.accel.compiler import Compiler
from impasto.attention import cpu
from impasto.attention.kernel import Attended, Kernel, Lengths, RowKernel, lses_of
from impasto.attention.merge import merge
from impasto.tensors import join

PLAN_UNIT = 512  # cuDNN sees only lengths that are multiples of this


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Each as a batch of one: (1, heads, tokens, head size)."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _tokens_first(output: Tensor, lse: Tensor) -> Attended:
    """The reverse, for a kernel's results."""
    tokens = output.shape[2]
    return Attended(output[0].transpose(0, 1), lse[0].flatten(1)[:, :tokens].T)  # some kernels pad it


def _groups_first(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """For a kernel that knows no grouped keys: (group, key heads, tokens, head size), all over the same keys."""
    query = query.unflatten(1, (key.shape[1], -1)).permute(2, 1, 0, 3)
    return [query, *(each.expand(len(query), -1, -1, -1) for each in _heads_first(key, value))]


def _groups_last(result: Tensor) -> Tensor:
    """(group, key heads, tokens, ...) as (tokens, heads, ...)."""
    return result.transpose(0, 2).flatten(1, 2)


def _by_groups(fused: Callable[..., tuple[Tensor, Tensor]], query: Tensor, key: Tensor, value: Tensor) -> Attended:
    """One row through a fused kernel that knows no grouped keys."""
    output, lse = fused(*_groups_first(query, key, value))
    return Attended(_groups_last(output), _groups_last(lse[:, :, : len(query)]))  # some kernels pad it


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """One row's attention to the keys that the mask, (queries, keys), allows. PyTorch chooses the kernel."""
    query, key, value = _groups_first(query, key, value)
    return _groups_last(F.scaled_dot_product_attention(query, key, value, attn_mask=mask))


class Portable(RowKernel):
    """A kernel for every device and dtype. On a GPU, a log-sum-exp comes from the memory-efficient one."""

    name = "PyTorch's portable kernel"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        if cpu.is_faster(query, key):
            return cpu.attend_by_head(query, key, value, with_lse)
        if not with_lse:
            return Attended(masked_attention(query, key, value, None))
        fused = torch_private.cpu_flash_attention if query.is_cpu else torch_private.efficient_attention
        return _by_groups(fused, query, key, value)


class Efficient(RowKernel):
    """The memory-efficient kernel, whatever else the GPU could run."""

    name = "PyTorch's memory-efficient kernel"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        return _by_groups(torch_private.efficient_attention, query, key, value)


class Flash(RowKernel):
    """FlashAttention 2."""

    name = "PyTorch's FlashAttention 2"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        return _tokens_first(*torch_private.flash_attention(*_heads_first(query, key, value)))


class Cudnn(Kernel):
    """cuDNN's kernel, which takes some 0.4 s to plan for each new shape.

    So it gets only whole units of a row's queries and keys. The few that are left over, such as a prompt's, go to a
    kernel that needs no plan, and the results are merged.
    """

    name = "cuDNN"

    def __init__(self, unplanned: RowKernel, compiler: Compiler) -> None:
        self._unplanned = unplanned
        self._compiler = compiler

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, with_lse: bool = False) -> Attended:
        rows = lengths.rows(query, key, value)
        if not any(_planned_counts(*row[:2])[0] for row in rows):
            return self._unplanned(query, key, value, lengths, with_lse)
        if len(rows) == 1 and _planned_counts(query, key) == (len(query), len(key)):
            return self._planned(query, key, value)
        output = query.new_empty(query.shape)
        parts = []
        for row, own in zip(rows, output.split(lengths.queries), strict=True):
            parts += self._attend_into(own, *row, with_lse)
        return Attended(output, join(lses_of(parts)) if with_lse else None)

    def _attend_into(self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> list[Attended]:
        """Fills one row's output, and returns the results for its planned queries and for the others."""
        queries, keys = _planned_counts(query, key)
        parts = []
        if queries:
            part = self._planned(query[:queries], key[:keys], value[:keys])
            if keys == len(key):
                output[:queries] = part.output
            else:
                rest = self._unplanned.attend(query[:queries], key[keys:], value[keys:], with_lse=True)
                part = merge([part, rest], self._compiler, into=output[:queries])
            parts.append(part)
        if queries < len(query):
            part = self._unplanned.any_row(query[queries:], key, value, with_lse)
            output[queries:] = part.output
            parts.append(part)
        return parts

    def _planned(self, query: Tensor, key: Tensor, value: Tensor) -> Attended:
        return _tokens_first(*torch_private.cudnn_attention(*_heads_first(query, key, value)))


def _planned_counts(query: Tensor, key: Tensor) -> tuple[int, int]:
    """How many of a row's queries and keys go to cuDNN: whole units of both, or none."""
    queries = len(query) - len(query) % PLAN_UNIT
    keys = len(key) - len(key) % PLAN_UNIT
    return (queries, keys) if queries and keys and query.numel() else (0, 0)
