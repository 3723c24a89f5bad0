"""Compiles the parts of a block on either side of attention.

Those parts treat every token alike, so one graph with a dynamic token count serves all blocks, sizes and batches.
Attention runs between them as plain code, free to use any lengths and any group of ranks.
"""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from impasto.errors import one_line

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

_MOST_GRAPHS = 64  # for one region. A file that mixes formats block by block needs one for each mixture.


class Compiler:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def run(self, region: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        """`region(*args)`. The first dimension of every tensor argument may vary from call to call."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not self.enabled or any(len(tensor) < 2 for tensor in tensors):  # 0 and 1 would each need their own graph
            return region(*args, **kwargs)
        if region not in self._compiled:
            torch._dynamo.config.recompile_limit = _MOST_GRAPHS
            self._compiled[region] = torch.compile(region, fullgraph=True, dynamic=False)
        # Detached, a view brings no guards on the tensor that it was cut from.
        inputs = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return self._compiled[region](*inputs, **kwargs)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            logger.warning("Cannot compile, so running eagerly, which is slower: %s", one_line(error))
            self.enabled = False
            return region(*args, **kwargs)
