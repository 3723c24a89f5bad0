"""Adds a low-rank term to linear layers for the length of one call, whatever form their own weights have."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class SidePath:
    layer: nn.Module
    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)
    bias: Tensor

    def add(self, scale: float, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output.add(F.linear(F.linear(inputs[0], self.down), self.up, self.bias), alpha=scale)


@contextmanager
def through(paths: Sequence[SidePath], scale: float) -> Iterator[None]:
    """Compiled code would not see the hooks, so it is set aside. It stays valid for the calls without them."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for path in paths:
            stack.enter_context(path.layer.register_forward_hook(partial(path.add, scale)))
        yield
