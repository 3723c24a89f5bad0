"""A layer's routed experts: whole on one rank, split by tensor parallelism, or shared out by expert parallelism."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh
from impasto.parallel.tensor import TensorSplit
from impasto.weights.placeholders import concatenate, narrow


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`rows[ends[i - 1] : ends[i]]` through `weights[i]`. Rows after the last end give anything."""
    if not len(rows) or not weights.numel():
        return rows.new_zeros(len(rows), weights.shape[1])
    if _has_grouped_kernel(weights):
        return F.grouped_mm(rows, weights.mT, offs=ends)
    output = rows.new_empty(len(rows), weights.shape[1])
    for weight, (start, stop) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        output[start:stop] = F.linear(rows[start:stop], weight)
    return output


def _has_grouped_kernel(weights: Tensor) -> bool:
    if any(width * weights.itemsize % 16 for width in weights.shape[1:]):
        return False
    if weights.is_cuda:
        return weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weights.device) >= (8, 0)
    return weights.is_cpu


class Experts(nn.Module):
    """SwiGLU experts. No token is dropped, and a token's result does not depend on the others."""

    def __init__(self, experts: Sequence[tuple[nn.Linear, nn.Linear, nn.Linear]], mesh: Mesh) -> None:
        """Takes each expert's gate, value and output layers, which are not loaded yet."""
        super().__init__()
        self.group = mesh.experts
        self.tensor_group = mesh.tensor
        self.count = len(experts)
        self.own = self.group.share(self.count)
        split = TensorSplit(mesh.tensor if self.group.size == 1 else Group())
        kept = experts[self.own.start : self.own.stop] or experts[:1]  # a rank with none still needs the widths
        inputs: list[Any] = [split.columns(gate, value).weight for gate, value, _ in kept]
        outputs: list[Any] = [split.row_weight(output) for _, _, output in kept]
        self.input_shape = (len(self.own), *inputs[0].shape)
        self.output_shape = (len(self.own), *outputs[0].shape)
        self.inputs = _stacked(inputs, len(self.own))
        self.outputs = _stacked(outputs, len(self.own))

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor, everywhere: bool = False) -> Tensor:
        """Each token's weighted sum over its choices, which are (tokens, k).

        The ranks of a tensor group bring the same tokens; or, with `everywhere`, all ranks do.
        """
        if self.group.size == 1:
            return self.tensor_group.sum(_mix(self._run_own(tokens, choices), weights))
        if everywhere:
            return self.group.sum(_mix(self._run_own(tokens, choices), weights))
        sizes = self.tensor_group.sizes(len(tokens))
        tokens, choices, weights = (each.split(sizes)[self.tensor_group.index] for each in (tokens, choices, weights))
        mixed = _mix(self._dispatch(tokens, choices), weights)
        return torch.cat(self.tensor_group.gather(mixed, sizes))

    def _run_own(self, tokens: Tensor, choices: Tensor) -> Tensor:
        """The chosen experts' results as (tokens, k, width), with zeros for the experts of other ranks.

        It never waits for the device.
        """
        chosen = (choices.flatten() - self.own.start) % self.count  # so that ours come first
        order, ends = _sort(chosen, len(self.own))
        rows = tokens[order // choices.shape[1]]
        gate, value = grouped_linear(rows, self.inputs.view(self.input_shape), ends).tensor_split(2, 1)
        results = grouped_linear(F.silu(gate) * value, self.outputs.view(self.output_shape), ends)
        results = _unsort(results, order)
        if len(self.own) < self.count:
            results = torch.where(chosen[:, None] < len(self.own), results, 0)
        return results.unflatten(0, choices.shape)

    def _dispatch(self, tokens: Tensor, choices: Tensor) -> Tensor:
        """The chosen experts' results as (tokens, k, width). Each token goes to the ranks that hold its experts."""
        order, ends = _sort(choices.flatten(), self.count)
        own_counts = ends.diff(prepend=ends.new_zeros(1))
        counts = torch.cat(self.group.gather(own_counts[None], [1] * self.group.size))  # [sender, expert]
        host_counts = counts.cpu()
        own = slice(self.own.start, self.own.stop)
        sent = [int(part.sum()) for part in host_counts[self.group.index].split(self.group.sizes(self.count))]
        received = host_counts[:, own].sum(1).tolist()

        arrived = self.group.all_to_all(tokens[order // choices.shape[1]], sent, received)
        experts = torch.arange(own.start, own.stop, device=tokens.device).repeat(self.group.size)
        wanted = experts.repeat_interleave(counts[:, own].flatten(), output_size=len(arrived))
        results = self._run_own(arrived, wanted[:, None])[:, 0]
        returned = self.group.all_to_all(results, received, sent)
        return _unsort(returned, order).unflatten(0, choices.shape)


def _stacked(weights: list[nn.Parameter], count: int) -> nn.Parameter:
    """The rows of the first `count` weights, as one parameter."""
    return narrow(concatenate(weights), 0, range(count * len(weights[0])))


def _sort(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that groups rows by expert, and where the groups of the first `count` end."""
    grouped, order = experts.sort(stable=True)
    return order, torch.searchsorted(grouped, torch.arange(count, device=experts.device), right=True, out_int32=True)


def _unsort(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


def _mix(results: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its k results."""
    return torch.bmm(weights[:, None].to(results.dtype), results)[:, 0]
