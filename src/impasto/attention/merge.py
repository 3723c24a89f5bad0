"""Attention over several blocks of keys, from attention over each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from impasto.accel.compiler import Compiler
from impasto.attention.kernel import Attended, lses_of


def merge(parts: Sequence[Attended], compiler: Compiler, into: Tensor | None = None) -> Attended:
    """The same queries' attention to all the parts' keys. The output goes `into` a contiguous tensor, if given."""
    first = parts[0].output
    output = first.new_empty(first.shape) if into is None else into
    # One row for each head of each token, so that one graph serves any number of heads.
    lses = torch.stack(lses_of(parts), dim=-1).flatten(0, 1)
    outputs = [part.output.flatten(0, 1).contiguous() for part in parts]
    lse = compiler.run(_weigh, output.flatten(0, 1), lses, *outputs)
    return Attended(output, lse.view(first.shape[:2]))


def _weigh(result: Tensor, lses: Tensor, *outputs: Tensor) -> Tensor:
    """Writes the outputs' weighted sum, which is made in float32, and returns the log-sum-exp over all the keys."""
    lse = lses[:, :1]
    for index in range(1, len(outputs)):
        lse = torch.logaddexp(lse, lses[:, index, None])
    weighted = [output * (lses[:, index, None] - lse).exp() for index, output in enumerate(outputs)]
    result.copy_(sum(weighted[1:], weighted[0]))
    return lse
